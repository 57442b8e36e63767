// The atomics of CUDA that HIP lacks. As templates, they give way to a later HIP's own, and to the user's.
#pragma once

#include <cstdint>
#include <type_traits>

namespace accelops::hip {

// Stores update(old) and returns old, for two or four bytes. The hardware compares and swaps only whole words.
template <class T, class Update>
__device__ T atomically(T* address, Update update) {
  using Bits = std::conditional_t<sizeof(T) == 2, unsigned short, unsigned>;
  const unsigned offset = reinterpret_cast<uintptr_t>(address) % 4, others = ~(unsigned(Bits(-1)) << 8 * offset);
  unsigned* const word = reinterpret_cast<unsigned*>(reinterpret_cast<char*>(address) - offset);
  unsigned seen = __atomic_load_n(word, __ATOMIC_RELAXED);
  while (true) {
    const T old = __builtin_bit_cast(T, Bits(seen >> 8 * offset));
    const unsigned updated = __builtin_bit_cast(Bits, T(update(old)));
    const unsigned found = atomicCAS(word, seen, (seen & others) | updated << 8 * offset);
    if (found == seen) return old;
    seen = found;
  }
}

}  // namespace accelops::hip

#define ACCELOPS_EXTREME(T, name, builtin)                                      \
  template <class = void>                                                       \
  __device__ T name(T* address, T value) {                                      \
    return builtin(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT); \
  }
#define ACCELOPS_EXTREMES(T)                             \
  ACCELOPS_EXTREME(T, atomicMax, __hip_atomic_fetch_max) \
  ACCELOPS_EXTREME(T, atomicMin, __hip_atomic_fetch_min)
ACCELOPS_EXTREMES(int)
ACCELOPS_EXTREMES(unsigned)
ACCELOPS_EXTREMES(long long)
ACCELOPS_EXTREMES(unsigned long long)
#undef ACCELOPS_EXTREMES
#undef ACCELOPS_EXTREME

template <class = void>
__device__ unsigned short atomicCAS(unsigned short* address, unsigned short expected, unsigned short value) {
  return accelops::hip::atomically(address, [=](unsigned short old) { return old == expected ? value : old; });
}

template <class = void>
__device__ float2 atomicAdd(float2* address, float2 value) {
  float* const sums = reinterpret_cast<float*>(address);
  return make_float2(atomicAdd(sums, value.x), atomicAdd(sums + 1, value.y));
}

template <class = void>
__device__ float4 atomicAdd(float4* address, float4 value) {
  float* const sums = reinterpret_cast<float*>(address);
  return make_float4(atomicAdd(sums, value.x), atomicAdd(sums + 1, value.y), atomicAdd(sums + 2, value.z),
                     atomicAdd(sums + 3, value.w));
}

// The device's scope includes the block's.
#define atomicAdd_block atomicAdd
#define atomicAnd_block atomicAnd
#define atomicCAS_block atomicCAS
#define atomicDec_block atomicDec
#define atomicExch_block atomicExch
#define atomicInc_block atomicInc
#define atomicMax_block atomicMax
#define atomicMin_block atomicMin
#define atomicOr_block atomicOr
#define atomicSub_block atomicSub
#define atomicXor_block atomicXor
