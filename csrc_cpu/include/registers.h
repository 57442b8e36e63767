// Moving a vector between a tensor and a register, for kernels that convert each element as they use it.
#pragma once

#include "formats.h"

namespace accelops {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

// Whether converting a half takes so few instructions that it can be done again for each use.
#ifdef __F16C__
constexpr bool kConvertsHalves = true;
#else
constexpr bool kConvertsHalves = false;
#endif

#if defined(__AVX512F__) && ACCELOPS_VECTOR_BYTES == 64
#define ACCELOPS_MASKS 1
#else
#define ACCELOPS_MASKS 0
#endif

// Reads and writes the first `count` lanes of a vector, or all of them. Only AVX-512 can leave any out.
//
// A NaN that is written as bfloat16 must have come from arithmetic on bfloat16 values. Its low bits are then zero, so
// rounding leaves it a NaN.
template <class Format, class T>
class Lanes {
 public:
  static constexpr Index kFewest = ACCELOPS_MASKS ? 1 : kLanes<T>;

#if ACCELOPS_MASKS
  explicit Lanes(Index count) : mask_(in_register(__mmask16((1u << at_most(count, kLanes<T>)) - 1))) {}

  ACCELOPS_INLINE Vec<T> read(const void* from) const {
    if constexpr (std::is_same_v<Format, BFloat16>) {
      Vec<T> value;  // GCC would clear the upper half of `halves` first, which nothing reads
      const __m256i halves = _mm256_maskz_loadu_epi16(mask_, from);
      asm("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(value) : "v"(halves), "v"(spread_), "Yk"(odd_));
      return value;
    } else if constexpr (std::is_same_v<Format, Float16>) {
      return _mm512_maskz_cvtph_ps(0xffff, _mm256_maskz_loadu_epi16(mask_, from));
    } else if constexpr (sizeof(T) == 4) {
      return _mm512_maskz_loadu_ps(mask_, from);
    } else {
      return _mm512_maskz_loadu_pd(mask_, from);
    }
  }

  ACCELOPS_INLINE void write(void* to, Vec<T> value) const {
    if constexpr (std::is_same_v<Format, BFloat16>) {
      // Of the values that are half way or more, only a tie above an even one must not carry.
      const __m512i bits = __m512i(value);
      const __mmask16 carries = _mm512_test_epi32_mask(bits, __m512i(odd_or_past_tie_));
      const __m512i nearest = _mm512_mask_add_epi32(bits, carries, bits, __m512i(half_));
      const __m512i halves = _mm512_permutexvar_epi16(__m512i(gather_), nearest);
      _mm256_mask_storeu_epi16(to, mask_, load_as<__m256i>(&halves));
    } else if constexpr (std::is_same_v<Format, Float16>) {
      _mm256_mask_storeu_epi16(to, mask_, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
    } else if constexpr (sizeof(T) == 4) {
      _mm512_mask_storeu_ps(to, mask_, value);
    } else {
      _mm512_mask_storeu_pd(to, mask_, value);
    }
  }

 private:
  static constexpr Words kRamp{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  // Behind a branch, the compiler would make each constant again for each use.
  template <class Mask>
  static ACCELOPS_INLINE Mask in_register(Mask mask) {
    asm("" : "+Yk"(mask));
    return mask;
  }

  const __mmask16 mask_;
  const __mmask32 odd_ = in_register(__mmask32{0xaaaaaaaa});
  const Words spread_ = opaque(kRamp << 16), gather_ = opaque(kRamp * 0x40004 + 0x30001);
  const Words odd_or_past_tie_ = opaque(Words{} + 0x17fff), half_ = opaque(Words{} + 0x8000);
#else
  explicit Lanes(Index) {}

  ACCELOPS_INLINE Vec<T> read(const void* from) const {
    return Format::widen(load_as<Vec<typename Format::Stored, kLanes<T> > >(from));
  }
  ACCELOPS_INLINE void write(void* to, Vec<T> value) const { store(to, Format::narrow(value)); }
#endif
};

}  // namespace accelops
