// CUDA's warp functions that take a mask. A warp is a wavefront, of `warpSize` lanes.
//
// The lanes of a wavefront move in step, so nothing has to wait for those of a mask: it only chooses whose votes count.
#pragma once

#include <type_traits>

#include "../../csrc_common/cuda/wide_mask.h"

namespace accelops::hip {

using lanes::WideMask;

// CUDA has no shuffle of an integer that is narrower than an int.
template <class T>
using Shuffled = std::conditional_t<std::is_integral_v<T> && (sizeof(T) < sizeof(int)), int, T>;

template <class T, class Shuffle>
__device__ T by_words(T value, Shuffle shuffle) {
  static_assert(sizeof(T) <= 8, "a warp exchanges numbers of at most 8 bytes");
  int words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (int& word : words) word = shuffle(word);
  __builtin_memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

}  // namespace accelops::hip

#define ACCELOPS_SHUFFLE(name)                                                                                        \
  template <class T>                                                                                                  \
  __device__ accelops::hip::Shuffled<T> name##_sync(accelops::hip::WideMask, T value, int operand,                    \
                                                    int width = warpSize) {                                           \
    return accelops::hip::by_words<accelops::hip::Shuffled<T>>(value,                                                 \
                                                               [=](int word) { return name(word, operand, width); }); \
  }
ACCELOPS_SHUFFLE(__shfl_down)
ACCELOPS_SHUFFLE(__shfl_up)
ACCELOPS_SHUFFLE(__shfl_xor)
#undef ACCELOPS_SHUFFLE

// HIP 5 does not wrap the lane around the width.
template <class T>
__device__ accelops::hip::Shuffled<T> __shfl_sync(accelops::hip::WideMask, T value, int lane, int width = warpSize) {
  return accelops::hip::by_words<accelops::hip::Shuffled<T>>(
      value, [=](int word) { return __shfl(word, lane & (width - 1), width); });
}

__device__ inline void __syncwarp(accelops::hip::WideMask = 0xffffffff) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ inline accelops::hip::WideMask __activemask() { return __ballot(true); }

__device__ inline accelops::hip::WideMask __ballot_sync(accelops::hip::WideMask mask, int vote) {
  const unsigned long long votes = __ballot(vote);
  if (!(mask.bits >> __lane_id() & 1))
    __assert_fail("a lane is not in the mask of its own vote", __FILE__, __LINE__, __func__);
  return votes & mask.bits;
}

__device__ inline int __any_sync(accelops::hip::WideMask mask, int vote) { return __ballot_sync(mask, vote).bits != 0; }
__device__ inline int __all_sync(accelops::hip::WideMask mask, int vote) { return !__any_sync(mask, !vote); }
__device__ inline int __uni_sync(accelops::hip::WideMask mask, int vote) {
  return __any_sync(mask, vote) != __any_sync(mask, !vote);
}

// Each round settles the lanes that hold the value of the first lane left.
template <class T>
__device__ accelops::hip::WideMask __match_any_sync(accelops::hip::WideMask mask, T value) {
  static_assert(sizeof(T) <= 8, "a warp exchanges numbers of at most 8 bytes");
  unsigned long long own = 0, same = 0;
  __builtin_memcpy(&own, &value, sizeof(T));
  const unsigned long long members = __ballot_sync(mask, true).bits;
  for (unsigned long long left = __ballot(true); left;) {
    const bool matches = __shfl_sync(left, own, __builtin_ctzll(left)) == own;
    const unsigned long long settled = __ballot(matches);
    if (matches) same = settled;
    left &= ~settled;
  }
  return same & members;
}

template <class T>
__device__ accelops::hip::WideMask __match_all_sync(accelops::hip::WideMask mask, T value, int* same) {
  const unsigned long long members = __ballot_sync(mask, true).bits;
  *same = __match_any_sync(mask, value).bits == members;
  return *same ? members : 0;
}

// Every active lane takes every step, since lanes with other masks may be running beside these.
#define ACCELOPS_REDUCE(name, T, result)                                                       \
  __device__ inline T __reduce_##name##_sync(accelops::hip::WideMask mask, T value) {          \
    const unsigned long long others = __ballot_sync(mask, true).bits & ~(1ull << __lane_id()); \
    T a = value;                                                                               \
    for (unsigned long long left = __ballot(true); left; left &= left - 1) {                   \
      const T b = __shfl(value, __builtin_ctzll(left));                                        \
      if (others & left & -left) a = result;                                                   \
    }                                                                                          \
    return a;                                                                                  \
  }
ACCELOPS_REDUCE(add, int, unsigned(a) + b)
ACCELOPS_REDUCE(add, unsigned, a + b)
ACCELOPS_REDUCE(min, int, min(a, b))
ACCELOPS_REDUCE(min, unsigned, min(a, b))
ACCELOPS_REDUCE(max, int, max(a, b))
ACCELOPS_REDUCE(max, unsigned, max(a, b))
ACCELOPS_REDUCE(and, unsigned, (a & b))
ACCELOPS_REDUCE(or, unsigned, a | b)
ACCELOPS_REDUCE(xor, unsigned, a ^ b)
#undef ACCELOPS_REDUCE
