// A vector of pixels, for `depthwise_rows.h`. One of 16 lanes has two halves, which need not be neighbours in memory:
// on a narrow map they hold the same columns of two planes.
#pragma once

#include "registers.h"

namespace accelops::depthwise_conv2d {

constexpr int kHalf = std::min(kLanes<float>, 8);
constexpr bool kSplit = kLanes<float> > kHalf;

// The second half lies `apart` elements after the first.
ACCELOPS_INLINE Vec<float> load_halves(const float* first, Index apart) {
#if ACCELOPS_MASKS
  return _mm512_mask_broadcast_f32x8(_mm512_castps256_ps512(_mm256_loadu_ps(first)), 0xff00,
                                     _mm256_loadu_ps(first + apart));
#else
  Vec<float> value = load(first);
  if constexpr (kSplit) std::memcpy(reinterpret_cast<float*>(&value) + kHalf, first + apart, kHalf * sizeof(float));
  return value;
#endif
}

// Stores a row's pixels: `Stride` vectors, whose lanes alternate. Split vectors write only so many elements of each
// half. Others are written whole.
template <int Stride>
class RowStore {
 public:
  RowStore(Index first, Index second) : counts_{at_most(first, Stride * kHalf), at_most(second, Stride * kHalf)} {}

  ACCELOPS_INLINE void operator()(float* first, Index apart, Vec<float> even, Vec<float> odd = Vec<float>{}) const {
    Vec<float> values[2] = {even};
    if constexpr (Stride == 2) {
      values[0] = shuffle<Zip<0>>(even, odd);
      values[1] = shuffle<Zip<1>>(even, odd);
    }
    unroll<kSplit ? 2 : Stride>([&](auto i) ACCELOPS_LAMBDA {
#if ACCELOPS_MASKS
      if constexpr (Stride == 2) {
        _mm512_mask_storeu_ps(first + i * apart, masks_[i], values[i]);
      } else {
        _mm256_mask_storeu_ps(first + i * apart, masks_[i], _mm512_maskz_extractf32x8_ps(0xff, even, i));
      }
#else
      if constexpr (kSplit) {
        std::memcpy(first + i * apart, reinterpret_cast<float*>(values) + i * Stride * kHalf,
                    counts_[i] * sizeof(float));
      } else {
        store(first + i * kHalf, values[i]);
      }
#endif
    });
  }

 private:
  const int counts_[2];
  const uint16_t masks_[2] = {uint16_t((1 << counts_[0]) - 1), uint16_t((1 << counts_[1]) - 1)};
};

}  // namespace accelops::depthwise_conv2d
