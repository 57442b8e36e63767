// The lanes of a vector that lie inside a row. The others are read as zero. Only AVX-512 leaves their memory untouched.
#pragma once

#include "simd.h"

namespace accelops {

template <class T>
struct Inside {
#ifdef __AVX512F__
  static constexpr bool kTouchesOthers = false;
  uint16_t bits;

  static Inside of(Range lanes) { return {uint16_t(lanes.size() ? (1 << lanes.end) - (1 << lanes.begin) : 0)}; }
  ACCELOPS_INLINE Vec<float> read(const float* from) const { return _mm512_maskz_loadu_ps(bits, from); }
  ACCELOPS_INLINE Vec<double> read(const double* from) const { return _mm512_maskz_loadu_pd(bits, from); }
  ACCELOPS_INLINE void write(float* to, Vec<float> value) const { _mm512_mask_storeu_ps(to, bits, value); }
  ACCELOPS_INLINE void write(double* to, Vec<double> value) const { _mm512_mask_storeu_pd(to, bits, value); }
#else
  static constexpr bool kTouchesOthers = true;
  Int<T> mask[kLanes<T>];

  static Inside of(Range lanes) {
    Inside inside{};
    for (Index lane = lanes.begin; lane < lanes.end; ++lane) inside.mask[lane] = -1;
    return inside;
  }
  ACCELOPS_INLINE Vec<T> read(const T* from) const { return keep(load(mask), load(from)); }
  ACCELOPS_INLINE void write(T* to, Vec<T> value) const { store(to, value); }
#endif
};

}  // namespace accelops
