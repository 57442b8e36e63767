// Exponentials and logarithms of whole vectors. In float, `exp` and `expm1` take up to 88, and `log1p` from 0 to 1.
#pragma once

#include <cmath>

#include "simd.h"

namespace accelops {

template <class T>
struct Math;

// The polynomials have the least largest relative error on their ranges, which is under one rounding.
template <>
struct Math<float> {
  using V = Vec<float>;

  static ACCELOPS_INLINE V exp(V x) {
    const auto [power, rest] = split(x);
    return power * rest + power;
  }

  static ACCELOPS_INLINE V expm1(V x) {
    const auto [power, rest] = split(x);
    return power * rest + (power - 1);
  }

  // This is 2 atanh(s), whose series has only odd powers of an s up to 1/3.
  static ACCELOPS_INLINE V log1p(V x) {
    const V s = x / (2 + x), square = s * s;
    return s *
           (2 + square * (0.666664124f + square * (0.400216997f + square * (0.279991418f + square * 0.280244589f))));
  }

 private:
  // A power of two and a rest, with exp(x) = power * (1 + rest). The power is 0 where it would be subnormal.
  static ACCELOPS_INLINE std::array<V, 2> split(V x) {
    constexpr float kLog2E = 1.44269504f;
    constexpr float kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;  // A multiple of the first is exact.
    constexpr float kShift = 0x1.8p23f + 127;  // A sum with this is whole, and ends in the bits of a float's exponent.
    x = greater(V{} - 88, x);
    const V shifted = x * kLog2E + kShift;
    const V whole = shifted - kShift;
    const V r = x - whole * kLn2High - whole * kLn2Low, square = r * r;
    const V series =
        (0.49999997f + r * 0.166665435f) + square * ((0.0416672006f + r * 0.008366514f) + square * 0.00138825225f);
    return {bit_cast<V>(bit_cast<Vec<uint32_t>>(shifted) << 23), r + square * series};
  }
};

template <>
struct Math<double> {
  using V = Vec<double>;

  static V exp(V x) { return each_lane(x, std::exp); }
  static V expm1(V x) { return each_lane(x, std::expm1); }
  static V log1p(V x) { return each_lane(x, std::log1p); }

 private:
  // Being `const` lets the compiler drop a call whose result is not read, though it might have set `errno`.
  static ACCELOPS_NOINLINE __attribute__((const)) V each_lane(V x, double (*function)(double)) {
    for (int lane = 0; lane < kLanes<double>; ++lane) x[lane] = function(x[lane]);
    return x;
  }
};

}  // namespace accelops
