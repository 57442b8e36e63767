// Where a bilinear tap lies, and what an operator tells the sampler about its taps.
//
// A slot is one group of channels of one output. An operator has a struct `Sites<Path>`, with these members:
//
//   Path, Slot, map, taps   `Slot` derives from the one here, and each slot has `taps` taps, at least one
//   kUsualTaps              a number of taps that most calls have, and that gets code of its own; or zero
//   kLevels                 whether taps differ in their `Level`; if not, `level_of(0)` is the level of all
//   kGrid                   whether the outputs are a grid that lies over the map, as `bilinear_tiles.h` needs
//   admits(task)            false if a block must do nothing, since an operand that the host cannot see is wrong
//   places(), slot_at(p)    the slots in the order that blocks take them; a place with none has a copy that is not live
//   slots(), slot(index)    the slots in the output's order
//   level_of(pixel)         the level that holds a pixel of the sample
//   tap(slot, position)     one `Tap`
//   tensors                 the `TapTensors`
//   set_gradients(slot, position, tap, by)
//                           stores them for one tap, from its derivatives by its position and its mask
#pragma once

#include "block.h"

namespace accelops::bilinear {

// A tap's offset and its mask, or the derivatives by them.
template <class S>
struct TapValues {
  S x, y, mask;
};

// Offsets are (x, y) pairs. A gradient has its operand's dtype, and is null if it is not wanted.
template <class S>
struct TapTensors {
  Scalars<S> offset, mask;
  void *grad_offset, *grad_mask;

  DEVICE Scalars<S> offset_gradient() const { return {grad_offset, offset.dtype}; }
  DEVICE Scalars<S> mask_gradient() const { return {grad_mask, mask.dtype}; }
};

// The channels that the lanes of a slot hold at once. Models have groups of one of these two sizes.
constexpr int kFewChannels = 16, kMostChannels = 32;

// The path for any call: indices have 64 bits, and a lane takes one channel of a dtype that it learns at run time.
template <class S>
struct General {
  using Sum = S;
  using I = Index;
  static constexpr bool kTuned = false;
  static constexpr int kChannels = kMostChannels;

  template <int N = 0>
  static ANYWHERE Scalars<S> features(Scalars<S> tensor) {
    return tensor;
  }

  static DEVICE TapValues<S> load(const TapTensors<S>& from, I pair, I single) {
    return {from.offset[pair], from.offset[pair + 1], from.mask[single]};
  }

  static DEVICE void store(const TapTensors<S>& to, I pair, I single, const TapValues<S>& values) {
    if (to.grad_offset) {
      to.offset_gradient().set(pair, values.x);
      to.offset_gradient().set(pair + 1, values.y);
    }
    if (to.grad_mask) to.mask_gradient().set(single, values.mask);
  }
};

// The path for features of type T whose groups are whole vectors, in tensors that 32 bits can index. A slot's
// lanes hold `Channels` channels at a time. Only with `kMostChannels` may a group have more, which they take in turn.
template <class T, int Channels>
struct Tuned {
  using Sum = float;
  using I = int;
  static constexpr bool kTuned = true;
  static constexpr int kChannels = Channels;

  // With no N, the vectors have 16 bytes.
  template <int N = 0>
  static ANYWHERE auto features(Scalars<float> tensor) {
    return tensor.as<T, N>();
  }

  // Offsets and masks may each be float32 beside half features. All lanes take one branch, whose code knows the dtype.
  template <class Body>
  static DEVICE void typed(Scalars<float> tensor, Body body) {
    if (sizeof(T) == 4 || tensor.dtype == ACCELOPS_FLOAT32) return body(tensor.as<float, 1>());
    body(tensor.as<T, 1>());
  }

  template <class Element>
  static DEVICE Vectors<Element, 2> in_pairs(Vectors<Element, 1> elements) {
    return {elements.data};
  }

  // Only in a packed tensor can a pair start at an odd index, and there some element always follows it.
  static DEVICE TapValues<float> load(const TapTensors<float>& from, I pair, I single) {
    const bool odd = pair & 1;
    TapValues<float> values;
    typed(from.offset, [&](auto offsets) {
      typed(from.mask, [&](auto masks) {
        const auto mask = (masks + single).load();
        const auto even = offsets + (pair + odd);
        const auto aligned = in_pairs(even).load();
        const auto before = (even + -1).load_if(odd);
        values = {odd ? before[0] : aligned[0], odd ? aligned[0] : aligned[1], mask[0]};
      });
    });
    return values;
  }

