// The activation of a panel of the fine map, in place, with the signs that it writes or reads.
//
// It walks down one run of `sign_bits.h` at a time. A run at an edge of the map has its signs in a column of its own,
// so the inner loops have no special case.
#pragma once

#include "ops/filtered_lrelu/arguments.h"
#include "polyphase.h"
#include "sign_bits.h"

namespace accelops::filtered_lrelu {

template <class T>
class Activation {
 public:
  Activation(const Inputs& inputs, Index most_rows)
      : leaky_(inputs.slope, inputs.gain, inputs.clamp), edge_(most_rows * kRunBytes) {}

  // `xs` starts on a group of signs, here and below.
  void apply(const fir::Sheet<T>& fine, Range ys, Range xs) const {
    for (Index x = xs.begin; x < xs.end; x += kRun) activate<false>(fine.at(ys.begin, x), fine.pitch, ys.size());
  }

  // Also writes the signs of the `owned` pixels, which end with a group or with the map.
  void apply_and_note(const fir::Sheet<T>& fine, Range ys, Range xs, const Tensor& signs, const Patch& owned) {
    apply(fine, {owned.ys.end, ys.end}, xs);
    const Index rows = owned.ys.size(), step = signs.strides[2];
    for (Index x = xs.begin; x < xs.end; x += kRun) {
      T* const pixels = fine.at(ys.begin, x);
      const Index count = std::min(owned.xs.end - x, kRun);
      if (count <= 0) {
        activate<false>(pixels, fine.pitch, rows);
        continue;
      }
      uint8_t* const groups = address(signs, owned, ys.begin, x / kSignGroup);
      if (count == kRun) {
        activate<true>(pixels, fine.pitch, rows, groups, step);
        continue;
      }
      activate<true>(pixels, fine.pitch, rows, edge_, kRunBytes);
      for (Index byte = 0; byte < 2 * ceil_div(count, kSignGroup); ++byte) {
        const int inside = (1 << at_most(count - byte / 2 * kSignGroup, kSignGroup)) - 1;
        for (Index row = 0; row < rows; ++row) groups[row * step + byte] = edge_[row * kRunBytes + byte] & inside;
      }
    }
  }

  // Multiplies by the derivative that the signs of one plane stand for. Outside their map, `fine` must be zero.
  void apply_derivative(const fir::Sheet<T>& fine, Range ys, Range xs, const Tensor& signs, const Patch& plane) {
    ys = ys.within({0, signs.shape[2]});
    xs = xs.within({0, signs.shape[3] * kSignGroup});
    const Index rows = ys.size(), step = signs.strides[2];
    for (Index x = xs.begin; rows && x < xs.end; x += kRun) {
      const uint8_t* const groups = address(signs, plane, ys.begin, x / kSignGroup);
      const Index bytes = std::min(2 * (signs.shape[3] - x / kSignGroup), kRunBytes);
      if (bytes == kRunBytes && signs.strides[3] == 2 && signs.strides[4] == 1) {
        scale(fine.at(ys.begin, x), fine.pitch, rows, groups, step);
        continue;
      }
      for (Index byte = 0; byte < bytes; ++byte) {
        const uint8_t* const column = groups + byte / 2 * signs.strides[3] + byte % 2 * signs.strides[4];
        for (Index row = 0; row < rows; ++row) edge_[row * kRunBytes + byte] = column[row * step];
      }
      scale(fine.at(ys.begin, x), fine.pitch, rows, edge_, kRunBytes);
    }
  }

 private:
  static constexpr Index kRun = kSignRun<T>, kRunBytes = 2 * kRun / kSignGroup;

  static uint8_t* address(const Tensor& signs, const Patch& plane, Index y, Index group) {
    return static_cast<uint8_t*>(signs.data) + signs.at(plane.n, plane.channel, y, group);
  }

  template <bool Notes>
  ACCELOPS_NOINLINE void activate(T* pixels, Index pitch, Index rows, uint8_t* groups = nullptr, Index step = 0) const {
    const Leaky<T> leaky = leaky_;
    const auto vector = [&](int i) ACCELOPS_LAMBDA {
      SignMasks<T> signs;
      store(pixels + i, leaky.of(load(pixels + i), signs));
      return signs;
    };
#pragma GCC unroll 4
    for (Index row = 0; row < rows; ++row) {
      if constexpr (Notes) {
        write_signs<T>(groups + row * step, vector);
      } else {
        for (int i = 0; i < kRun; i += kLanes<T>) vector(i);
      }
      pixels += pitch;
    }
  }

  ACCELOPS_NOINLINE void scale(T* pixels, Index pitch, Index rows, const uint8_t* groups, Index step) const {
    const Leaky<T> leaky = leaky_;
#pragma GCC unroll 4
    for (Index row = 0; row < rows; ++row) {
      read_signs<T>(groups + row * step, [&](int i, SignMasks<T> signs) ACCELOPS_LAMBDA {
        store(pixels + i, leaky.times_derivative(load(pixels + i), signs));
      });
      pixels += pitch;
    }
  }

  const Leaky<T> leaky_;
  Buffer<uint8_t> edge_;
};

}  // namespace accelops::filtered_lrelu
