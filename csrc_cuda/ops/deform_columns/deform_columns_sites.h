// Where the taps of a deformable convolution are. To the sampler's lists, each tap is a slot of its own, and each
// group of a sample is a sample.
#pragma once

#include "bilinear_taps.h"

namespace accelops::deform_columns {

template <class I>
struct Axis {
  Divisor<I> outputs;
  int origin, stride, dilation;

  DEVICE int anchor(int output, int tap) const { return origin + output * stride + tap * dilation; }
};

template <class S, class I>
struct Sites {
  static constexpr int taps = 1;  // of a slot

  struct Slot : bilinear::Slot<I> {
    int anchor_y, anchor_x;
    I offset, mask;  // where its dy and its mask lie
  };

  bilinear::Map<I> map;
  int height, width;
  Axis<I> y, x;
  Divisor<I> groups, kernel_taps;
  SmallCount kernel_width;
  bool open_border;
  bilinear::TapTensors<S> tensors;  // The offsets are (dy, dx) pairs, and all four have one layout.
  I pixel_stride, tap_stride;       // in the mask; the second also leads from a dy to its dx

  Index slots() const { return Index(map.batch) * y.outputs * x.outputs * kernel_taps; }

  DEVICE bool planar() const { return tap_stride != 1; }
  DEVICE bilinear::Level level_of(Index) const { return {0, height, width}; }

  DEVICE Slot slot(I sample, I group, int ho, int wo, int position, bool live) const {
    const I pixels = y.outputs * x.outputs;
    const I channels = groups * kernel_taps;
    const I pixel = ho * I(x.outputs) + wo;
    const I channel = group * kernel_taps + position;
    const I mask = sample * pixels * channels + pixel * pixel_stride + channel * tap_stride;
    const int column = kernel_width.peel(position);
    return {{sample * groups + group, 0, (sample * pixels + pixel) * channels + channel, live},
            y.anchor(ho, position),
            x.anchor(wo, column),
            2 * mask - (planar() ? pixel : 0),
            mask};
  }

  DEVICE Slot slot(I index) const {
    const int position = int(kernel_taps.peel(index));
    const I group = groups.peel(index);
    const int wo = int(x.outputs.peel(index));
    const int ho = int(y.outputs.peel(index));
    return slot(index, group, ho, wo, position, true);
  }

  // It takes the two tensors as `Scalars`, or as `Vectors` of one element where their dtypes are known.
  template <class Offsets, class Masks>
  DEVICE bilinear::TapValues<S> values(const Slot& slot, Offsets offsets, Masks masks) const {
    const auto dy = (offsets + slot.offset).load();
    const auto dx = (offsets + (slot.offset + tap_stride)).load();
    const auto mask = (masks + slot.mask).load_if(masks.data);
    return {dx[0], dy[0], masks.data ? mask[0] : 1};
  }

  DEVICE bilinear::Tap<S> placed(const Slot& slot, const bilinear::TapValues<S>& given) const {
    using Neighbours = bilinear::Neighbours<S>;
    return {Neighbours::locate(slot.anchor_y, given.y, height, open_border),
            Neighbours::locate(slot.anchor_x, given.x, width, open_border), given.mask, level_of(0)};
  }

  DEVICE bilinear::Tap<S> tap(const Slot& slot, int) const {
    return placed(slot, values(slot, tensors.offset, tensors.mask));
  }

  DEVICE void set_gradients(const Slot& slot, const bilinear::TapValues<S>& by) const {
    if (tensors.grad_offset) {
      tensors.offset_gradient().template typed<1>([&](auto offsets) {
        (offsets + slot.offset).store({by.y});
        (offsets + (slot.offset + tap_stride)).store({by.x});
      });
    }
    if (tensors.grad_mask) tensors.mask_gradient().set(slot.mask, by.mask);
  }
};

}  // namespace accelops::deform_columns
