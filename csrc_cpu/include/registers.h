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
constexpr bool kMasks = ACCELOPS_MASKS;

// Reads and writes a vector, or if it is `Partial` only its first `count` lanes. That needs `kMasks`.
//
// A NaN that is written as bfloat16 must have come from arithmetic on bfloat16 values. Its low bits are then zero, so
// rounding leaves it a NaN.
template <class Format, class T, bool Partial>
class Converter {
 public:
  using Stored = Vec<typename Format::Stored, kLanes<T>>;

  explicit Converter([[maybe_unused]] Index count) {
#if ACCELOPS_MASKS
    if (Partial)
      words_ = in_register((uint64_t{1} << at_most(count, kLanes<T>) * sizeof(typename Format::Stored) / 2) - 1);
#endif
  }

  ACCELOPS_INLINE Vec<T> read(const void* from) const {
#if ACCELOPS_MASKS
    if constexpr (Partial && sizeof(Stored) == 64) return Stored(_mm512_maskz_loadu_epi16(words_, from));
    if constexpr (Partial && sizeof(Stored) == 32) return widen(Stored(_mm256_maskz_loadu_epi16(words_, from)));
#endif
    return widen(load_as<Stored>(from));
  }

  ACCELOPS_INLINE void write(void* to, Vec<T> value) const {
#if ACCELOPS_MASKS
    if constexpr (Partial && sizeof(Stored) == 64) return _mm512_mask_storeu_epi16(to, words_, __m512i(value));
    if constexpr (Partial && sizeof(Stored) == 32) return _mm256_mask_storeu_epi16(to, words_, __m256i(narrow(value)));
#endif
    store(to, narrow(value));
  }

  ACCELOPS_INLINE Stored narrow(Vec<T> value) const {
#if ACCELOPS_MASKS
    if constexpr (std::is_same_v<Format, BFloat16>) {
      // Of the values that are half way or more, only a tie above an even one must not carry.
      const __m512i bits = __m512i(value);
      const __mmask16 carries = _mm512_test_epi32_mask(bits, __m512i(odd_or_past_tie_));
      const __m512i nearest = _mm512_mask_add_epi32(bits, carries, bits, __m512i(half_));
      const __m512i halves = _mm512_permutexvar_epi16(__m512i(gather_), nearest);
      return load_as<Stored>(&halves);
    }
#endif
    return Format::narrow(value);
  }

 private:
  ACCELOPS_INLINE Vec<T> widen(Stored halves) const {
#if ACCELOPS_MASKS
    if constexpr (std::is_same_v<Format, BFloat16>) {
      Vec<T> value;  // with an intrinsic, GCC would first clear the register's upper half, which nothing reads
      asm("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(value) : "v"(halves), "v"(spread_), "Yk"(odd_words_));
      return value;
    }
#endif
    return Format::widen(halves);
  }

#if ACCELOPS_MASKS
  static constexpr Words kRamp{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

  // Behind a branch, the compiler would make each constant again for each use.
  static ACCELOPS_INLINE __mmask32 in_register(__mmask32 mask) {
    asm("" : "+Yk"(mask));
    return mask;
  }

  __mmask32 words_ = 0;
  const __mmask32 odd_words_ = in_register(0xaaaaaaaa);
  const Words spread_ = opaque(kRamp << 16), gather_ = opaque(kRamp * 0x40004 + 0x30001);
  const Words odd_or_past_tie_ = opaque(Words{} + 0x17fff), half_ = opaque(Words{} + 0x8000);
#endif
};

}  // namespace accelops
