// The output as one row of elements, in the order of its memory. The channels take turns along it, a plane at a time.
#pragma once

#include "arguments.h"

namespace accelops::bias_act {

// The axis of the output that has this place in memory, counted from the innermost.
inline Index axis_at(const Inputs& inputs, Index place) {
  constexpr Index kChannelsLast[] = {1, 3, 2, 0};
  return inputs.channels_last && inputs.x.rank == 4 ? kChannelsLast[place] : inputs.x.rank - 1 - place;
}

struct Planes {
  Index elements;
  Index channels = 1;
  Index size;  // of a plane, which is 1 if the bias runs along the innermost axis

  // A pass that neither adds the bias nor sums its gradient is not `biased`, and sees a single plane.
  Planes(const Inputs& inputs, bool biased) : elements(inputs.x.elements()), size(elements) {
    if (!biased || inputs.b.shape[0] == 1) return;
    const Index dim = inputs.dim < 0 ? inputs.dim + inputs.x.rank : inputs.dim;
    channels = inputs.x.shape[dim];
    size = 1;
    for (Index place = 0; axis_at(inputs, place) != dim; ++place) size *= inputs.x.shape[axis_at(inputs, place)];
  }

  // After this many elements the first channel comes again.
  Index period() const { return channels * size; }
};

}  // namespace accelops::bias_act
