// The four dtypes in memory. Each reads a vector of them into the type that sums are kept in, and writes one back,
// rounding to nearest even.
#pragma once

#include "abi.h"
#include "simd.h"

namespace accelops {

template <class T>
struct Plain {
  using Stored = T;
  static ACCELOPS_INLINE Vec<T> widen(Vec<T> value) { return value; }
  static ACCELOPS_INLINE Vec<T> narrow(Vec<T> value) { return value; }
};

using Words = Vec<uint32_t>;
using Halves = Vec<uint16_t, kLanes<float>>;

ACCELOPS_INLINE Words to_words(Halves halves) {
#if defined(__AVX2__) && ACCELOPS_VECTOR_BYTES == 32  // GCC converts each half on its own
  return bit_cast<Words>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(halves)));
#else
  return __builtin_convertvector(halves, Words);
#endif
}

struct BFloat16 {
  using Stored = uint16_t;
  static ACCELOPS_INLINE Vec<float> widen(Halves value) { return bit_cast<Vec<float>>(to_words(value) << 16); }
  static ACCELOPS_INLINE Halves narrow(Vec<float> value) {
    const Words bits = bit_cast<Words>(value);
    const Words nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(value == value ? nearest : Words{} + 0x7fc0, Halves);
  }
};

struct Float16 {
  using Stored = uint16_t;
#if defined(__AVX512F__) && ACCELOPS_VECTOR_BYTES == 64
  // The forms without a mask draw a false warning from GCC 12.
  static ACCELOPS_INLINE Vec<float> widen(Halves value) {
    return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(value));
  }
  static ACCELOPS_INLINE Halves narrow(Vec<float> value) {
    return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
  }
#elif defined(__F16C__)
  static constexpr int kParts = kLanes<float> / 8;

  static ACCELOPS_INLINE Vec<float> widen(Halves value) {
    __m256 parts[kParts];
    unroll<kParts>([&](int i) ACCELOPS_LAMBDA {
      parts[i] = _mm256_cvtph_ps(load_as<__m128i>(reinterpret_cast<const char*>(&value) + 16 * i));
    });
    return load_as<Vec<float>>(parts);
  }
  static ACCELOPS_INLINE Halves narrow(Vec<float> value) {
    __m128i parts[kParts];
    unroll<kParts>([&](int i) ACCELOPS_LAMBDA {
      const __m256 part = load_as<__m256>(reinterpret_cast<const char*>(&value) + 32 * i);
      parts[i] = _mm256_cvtps_ph(part, _MM_FROUND_TO_NEAREST_INT);
    });
    return load_as<Halves>(parts);
  }
#else
  // Adding 0.5 lines a float's last bit up with a subnormal half's, 2^-24; the two exponents' biases differ by 112.
  static constexpr uint32_t kOneHalf = 126 << 23, kRebias = 112 << 23;

  static ACCELOPS_INLINE Vec<float> widen(Halves value) {
    const Words bits = to_words(value), magnitude = bits & 0x7fff;
    const Words normal = (magnitude << 13) + kRebias;
    const Words subnormal = bit_cast<Words>(bit_cast<Vec<float>>(magnitude + kOneHalf) - 0.5f);
    const Words wide = magnitude < 0x400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kRebias;
    return bit_cast<Vec<float>>(wide | (bits & 0x8000) << 16);
  }
  static ACCELOPS_INLINE Halves narrow(Vec<float> value) {
    const Words bits = bit_cast<Words>(value), magnitude = bits & 0x7fffffff;
    const Words normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Words subnormal = bit_cast<Words>(bit_cast<Vec<float>>(magnitude) + 0.5f) - kOneHalf;
    const Words beyond = value == value ? Words{} + 0x7c00 : Words{} + 0x7e00;
    const Words half = magnitude < (113u << 23) ? subnormal : magnitude < (143u << 23) ? normal : beyond;
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
  }
#endif
};

// Calls body(format) for a dtype whose sums are kept in T.
template <class T, class F>
ACCELOPS_INLINE void with_format(Index dtype, F body) {
  if constexpr (sizeof(T) == 4) {
    if (dtype == ACCELOPS_FLOAT16) return body(Float16{});
    if (dtype == ACCELOPS_BFLOAT16) return body(BFloat16{});
  }
  body(Plain<T>{});
}

}  // namespace accelops
