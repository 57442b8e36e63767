// Where the taps of DCNv3 and DCNv4 are, for the bilinear sampler.
#pragma once

#include "bilinear_taps.h"

namespace accelops::dcnv3 {

// A `WindowAxis` in 32 bits, with its centre worked out on the host, since every tap pays for this arithmetic.
template <class I>
struct NarrowAxis {
  Divisor<I> outputs;
  int stride, first_anchor, dilation, centre;

  DEVICE int anchor(int output) const { return output * stride + first_anchor; }
  DEVICE int step(int tap) const { return tap * dilation - centre; }
};

// The elements between the pixels and between the groups of a tensor of offsets or of masks.
template <class I>
struct TapStrides {
  I pixel, group;
};

template <class P>
struct Sites {
  using Path = P;
  using S = typename Path::Sum;
  using I = typename Path::I;
  static constexpr bool kLevels = false, kGrid = true;
  static constexpr int kUsualTaps = 9;

  struct Slot : bilinear::Slot<I> {
    int anchor_y, anchor_x;
    I offsets, masks;  // where its own start
  };

  bilinear::Map<I> map;
  int height, width;
  NarrowAxis<I> y, x;
  SmallCount kernel_height;
  int taps, skipped;  // the tap that remove_center drops, or else one past the last
  S scale;
  bilinear::TapTensors<S> tensors;
  TapStrides<I> offset_strides, mask_strides;
  int padding;  // after each pixel's groups, in a packed tensor

  // Tuned blocks take the slots in another order, so that theirs share cache lines of the map: the few groups that lie
  // in one line come first, and then the pixels of a narrow column of the output, row by row.
  Divisor<I> near_groups, column_width, columns, far_groups;

  Index slots() const { return Index(map.batch) * y.outputs * x.outputs * map.groups; }
  Index places() const { return Path::kTuned ? slots() / x.outputs * columns * column_width : slots(); }

  DEVICE bool admits(Index) const { return true; }
  DEVICE bilinear::Level level_of(Index) const { return {0, height, width}; }

  DEVICE Slot slot(I sample, I group, I ho, I wo, bool live) const {
    const I pixel = (sample * y.outputs + ho) * x.outputs + wo;
    return {{sample, group, pixel * map.groups + group, live},
            y.anchor(int(ho)),
            x.anchor(int(wo)),
            pixel * offset_strides.pixel + group * offset_strides.group,
            pixel * mask_strides.pixel + group * mask_strides.group};
  }

  DEVICE Slot slot(I index) const {
    const I group = map.groups.peel(index);
    const I wo = x.outputs.peel(index);
    const I ho = y.outputs.peel(index);
    return slot(lesser(index, map.batch - 1), group, ho, wo, index < map.batch);
  }

  DEVICE Slot slot_at(I place) const {
    if constexpr (!Path::kTuned) return slot(place);
    I group = near_groups.peel(place);
    I wo = column_width.peel(place);
    const I ho = y.outputs.peel(place);
    wo += columns.peel(place) * column_width;
    group += far_groups.peel(place) * near_groups;
    const bool live = place < map.batch && wo < x.outputs;
    return slot(lesser(place, map.batch - 1), group, ho, lesser(wo, x.outputs - 1), live);
  }

  DEVICE bilinear::Tap<S> tap(const Slot& slot, int position) const {
    using Neighbours = bilinear::Neighbours<S>;
    const bilinear::TapValues<S> given = Path::load(tensors, slot.offsets + 2 * I(position), slot.masks + position);
    int column = position + (position >= skipped);
    const int row = kernel_height.peel(column);
    return {Neighbours::locate(slot.anchor_y, (S(y.step(row)) + given.y) * scale, height),
            Neighbours::locate(slot.anchor_x, (S(x.step(column)) + given.x) * scale, width), given.mask, level_of(0)};
  }

  // The last group's lanes also give the padding its zeros.
  DEVICE void set_gradients(const Slot& slot, int position, const bilinear::Tap<S>&, bilinear::TapValues<S> by) const {
    Path::store(tensors, slot.offsets + 2 * I(position), slot.masks + position, {by.x * scale, by.y * scale, by.mask});
    if (slot.group + 1 < map.groups) return;
    const bilinear::TapTensors<S> masks{{}, tensors.mask, nullptr, tensors.grad_mask};
#pragma unroll 1
    for (int i = position; i < padding; i += taps) Path::store(masks, 0, slot.masks + taps + i, {});
  }
};

}  // namespace accelops::dcnv3
