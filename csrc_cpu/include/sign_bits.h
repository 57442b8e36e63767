// The bits of `signs.h` in memory, a run of whole vectors and whole groups at a time.
#pragma once

#include "signs.h"
#include "simd.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace accelops {

// A run has one group of elements, or two if a vector does.
template <class T>
constexpr int kSignRun = kLanes<T> > kSignGroup ? kLanes<T> : kSignGroup;

template <class T>
using SignMasks = Signs<Mask<Vec<T>>>;

// A run's bytes are read as one little-endian word. This is each lane's `negative` bit there, for a run's first vector.
template <class T, int... I>
ACCELOPS_INLINE Mask<Vec<T>> sign_places(std::integer_sequence<int, I...>) {
  return Mask<Vec<T>>{(1 << (I + I / kSignGroup * kSignGroup))...};
}
template <class T>
ACCELOPS_INLINE Mask<Vec<T>> sign_places() {
  return sign_places<T>(std::make_integer_sequence<int, kLanes<T>>{});
}

template <class T>
ACCELOPS_INLINE uint32_t sign_word(Mask<Vec<T>> mask) {
#ifdef __SSE2__
  if constexpr (sizeof mask == 16 && sizeof(T) == 4) return _mm_movemask_ps(__m128(mask));
#endif
#ifdef __AVX__
  if constexpr (sizeof mask == 32 && sizeof(T) == 4) return _mm256_movemask_ps(__m256(mask));
#endif
#ifdef __AVX512F__
  if constexpr (sizeof mask == 64 && sizeof(T) == 4) {
    const uint32_t bits = _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
    return (bits & 0xff) | (bits & 0xff00) << kSignGroup;
  }
#endif
  mask &= sign_places<T>();
  unroll<__builtin_ctz(kLanes<T>)>([&](auto round) ACCELOPS_LAMBDA { mask |= shuffle<Swap<1 << round>>(mask, mask); });
  return uint32_t(mask[0]);
}

// Writes the signs of one run, to 2 * kSignRun<T> / kSignGroup bytes. signs_at(i) gives those of the vector that starts
// at the run's element i.
template <class T, class F>
ACCELOPS_INLINE void write_signs(uint8_t* groups, F signs_at) {
  uint32_t word = 0;
  unroll<kSignRun<T> / kLanes<T>>([&](int k) ACCELOPS_LAMBDA {
    const SignMasks<T> signs = signs_at(k * kLanes<T>);
    word |= (sign_word<T>(signs.negative) | sign_word<T>(signs.clamped) << kSignGroup) << k * kLanes<T>;
  });
  std::memcpy(groups, &word, 2 * kSignRun<T> / kSignGroup);
}

// Reads the signs of one run, and calls body(i, signs) for the vector that starts at each element i.
template <class T, class F>
ACCELOPS_INLINE void read_signs(const uint8_t* groups, F body) {
  using Word = std::conditional_t<kSignRun<T> == kSignGroup, uint16_t, uint32_t>;
  const auto words = Mask<Vec<T>>(Vec<Word>{} + load_as<Word>(groups));
  unroll<kSignRun<T> / kLanes<T>>([&](int k) ACCELOPS_LAMBDA {
    const Mask<Vec<T>> negative = sign_places<T>() << k * kLanes<T>, clamped = negative << kSignGroup;
    body(k * kLanes<T>, SignMasks<T>{(words & negative) == negative, (words & clamped) == clamped});
  });
}

}  // namespace accelops
