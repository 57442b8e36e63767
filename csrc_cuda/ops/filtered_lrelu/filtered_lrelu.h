// What filtered_lrelu's kernels share. All its passes are one: upsample, activate the fine map, and downsample.
#pragma once

#include "fir.h"
#include "sign_bits.h"

namespace accelops::filtered_lrelu {

// The signs of all fine maps. A pass multiplies by the derivative that they stand for, or else writes them, if any.
struct FineSigns {
  unsigned short* groups;
  Index height, pitch;  // of a map, in groups
  bool given;

  ANYWHERE bool are_written() const { return groups && !given; }
  DEVICE SignRow row(Index plane, Index y) const { return {groups + (plane * height + y) * pitch}; }
};

// The bias's gradient is the sum of the target, before that is rounded. Each block leaves a partial sum.
template <class S>
struct BiasSums {
  S* partials;  // null if there is no such gradient
  Count channels;
  Index of_a_plane;  // blocks

  // Every thread of the block calls this, last of all.
  DEVICE void add(Index plane, Index task, S total) const {
    if (!partials) return;
    Index sample = plane;
    const Index channel = channels.peel(sample);
    const Index part = sample * of_a_plane + task - plane * of_a_plane;
    sum_teams(Array<S, 1>{total}, blockDim.x, [&](int, S sum) { partials[part * channels + channel] = sum; });
  }
};

// The tensors of a pass, all in NCHW. Any but the source may be left out.
template <class S>
struct Tensors {
  Scalars<S> source, bias, target;
  FineSigns signs;
  BiasSums<S> bias_sums;

  DEVICE S bias_of(Index plane) const { return bias.at_if(bias_sums.channels.peel(plane), bias.data); }
};

template <class S>
DEVICE S activated(const Leaky<S>& leaky, bool given, S value, SignBits& bits, int i) {
  if (given) return leaky.times_derivative(value, bits[i]);
  Signs<bool> signs;
  value = leaky.of(value, signs);
  bits.add(i, signs);
  return value;
}

}  // namespace accelops::filtered_lrelu
