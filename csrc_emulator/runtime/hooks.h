// The functions that the compiler calls from a kernel.
//
// Kernels are compiled with -fsanitize=thread and a few checks of -fsanitize=undefined, but are linked with these hooks
// in place of the sanitizers' runtimes. Host code in the same file calls them too, and is let through.
#pragma once

#include "global.h"
#include "shared.h"

namespace emulator {
namespace {

struct alignas(4) Traits {  // So it is passed as one constant.
  bool aligned = false, is_volatile = false, inexact = false;
};

// It names the calls that have led here, since a GPU's compiler gives each caller its own copy of a function.
uint64_t call_path(const Worker& worker) {
  struct Frame {
    const Frame* outer;
    uintptr_t call;
  };
  uint64_t path = 0;
  const Frame* frame = static_cast<const Frame*>(__builtin_frame_address(0));
  for (; worker.stacks.holds(uintptr_t(frame)) && frame->call; frame = frame->outer) {
    path = (path ^ frame->call) * 0x9e3779b97f4a7c15;
    if (frame->outer <= frame) break;
  }
  return path;
}

// A kernel's arguments and constants reach it by other ways, and its library's variables lie among them.
void count(Worker& worker, uintptr_t address, size_t bytes, Access access) {
  const Unwatched unwatched;
  const Launch& launch = worker.run->launch;
  if (Range{launch.arguments_begin, launch.arguments_end}.holds(address) || worker.thread_locals.holds(address)) return;
  for (const Range& segment : segments().loaded) {
    if (segment.holds(address)) return;
  }
  const Space space = worker.shared.holds(address) ? Space::kShared : Space::kGlobal;
  worker.run->counter->note(worker.self, space, access, address, bytes, call_path(worker));
}

__attribute__((noinline)) void check_closely(Worker& worker, const void* pointer, size_t bytes, Access access,
                                             void* call, Traits traits) {
  const uintptr_t address = uintptr_t(pointer);
  if (worker.stacks.holds(address)) {  // A thread's own variables stand for registers.
    if (address < uintptr_t(worker.stack_top - Worker::kStackBytes)) fail("a thread has more than 250 KB of variables");
    return;
  }
  // A kernel's arguments have structs of two 8-byte members, which the compiler gives the hook of a 16-byte vector.
  if (traits.aligned && address % bytes) {
    const Launch& launch = worker.run->launch;
    if (!Range{launch.arguments_begin, launch.arguments_end}.holds(address, bytes) &&
        (bytes < 16 || !worker.thread_locals.holds(address, bytes))) {
      fault(worker,
            [=] { return std::string(bytes == 8 ? "an " : "a ") + text(bytes) + "-byte access is misaligned"; });
    }
  }
  if (!kOwnKernels && (traits.is_volatile || access == Access::kAtomic)) spin(worker, access);
  if (traits.inexact && worker.run->journal) worker.run->journal->inexact = true;
  if (worker.run->counter) count(worker, address, bytes, access);
  if (worker.shared.holds(address)) {
    return check_shared(worker, worker.shared.offset(address), bytes, access, traits.is_volatile, call);
  }
  if (kOwnKernels) {
    const Unwatched unwatched;
    if (access == Access::kWrite) exclusive::note(worker.self, address, bytes);
    return;
  }
  if (!is_recent(worker, address, bytes, access)) look_for(worker, address, bytes, access);
  if (access != Access::kRead && worker.run->journal) note(worker, address, bytes, call, traits.inexact);
}

// Most accesses are plain ones to a tensor that the last few went to, and end here.
__attribute__((always_inline)) inline void check(const void* pointer, size_t bytes, Access access, void* call,
                                                 Traits traits) {
  const uintptr_t address = uintptr_t(pointer);
  const bool is_plain = access != Access::kAtomic && !traits.is_volatile && !(traits.aligned && address % bytes);
  if constexpr (kOwnKernels) {
    if (own_launch.stacks.holds(address)) return;
    if (is_plain && access == Access::kRead && !own_launch.checked_reads.holds(address)) return;
  }
  Worker* const worker = watched;
  if (!worker) return;
  if (!kOwnKernels && is_plain && (access == Access::kRead || !worker->run->journal)) {
    if (is_recent(*worker, address, bytes, access)) return;
  }
  check_closely(*worker, pointer, bytes, access, call, traits);
}

void check_range(const void* pointer, size_t bytes, Access access, void* call) {
  if (bytes) check(pointer, bytes, access, call, {});
}

// C++ leaves these undefined, and a GPU does not always give what this processor gives.
struct Location {
  const char* file;
  uint32_t line, column;
};

template <class Describe>
void undefined(const Location* location, Describe describe) {
  if (watched) finding(*watched, describe, {location->file, int(location->line)});
}

}  // namespace

void begin_atomic(void* address, size_t bytes, bool inexact) {
  check(address, bytes, Access::kAtomic, __builtin_return_address(0), {true, false, inexact});
}

}  // namespace emulator

