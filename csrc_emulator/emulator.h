// What the emulator's headers, and the code that the source pass writes, need of its runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

#define EMULATOR_UNWATCHED __attribute__((no_sanitize("thread")))
#define EMULATOR_CALLS_THE_KERNEL __attribute__((no_sanitize("thread"), always_inline))
#define EMULATOR_REFUSES(what) __attribute__((error("accelops' emulator does not model " what)))

// To a kernel these are constants, whose reads need no check. The runtime defines this macro as nothing.
#ifndef EMULATOR_READ_ONLY
#define EMULATOR_READ_ONLY const
#endif
// accelops' own kernels run on one core.
#ifdef EMULATED_OWN_KERNELS
#define EMULATOR_ON_EACH_CORE
#else
#define EMULATOR_ON_EACH_CORE __thread __attribute__((tls_model("local-dynamic")))
#endif
#define EMULATOR_BUILTIN extern EMULATOR_ON_EACH_CORE EMULATOR_READ_ONLY __attribute__((visibility("hidden")))
EMULATOR_BUILTIN uint3 threadIdx, blockIdx, blockDim, gridDim;
EMULATOR_BUILTIN int warpSize;

#pragma GCC visibility push(hidden)
namespace emulator {

// accelops' own kernels promise more than CUDA asks, and are held to it. `docs/emulator.md` lists the differences.
#ifdef EMULATED_OWN_KERNELS
constexpr bool kOwnKernels = true;
#else
constexpr bool kOwnKernels = false;
#endif

constexpr bool kIsAmd = EMULATED_WARP == 64;
constexpr unsigned kMostThreads = 1024;
constexpr size_t kUsualShared = kIsAmd ? 64 << 10 : 48 << 10;
constexpr size_t kMostShared = kIsAmd ? 64 << 10 : 227 << 10;  // This needs cudaFuncSetAttribute.

struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A place in the source. As a default argument, it is the caller's.
struct Site {
  const char* file;
  int line;
};
#define EMULATOR_CALLER emulator::Site site = {__builtin_FILE(), __builtin_LINE()}

// For the host.

struct Kernel {
  const char* name;
  int64_t launches;
};

struct Launch {
  Kernel& kernel;
  Site site;
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
  bool knows_its_warp;  // Its sources ask for the warp size when they are built, or on the host.
  void (*thread)(void* closure);
  void* closure;
  uintptr_t arguments_begin, arguments_end;
  const void* function;  // This names the kernel where its launch does not.
};

Kernel& enrol(const char* name);
void launch(const Launch& launch);  // It throws a Fault.
void use_stream(void* stream);
void permit_shared(size_t bytes);
int multiprocessors();
void count_copy(const char* function, size_t read, size_t written);

void allow(const void* begin, size_t bytes);
void forget();
extern void (*before_launch)();
void* allocate(size_t bytes);
bool release(void* address);
void check_extent(const void* begin, size_t bytes, const char* function);  // It throws if this overruns an allocation.

// For a running thread.

[[noreturn]] void fail(const char* fault);
[[noreturn]] void exceeds_its_bounds(unsigned threads);
__attribute__((always_inline)) inline void launch_bounds(unsigned threads, unsigned = 0, unsigned = 0) {
  if (blockDim.x * blockDim.y * blockDim.z > threads) exceeds_its_bounds(threads);
}
void* dynamic_shared();
void* static_shared(size_t bytes, const char* name);

struct Votes {
  unsigned yes, all;
};
Votes barrier(bool vote, Site site);

enum class Exchange { kShuffle, kBallot, kMatch };
struct Offer {
  Exchange kind;
  uint64_t mask;  // With no lane in it, the exchange is among the lanes that have come to the same place.
  uint64_t value;
  unsigned source;  // This is the lane that a shuffle reads.
  unsigned bytes = 0;
};
struct Answer {
  uint64_t value, members;
};
Answer exchange(Offer offer, Site site);
unsigned lane();

// An update is inexact if its last bits may depend on the order of the threads.
void begin_atomic(void* address, size_t bytes, bool inexact);

template <class T, class Update>
EMULATOR_UNWATCHED T update_atomically(T* address, Update& update) {
  T old;
  __atomic_load(address, &old, __ATOMIC_RELAXED);
  T updated = update(old);
  while (!__atomic_compare_exchange(address, &old, &updated, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {
    updated = update(old);
  }
  return old;
}

// Stores update(old), and gives the old value.
template <class T, class Update>
T atomically(T* address, Update update) {
  begin_atomic(address, sizeof(T), false);
  return update_atomically(address, update);
}

template <class T, class Update>
T add_atomically(T* address, Update update) {
  begin_atomic(address, sizeof(T), true);
  return update_atomically(address, update);
}

}  // namespace emulator
#pragma GCC visibility pop
