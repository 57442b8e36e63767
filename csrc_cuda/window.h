// One axis of a sliding window, for the general kernels: tap `i` of output `o` reads `o * stride - padding + i *
// dilation`.
#pragma once

#include "index.h"

namespace accelops {

struct Window {
  Count size, outputs;
  Index kernel, padding;
  Count stride, dilation;

  // Calls body(tap, pixel) for the output's taps that lie inside the map.
  template <class Body>
  DEVICE void each_tap(Index output, Body body) const {
    const Index first = output * stride - padding;
    const Range taps = steps_within(size, first, dilation, kernel);
#pragma unroll 1
    for (Index tap = taps.begin; tap < taps.end; ++tap) body(tap, first + tap * dilation);
  }

  // Calls body(tap, output) for everything that reads the pixel. It walks whichever of the two takes longer steps, so
  // it never takes more of them than there are taps, or outputs.
  template <class Body>
  DEVICE void each_reader(Index pixel, Body body) const {
    const bool by_output = stride >= dilation;
    const Count &step = by_output ? stride : dilation, &other_step = by_output ? dilation : stride;
    const Index count = by_output ? Index(outputs) : kernel, others = by_output ? kernel : Index(outputs);
    const Index reach = (others - 1) * other_step, sum = pixel + padding;
    const Range steps = steps_within(reach + 1, reach - sum, step, count);
#pragma unroll 1
    for (Index i = steps.begin; i < steps.end; ++i) {
      Index other = sum - i * step;
      if (other_step.peel(other) == 0) body(by_output ? other : i, by_output ? i : other);
    }
  }
};

}  // namespace accelops