extern "C" {
using emulator::Access;
#define CALLER __builtin_return_address(0)

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_read_range(void* address, size_t bytes) { emulator::check_range(address, bytes, Access::kRead, CALLER); }
void __tsan_write_range(void* address, size_t bytes) { emulator::check_range(address, bytes, Access::kWrite, CALLER); }

#define HOOK(name, bytes, access, ...) \
  void __tsan_##name##bytes(void* address) { emulator::check(address, bytes, Access::access, CALLER, {__VA_ARGS__}); }
#define HOOKS(bytes)                                                                               \
  HOOK(read, bytes, kRead, true)                                                                   \
  HOOK(write, bytes, kWrite, true)                                                                 \
  HOOK(volatile_read, bytes, kRead, true, true)                                                    \
  HOOK(volatile_write, bytes, kWrite, true, true)                                                  \
  void __tsan_unaligned_read##bytes(void* address) { __tsan_read_range(address, bytes); }          \
  void __tsan_unaligned_write##bytes(void* address) { __tsan_write_range(address, bytes); }        \
  void __tsan_unaligned_volatile_read##bytes(void* address) { __tsan_read_range(address, bytes); } \
  void __tsan_unaligned_volatile_write##bytes(void* address) { __tsan_write_range(address, bytes); }
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
#undef HOOKS

// These are the atomics of C++ itself, as in the host's reference counts.
#define UPDATE(bits, name, builtin)                                                                 \
  uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* address, uint##bits##_t value, int) { \
    return builtin(address, value, __ATOMIC_SEQ_CST);                                               \
  }
#define HOOKS(bits)                                                                                                    \
  UPDATE(bits, exchange, __atomic_exchange_n)                                                                          \
  UPDATE(bits, fetch_add, __atomic_fetch_add)                                                                          \
  UPDATE(bits, fetch_sub, __atomic_fetch_sub)                                                                          \
  UPDATE(bits, fetch_and, __atomic_fetch_and)                                                                          \
  UPDATE(bits, fetch_or, __atomic_fetch_or)                                                                            \
  UPDATE(bits, fetch_xor, __atomic_fetch_xor)                                                                          \
  UPDATE(bits, store, __atomic_exchange_n)                                                                             \
  uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* address, int) {                                            \
    return __atomic_load_n(address, __ATOMIC_SEQ_CST);                                                                 \
  }                                                                                                                    \
  uint##bits##_t __tsan_atomic##bits##_compare_exchange_val(uint##bits##_t* address, uint##bits##_t old,               \
                                                            uint##bits##_t value, int, int) {                          \
    return __sync_val_compare_and_swap(address, old, value);                                                           \
  }                                                                                                                    \
  bool __tsan_atomic##bits##_compare_exchange_strong(uint##bits##_t* address, uint##bits##_t* old,                     \
                                                     uint##bits##_t value, int, int) {                                 \
    return __atomic_compare_exchange_n(address, old, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);                \
  }                                                                                                                    \
  bool __tsan_atomic##bits##_compare_exchange_weak(uint##bits##_t* address, uint##bits##_t* old, uint##bits##_t value, \
                                                   int, int) {                                                         \
    return __tsan_atomic##bits##_compare_exchange_strong(address, old, value, 0, 0);                                   \
  }
HOOKS(8)
HOOKS(16)
HOOKS(32)
HOOKS(64)
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}

// Clang calls these by name. GCC calls the C library's, which the linker's --wrap leads here.
#ifdef EMULATED_OWN_KERNELS
#define __real_memmove memmove
#define __real_memset memset
#else
void* __real_memmove(void*, const void*, size_t);
void* __real_memset(void*, int, size_t);
#endif

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  emulator::check_range(from, bytes, Access::kRead, CALLER);
  emulator::check_range(to, bytes, Access::kWrite, CALLER);
  return __real_memmove(to, from, bytes);
}
void* __tsan_memset(void* to, int byte, size_t bytes) {
  emulator::check_range(to, bytes, Access::kWrite, CALLER);
  return __real_memset(to, byte, bytes);
}
void* __tsan_memcpy(void*, const void*, size_t) __attribute__((alias("__tsan_memmove")));

#ifndef EMULATED_OWN_KERNELS
void* __wrap_memcpy(void*, const void*, size_t) __attribute__((alias("__tsan_memmove")));
void* __wrap_memmove(void*, const void*, size_t) __attribute__((alias("__tsan_memmove")));
void* __wrap_memset(void*, int, size_t) __attribute__((alias("__tsan_memset")));

// On the host it ends the process, as it always does.
[[noreturn]] void __real___assert_fail(const char*, const char*, unsigned, const char*);
void __wrap___assert_fail(const char* condition, const char* file, unsigned line, const char* function) {
  if (!emulator::watched) __real___assert_fail(condition, file, line, function);
  const auto what = [=] { return std::string("the assertion `") + condition + "` failed"; };
  emulator::fault(*emulator::watched, what, {file, int(line)});
}

void __ubsan_handle_divrem_overflow(const emulator::Location* location, uintptr_t, uintptr_t) {
  if (!emulator::watched) return;
  const auto what = [] { return "an integer is divided by zero"; };
  emulator::fault(*emulator::watched, what, {location->file, int(location->line)});
}
void __ubsan_handle_shift_out_of_bounds(const emulator::Location* location, uintptr_t, uintptr_t) {
  emulator::undefined(location,
                      [] { return "an integer is shifted by more bits than it has, as a mask of 32 lanes may be"; });
}
void __ubsan_handle_float_cast_overflow(const emulator::Location* location, uintptr_t) {
  emulator::undefined(location, [] {
    return "a number is converted to an integer that cannot hold it, which a GPU clamps and the emulator does not";
  });
}
void __ubsan_handle_out_of_bounds(const emulator::Location* location, uintptr_t) {
  emulator::undefined(location, [] { return "an index of an array is out of bounds"; });
}
#endif
}
