// Stores past the caches, for a result that would not stay in them anyway.
#pragma once

#include "simd.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace accelops {

// A store past the caches, to an aligned address. Memory then need not read each line before it is overwritten.
template <class V>
ACCELOPS_INLINE void stream(void* destination, V value) {
#ifdef __AVX512F__
  if constexpr (sizeof value == 64) return _mm512_stream_si512(static_cast<__m512i*>(destination), __m512i(value));
#endif
#ifdef __AVX__
  if constexpr (sizeof value == 32) return _mm256_stream_si256(static_cast<__m256i*>(destination), __m256i(value));
#endif
#ifdef __SSE2__
  if constexpr (sizeof value == 16) return _mm_stream_si128(static_cast<__m128i*>(destination), __m128i(value));
#endif
  store(destination, value);
}

// Only after this may another thread read what was streamed.
inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace accelops
