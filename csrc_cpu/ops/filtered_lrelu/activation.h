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
      : leak_(T(inputs.slope * inputs.gain) - Vec<T>{}),
        gain_(T(inputs.gain) - Vec<T>{}),
        limit_((inputs.clamp ? std::fabs(T(*inputs.clamp)) : std::numeric_limits<T>::quiet_NaN()) - Vec<T>{}),
        flat_(inputs.slope == 0),
        edge_(most_rows * kRunBytes) {}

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
  using Bits = Mask<Vec<T>>;
  static constexpr Index kRun = kSignRun<T>, kRunBytes = 2 * kRun / kSignGroup;

  static uint8_t* address(const Tensor& signs, const Patch& plane, Index y, Index group) {
    return static_cast<uint8_t*>(signs.data) + signs.at(plane.n, plane.channel, y, group);
  }

  // These give what `Leaky` does, in half the work for the units that the filters' FMAs also need: the slope and the
  // gain are one factor, which logic picks.
  template <bool Notes>
  ACCELOPS_NOINLINE void activate(T* pixels, Index pitch, Index rows, uint8_t* groups = nullptr, Index step = 0) const {
    const Bits gain = Bits(gain_), change = gain ^ Bits(leak_);
    const Vec<T> high = limit_, low = -limit_;
    const bool flat = flat_;
    for (; rows > 0; --rows, pixels += pitch, groups += step) {
      const auto vector = [&](int i) ACCELOPS_LAMBDA {
        Vec<T> t = load(pixels + i);
        const Bits negative = opaque(t <= 0);
        if (__builtin_expect(flat, false)) t = opaque(keep(~negative, t));
        const Vec<T> y = t * Vec<T>(gain ^ (negative & change));
        store(pixels + i, greater(low, lesser(high, y)));
        return SignMasks<T>{negative, magnitude(y) >= high};
      };
      if constexpr (Notes) {
        write_signs<T>(groups, vector);
      } else {
        unroll<kRun / kLanes<T>>([&](int k) ACCELOPS_LAMBDA { vector(k * kLanes<T>); });
      }
    }
  }

  ACCELOPS_NOINLINE void scale(T* pixels, Index pitch, Index rows, const uint8_t* groups, Index step) const {
    const Bits gain = Bits(gain_), change = gain ^ Bits(leak_), flat = Bits{} - flat_;
    for (; rows > 0; --rows, pixels += pitch, groups += step) {
      read_signs<T>(groups, [&](int i, SignMasks<T> signs) ACCELOPS_LAMBDA {
        const Vec<T> y = load(pixels + i) * Vec<T>(gain ^ (signs.negative & change));
        store(pixels + i, keep(~(signs.clamped | (signs.negative & flat)), y));
      });
    }
  }

  const Vec<T> leak_, gain_;
  const Vec<T> limit_;  // NaN without a clamp, since not even an infinity reaches that
  const bool flat_;     // a slope of 0 flattens even an infinity
  Buffer<uint8_t> edge_;
};

}  // namespace accelops::filtered_lrelu
