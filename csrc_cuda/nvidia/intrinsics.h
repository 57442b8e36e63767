// Half types, shuffles and atomics, as NVIDIA spells them. `csrc_hip` has a header of the same name.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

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
  if constexpr (N == 4) {
    atomicAdd(reinterpret_cast<float4*>(address), make_float4(values[0], values[1], values[2], values[3]));
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(address + i, values[i]);
  }
}

}  // namespace accelops