  static DEVICE void store(const TapTensors<float>& to, I pair, I single, const TapValues<float>& values) {
    if (to.grad_offset) {
      typed(to.offset_gradient(), [&](auto offsets) {
        if (!(pair & 1)) return in_pairs(offsets + pair).store({values.x, values.y});
        (offsets + pair).store({values.x});
        (offsets + pair + 1).store({values.y});
      });
    }
    if (to.grad_mask) typed(to.mask_gradient(), [&](auto masks) { (masks + single).store({values.mask}); });
  }
};

template <class I>
struct Slot {
  I sample, group;
  I index;  // counts slots as the output does
  bool live;
};

template <class I>
struct Map {
  I batch;
  I pixels;  // of one sample
  Divisor<I> groups;
  I depth, pixel_stride, sample_stride;

  // The slot's first channel at its sample's first pixel.
  DEVICE I origin(const Slot<I>& slot) const { return slot.sample * sample_stride + slot.group * depth; }
};

// Where a tap's own map lies among the sample's pixels.
struct Level {
  int start, height, width;
};

// The weights of the pixels before and after a position. One minus the other would lose the bits of a small weight.
template <class S>
DEVICE Array<S, 2> neighbour_weights(S position) {
  const S cell = floor(position);
  return {(cell + 1) - position, position - cell};
}

// A tap's two neighbours along one axis.
template <class S>
struct Neighbours {
  int first;
  int inside;  // a bit for each
  S distance;  // from the anchor. The weights come from this alone, since adding the anchor would round it.

  // On an open border, a tap at exactly -1 does not count. Otherwise it has the slope from the right.
  static DEVICE Neighbours locate(int anchor, S distance, int side, bool open_border = true) {
    constexpr S kFar = 1 << 24;  // outside any map; fmax sends NaN there too
    distance = fmin(fmax(distance, -kFar), kFar);
    const S cell = floor(distance);
    const int first = anchor + int(cell);
    const bool counts = !open_border || first >= 0 || distance != cell;
    return {first, (within(first, side) ? 1 : 0) | (counts && within(first + 1, side) ? 2 : 0), distance};
  }

  DEVICE Array<S, 2> weights() const { return neighbour_weights(distance); }
};

// Corner 2 * j + i of a cell is its row j and column i.
template <class S>
DEVICE Array<S, 4> corner_weights(const Array<S, 2>& rows, const Array<S, 2>& columns) {
  return {rows[0] * columns[0], rows[0] * columns[1], rows[1] * columns[0], rows[1] * columns[1]};
}

template <class S>
struct Tap {
  Neighbours<S> y, x;
  S given_mask;
  Level level;

  // A bit for each corner that it reads.
  DEVICE int corners() const { return ((y.inside & 1) | (y.inside & 2) << 1) * x.inside; }
  DEVICE bool reads(int corner) const { return corners() >> corner & 1; }
  DEVICE bool counts() const { return corners(); }
  DEVICE S mask() const { return counts() ? given_mask : 0; }

  // Of its first corner, if it counts.
  template <class I>
  DEVICE I pixel() const {
    return level.start + I(y.first) * level.width + x.first;
  }

  DEVICE Array<S, 2> row_weights() const { return {y.weights()[0] * mask(), y.weights()[1] * mask()}; }
  DEVICE Array<S, 4> weights() const { return corner_weights(row_weights(), x.weights()); }

  // By the position and by the mask, from the dot products of the output's gradient with each corner.
  DEVICE TapValues<S> derivatives(Array<S, 4> dots) const {
    UNROLLED(c, 4) dots[c] = reads(c) ? dots[c] : 0;  // a NaN in that gradient has met the zeros outside
    const auto blend = [](const Neighbours<S>& axis, S before, S after) {
      return axis.weights()[0] * before + axis.weights()[1] * after;
    };
    const S upper = blend(x, dots[0], dots[1]);
    const S lower = blend(x, dots[2], dots[3]);
    const S slope = blend(y, dots[1] - dots[0], dots[3] - dots[2]);
    return {mask() * slope, mask() * (lower - upper), blend(y, upper, lower)};
  }
};

}  // namespace accelops::bilinear
