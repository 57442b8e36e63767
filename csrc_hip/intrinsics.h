// Half types, shuffles and atomics, in place of `csrc_cuda/nvidia/intrinsics.h`.
//
// It uses only what HIP 5 to 7 all have: their headers for half types and their `_sync` shuffles differ.
#pragma once

#include <cuda_runtime.h>

#ifdef EMULATED_WARP
#include <cuda_fp16.h>
#else
extern __shared__ uint4 shared_memory[];
#endif

namespace accelops {

#ifdef EMULATED_WARP
using NativeHalf = __half;  // Not every host compiler has _Float16.
inline void* shared_start() { return emulator::dynamic_shared(); }
#else
using NativeHalf = _Float16;
__device__ __forceinline__ void* shared_start() { return shared_memory; }
#endif

__device__ __forceinline__ float from_float16(unsigned short bits) {
  return float(__builtin_bit_cast(NativeHalf, bits));
}

__device__ __forceinline__ unsigned to_float16s(float low, float high) {
  const auto round = [](float value) -> unsigned { return __builtin_bit_cast(unsigned short, NativeHalf(value)); };
  return round(low) | round(high) << 16;
}

// No instruction rounds to bfloat16 before gfx950.
__device__ __forceinline__ unsigned to_bfloat16s(float low, float high) {
  const auto round = [](float value) -> unsigned {
    const unsigned bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
  };
  return round(low) | round(high) << 16;
}

template <class T>
__device__ __forceinline__ T read_only(const T* address) {
  return *address;
}

// Nothing writes this. Were it const, it would lie in another address space, and loads that may meet it would be flat.
[[maybe_unused]] static __device__ uint4 zeros_in_memory;

// Zeros unless `inside`, and then the address may be anything. A load that only some lanes make needs a branch here,
// at whose end the compiler often waits for it. So every lane loads, and a run of these is under way together.
template <class T>
__device__ __forceinline__ T read_only_if(bool inside, const T* address) {
  return *(inside ? address : reinterpret_cast<const T*>(&zeros_in_memory));
}

template <class T>
__device__ __forceinline__ void write_global(T* address, T value) {
  *address = value;
}

__device__ __forceinline__ void write_shared(uint4* address, uint4 value) { *address = value; }

// The compiler moves no instruction across this.
__device__ __forceinline__ void keep_order() {
#if defined(__HIP_DEVICE_COMPILE__) && !defined(EMULATED_WARP)
#if __has_builtin(__builtin_amdgcn_sched_barrier)
  __builtin_amdgcn_sched_barrier(0);
#endif
#endif
}

// The same value, of which the compiler then knows nothing. It would keep every earlier comparison with it, each in two
// scalar registers, rather than make it again.
__device__ __forceinline__ int afresh(int value) {
#if defined(__HIP_DEVICE_COMPILE__) && !defined(EMULATED_WARP)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// The running kernel's own struct, which must be the start of the launch's arguments. The compiler loads every member
// before a loop that uses it, and then spills scalar registers. What is used through this is loaded here instead.
template <class Kernel>
__device__ __forceinline__ const Kernel& reread([[maybe_unused]] const Kernel& kernel) {
#if defined(__HIP_DEVICE_COMPILE__) && !defined(EMULATED_WARP)
  auto arguments = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(arguments));
  return *(const Kernel*)arguments;  // only this kind of cast changes the address space
#else
  return kernel;
#endif
}

template <class T>
__device__ __forceinline__ T shuffle(T value, int lane, int width) {
  return __shfl(value, lane, width);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int bits) {
  return __shfl_xor(value, bits);
}

// The build's -munsafe-fp-atomics makes this one instruction on CDNA, which is safe on the memory that torch allocates.
template <class T, int N>
__device__ __forceinline__ void add_atomically(T* address, const T (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(address + i, values[i]);
}

}  // namespace accelops
