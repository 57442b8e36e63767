// IEEE 754's four roundings, which CUDA's intrinsics name by the suffixes _rn, _rz, _rd and _ru.
#pragma once

#include <cfenv>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __HIP__
#define ACCELOPS_ANYWHERE __host__ __device__ inline
#define ACCELOPS_UNFUSED _Pragma("clang fp contract(off)")
#else
#define ACCELOPS_ANYWHERE inline
#define ACCELOPS_UNFUSED  // The emulators never fuse a product with a sum.
#endif

// Expands `DEFINE(suffix, mode)` for each of them.
#define ACCELOPS_EACH_ROUNDING(DEFINE) \
  DEFINE(rn, FE_TONEAREST) DEFINE(rz, FE_TOWARDZERO) DEFINE(rd, FE_DOWNWARD) DEFINE(ru, FE_UPWARD)

namespace accelops::rounding {

// A GPU saturates. It turns NaN into zero, or into the top bit alone where either type has 64 bits.
template <class Integer, int kRounding, class Real>
ACCELOPS_ANYWHERE Integer to_integer(Real value) {
  using Limits = std::numeric_limits<Integer>;
  if (value != value) return sizeof(Real) == 8 || sizeof(Integer) == 8 ? Integer(1ull << (8 * sizeof(Integer) - 1)) : 0;
  const Real whole = kRounding == FE_TONEAREST  ? std::rint(value)
                     : kRounding == FE_DOWNWARD ? std::floor(value)
                     : kRounding == FE_UPWARD   ? std::ceil(value)
                                                : std::trunc(value);
  if (whole <= Real(Limits::min())) return Limits::min();
  return whole >= Real(Limits::max()) ? Limits::max() : Integer(whole);
}

// The bits of a 16-bit float with `kFraction` bits of fraction: 10 for float16 and 7 for bfloat16.
template <int kFraction, int kRounding = FE_TONEAREST>
ACCELOPS_ANYWHERE unsigned short narrowed(double value) {
  constexpr int kBias = (1 << (14 - kFraction)) - 1, kInfinity = (2 * kBias + 1) << kFraction;
  constexpr uint64_t kLeadingOne = uint64_t(1) << 52;
  const uint64_t bits = __builtin_bit_cast(uint64_t, value);
  const int sign = bits >> 48 & 0x8000, field = bits >> 52 & 0x7ff;
  if (field == 0x7ff) return value != value ? 0x7fff : sign | kInfinity;
  if (value == 0) return sign;

  // A subnormal result drops more bits. A carry out of the fraction raises the exponent, as it should.
  const int exponent = field - 1023 + kBias;
  const int dropped = exponent > 0 ? 52 - kFraction : exponent > -16 ? 53 - kFraction - exponent : 62;
  const uint64_t significand = bits % kLeadingOne + kLeadingOne, step = uint64_t(1) << dropped;
  const bool nearest = kRounding == FE_TONEAREST, outward = kRounding == (sign ? FE_DOWNWARD : FE_UPWARD);
  const uint64_t push = nearest ? step / 2 - 1 + (significand >> dropped & 1) : outward ? step - 1 : 0;
  const int size = (exponent > 0 ? (exponent - 1) << kFraction : 0) + int((significand + push) >> dropped);
  const int largest = nearest || outward ? kInfinity : kInfinity - 1;
  return sign | (size < largest ? size : largest);
}

// The same for the commonest case, but quicker.
template <int kFraction>
ACCELOPS_ANYWHERE unsigned short nearest(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  if constexpr (kFraction == 7) return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#ifdef __HIP_DEVICE_COMPILE__
  return __builtin_bit_cast(unsigned short, _Float16(value));
#else
  return narrowed<kFraction>(value);
#endif
}

template <int kFraction>
ACCELOPS_ANYWHERE float widened(unsigned short bits) {
  if constexpr (kFraction == 7) return __builtin_bit_cast(float, unsigned(bits) << 16);
#ifdef __HIP_DEVICE_COMPILE__
  return float(__builtin_bit_cast(_Float16, bits));
#else
  const unsigned size = bits & 0x7fff, sign = unsigned(bits & 0x8000) << 16;
  if (size < 0x400) return float(size) * (sign ? -0x1p-24f : 0x1p-24f);
  return __builtin_bit_cast(float, sign | ((size << 13) + (size < 0x7c00 ? 112u << 23 : 224u << 23)));
#endif
}

// The next two keep a trace of what a double cannot hold in its last place, so that `narrowed` does not round twice.

template <class Integer>
ACCELOPS_ANYWHERE double sticky(Integer value) {
  const bool negative = std::is_signed_v<Integer> && int64_t(value) < 0;
  uint64_t size = negative ? -uint64_t(value) : uint64_t(value);
  if (size >> 53 && size % 2048) size = (size - size % 2048) | 2048;
  return negative ? -double(size) : double(size);
}

ACCELOPS_ANYWHERE double sticky_sum(double a, double b) {
  const double sum = a + b, from_b = sum - a, lost = (a - (sum - from_b)) + (b - from_b);
  const uint64_t bits = __builtin_bit_cast(uint64_t, sum);
  if (!__builtin_isfinite(sum) || lost == 0 || bits % 2) return sum;
  return __builtin_bit_cast(double, (lost > 0) == (sum > 0) ? bits + 1 : bits - 1);
}

}  // namespace accelops::rounding
