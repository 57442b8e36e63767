// Half types, shuffles and atomics, as NVIDIA spells them. `csrc_hip` has a header of the same name.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#ifndef EMULATED_WARP
extern __shared__ uint4 shared_memory[];
#endif

namespace accelops {

__device__ __forceinline__ float from_float16(unsigned short bits) { return __half2float(__ushort_as_half(bits)); }

// Two values, rounded to nearest even, in one word.
__device__ __forceinline__ unsigned to_float16s(float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return reinterpret_cast<const unsigned&>(pair);
}

__device__ __forceinline__ unsigned to_bfloat16s(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return reinterpret_cast<const unsigned&>(pair);
}

// Memory that no thread of this launch writes.
template <class T>
__device__ __forceinline__ T read_only(const T* address) {
  return __ldg(address);
}

// Zeros unless `inside`, and then the address may be anything. This is one predicated instruction.
template <class T>
__device__ __forceinline__ T read_only_if(bool inside, const T* address) {
  return inside ? __ldg(address) : T{};
}

// nvcc splits the assignment of a vector into single words wherever it merges branches, so stores are spelled out.
template <class T>
__device__ __forceinline__ void write_global(T* address, T value) {
  __stwb(address, value);
}

__device__ __forceinline__ void write_shared(uint4* address, uint4 value) {
#ifdef __CUDACC__
  const unsigned place = __cvta_generic_to_shared(address);
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(place), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
#else
  *address = value;
#endif
}

// From Hopper on, nvcc would read a special register for this address again in every branch.
__device__ __forceinline__ void* shared_start() {
#ifdef __CUDACC__
  unsigned place = __cvta_generic_to_shared(shared_memory);
  asm("" : "+r"(place));
  return __cvta_shared_to_generic(place);
#else
  return emulator::dynamic_shared();
#endif
}

// These three guide AMD's compiler, and its header explains them. Here they do nothing.
__device__ __forceinline__ void keep_order() {}
__device__ __forceinline__ int afresh(int value) { return value; }

template <class Kernel>
__device__ __forceinline__ const Kernel& reread(const Kernel& kernel) {
  return kernel;
}

// Every lane of the warp must take part in a shuffle.
template <class T>
__device__ __forceinline__ T shuffle(T value, int lane, int width) {
  return __shfl_sync(0xffffffffu, value, lane, width);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int bits) {
  return __shfl_xor_sync(0xffffffffu, value, bits);
}

template <class T, int N>
__device__ __forceinline__ void add_atomically(T* address, const T (&values)[N]) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  if constexpr (N == 4 && sizeof(T) == 4) {
    atomicAdd(reinterpret_cast<float4*>(address), make_float4(values[0], values[1], values[2], values[3]));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(address + i, values[i]);
  }
}

}  // namespace accelops
