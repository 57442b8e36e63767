// Products of bfloat16 pairs: AVX512-BF16 adds two products to each lane in the time of one multiply-add.
//
// A pair travels in a float's bits. The instruction is written in assembly, so that the kernels around it need no
// other target than their library's, and it runs only where `pairs_pay` has found it.
#pragma once

#include "formats.h"

#if defined(__AVX512F__) && ACCELOPS_VECTOR_BYTES == 64 && __has_include(<avx512bf16intrin.h>)
#define ACCELOPS_PAIRS
#include <cpuid.h>
#endif

namespace accelops {

#ifdef ACCELOPS_PAIRS
template <class T>
constexpr bool kHasPairs = std::is_same_v<T, float>;

// The gain is measured only on AMD's processors.
inline bool pairs_pay() {
  static const bool pay = [] {
    unsigned features, unused;
    return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) &&
           features & 1 << 5;
  }();
  return pay;
}
#else
template <class T>
constexpr bool kHasPairs = false;

inline bool pairs_pay() { return false; }
#endif

// sum + a * b, or with `Pairs` the sum plus both products of each lane.
template <bool Pairs, class V>
ACCELOPS_INLINE V multiply_add(V sum, V a, V b) {
  if constexpr (Pairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  } else {
    return sum + a * b;
  }
}

// Packs floats that hold bfloat16 values, and notes whether their sums will be what float arithmetic gives.
//
// The instruction flushes subnormal factors and sums to zero. A factor of at least 2^-56 is a multiple of 2^-63, so
// every sum of such products is a multiple of 2^-126, which is zero or normal.
class PairPacker {
 public:
  ACCELOPS_INLINE Vec<float> pack(Vec<float> first, Vec<float> second) {
    const Words low = bit_cast<Words>(first), high = bit_cast<Words>(second);
    least_ = lesser(least_, lesser(low + low - 1, high + high - 1));  // without the sign, and with zero the greatest
    return bit_cast<Vec<float>>(low >> 16 | high);
  }

  bool exact() const {
    bool all = true;
    for (int lane = 0; lane < kLanes<float>; ++lane) all &= least_[lane] >= ((127u - 56) << 24) - 1;
    return all;
  }

 private:
  Words least_ = ~Words{};
};

}  // namespace accelops
