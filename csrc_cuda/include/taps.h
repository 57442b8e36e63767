// Walking one axis of a sliding window, for the general kernels.
#pragma once

#include "divisor.h"
#include "window.h"

namespace accelops {

using Window = WindowAxis<Count>;

// Calls body(tap, pixel) for the output's taps that lie inside the map.
template <class Body>
DEVICE void each_tap(const Window& axis, Index output, Body body) {
  const Index first = axis.pixel(output, 0);
  const Range taps = steps_within(axis.size, first, axis.dilation, axis.kernel);
#pragma unroll 1
  for (Index tap = taps.begin; tap < taps.end; ++tap) body(tap, first + tap * axis.dilation);
}

// Calls body(tap, output) for everything that reads the pixel. It walks whichever of the two takes longer steps, so
// it never takes more of them than there are taps, or outputs.
template <class Body>
DEVICE void each_reader(const Window& axis, Index pixel, Body body) {
  const bool by_output = axis.stride >= axis.dilation;
  const Count &step = by_output ? axis.stride : axis.dilation, &other_step = by_output ? axis.dilation : axis.stride;
  const Index count = by_output ? Index(axis.outputs) : axis.kernel;
  const Index others = by_output ? axis.kernel : Index(axis.outputs);
  const Index reach = (others - 1) * other_step, sum = pixel + axis.padding;
  const Range steps = steps_within(reach + 1, reach - sum, step, count);
#pragma unroll 1
  for (Index i = steps.begin; i < steps.end; ++i) {
    Index other = sum - i * step;
    if (other_step.peel(other) == 0) body(by_output ? other : i, by_output ? i : other);
  }
}

}  // namespace accelops
