// Shared memory, the threads' stacks, and the checks of every access.
//
// The kernels are compiled with -fsanitize=thread, but linked with the hooks below in place of that sanitizer's
// runtime. So a race on global memory is found on one host thread, every time: no two threads of a launch may write one
// address, except with atomics.
#include "memory.h"

#include <bitset>
#include <unordered_map>
#include <vector>

#include "cuda_runtime.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(...)
#define ASAN_UNPOISON_MEMORY_REGION(...)
#endif

// The second half is never in bounds.
alignas(16) uint4 shared_memory[2 * emulator::memory::kMostShared / sizeof(uint4)];

namespace emulator::memory {
namespace {

alignas(16) char stacks[kMostThreads * kStackBytes];
size_t shared_bytes;
bool running;

struct Write {
  uintptr_t begin, end;
};
std::vector<Write> writes[kMostThreads];  // of each thread of the block

constexpr uintptr_t kPage = 1 << 16, kGrain = 2;                     // the smallest element
std::unordered_map<uintptr_t, std::bitset<kPage / kGrain>> written;  // by the threads that have ended

uintptr_t distance(const void* from, const void* to) { return uintptr_t(to) - uintptr_t(from); }
bool on_stack(const void* address) { return distance(stacks, address) < sizeof(stacks); }

bool in_shared(const void* address, size_t bytes) {
  const uintptr_t place = distance(shared_memory, address);
  if (place >= sizeof(shared_memory)) return false;
  if (place + bytes > shared_bytes) fail("a thread went past the end of the block's shared memory");
  return true;
}

void note_write(const void* address, size_t bytes) {
  if (on_stack(address) || !running || in_shared(address, bytes)) return;
  std::vector<Write>& own = writes[threadIdx.x];
  const uintptr_t begin = uintptr_t(address);
  if (own.empty() || own.back().end != begin) own.push_back({begin, begin});
  own.back().end += bytes;
}

template <class Body>
void each_grain(const std::vector<Write>& own, Body body) {
  uintptr_t page = 0;
  std::bitset<kPage / kGrain>* bits = nullptr;
  for (const Write& write : own) {
    for (uintptr_t at = write.begin; at < write.end; at += kGrain) {
      if (!bits || at / kPage != page) {
        page = at / kPage;
        bits = &written[page];
      }
      body((*bits)[at % kPage / kGrain]);
    }
  }
}

}  // namespace

// Stacks a power of two apart would all compete for one set of the cache.
char* stack_top(size_t thread) { return stacks + (thread + 1) * (kStackBytes - 320); }

void begin_launch(size_t bytes) {
  shared_bytes = bytes;
  running = true;
  ASAN_POISON_MEMORY_REGION(reinterpret_cast<char*>(shared_memory) + bytes, sizeof(shared_memory) - bytes);
}

void begin_block() { std::memset(static_cast<void*>(shared_memory), 0xff, shared_bytes); }  // NaN, in every dtype

bool end_thread(size_t thread) {
  bool alone = true;
  each_grain(writes[thread], [&](auto bit) { alone &= !bit; });
  each_grain(writes[thread], [](auto bit) { bit = true; });
  writes[thread].clear();
  return alone;
}

void end_launch() {
  running = false;
  written.clear();
  for (std::vector<Write>& own : writes) own.clear();
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, sizeof(shared_memory));
}

}  // namespace emulator::memory

void emulator::fail_if_in_memory(const void* misaligned, size_t bytes) {
  if (!memory::on_stack(misaligned))
    fail(bytes == 16 ? "a 16-byte access is misaligned" : "an 8-byte access is misaligned");
}

void atomicAdd(float* address, float value) { *address += value; }
void atomicAdd(double* address, double value) { *address += value; }

unsigned long long atomicExch(unsigned long long* address, unsigned long long value) {
  std::swap(*address, value);
  return value;
}

extern "C" {
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_read_range(void* address, size_t bytes) { emulator::memory::in_shared(address, bytes); }
void __tsan_write_range(void* address, size_t bytes) { emulator::memory::note_write(address, bytes); }

#define HOOKS(kind, bytes)                                                              \
  void __tsan_##kind##read##bytes(void* address) { __tsan_read_range(address, bytes); } \
  void __tsan_##kind##write##bytes(void* address) { __tsan_write_range(address, bytes); }
HOOKS(, 1)
HOOKS(, 2)
HOOKS(, 4)
HOOKS(, 8)
HOOKS(, 16)
HOOKS(unaligned_, 2)
HOOKS(unaligned_, 4)
HOOKS(unaligned_, 8)
HOOKS(unaligned_, 16)

// Newer versions of Clang call these.
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  __tsan_write_range(to, bytes);
  return std::memmove(to, from, bytes);
}
void* __tsan_memmove(void* to, const void* from, size_t bytes) { return __tsan_memcpy(to, from, bytes); }
void* __tsan_memset(void* to, int byte, size_t bytes) {
  __tsan_write_range(to, bytes);
  return std::memset(to, byte, bytes);
}
}
