// One axis of a sliding window, as every operator on a grid has it.
#pragma once

#include "index.h"

namespace accelops {

// `Count` is the type of what kernels divide by: an `Index` on a CPU, and a `Divisor` on a GPU.
template <class Count>
struct WindowAxis {
  Count size, outputs;
  Index kernel, padding;
  Count stride, dilation;

  ANYWHERE Range whole() const { return {0, size}; }

  // The pixel that a tap of an output reads, which may lie in the padding.
  ANYWHERE Index pixel(Index output, Index tap) const { return output * stride - padding + tap * dilation; }

  // The distance from a window's first tap to its last.
  ANYWHERE Index span() const { return (kernel - 1) * dilation; }

  // The pixel in the middle of an output's window.
  ANYWHERE Index anchor(Index output) const { return pixel(output, 0) + span() / 2; }

  // The distance from an anchor to a tap of its window.
  ANYWHERE Index from_anchor(Index tap) const { return tap * dilation - span() / 2; }
};

// Axis 0 is the height and axis 1 the width, for any arguments that have a `stride`, a `padding` and a `dilation`.
template <class Count, class Arguments>
WindowAxis<Count> window_axis(const Arguments& arguments, int axis, Index size, Index outputs, Index kernel) {
  return {size, outputs, kernel, arguments.padding[axis], arguments.stride[axis], arguments.dilation[axis]};
}

}  // namespace accelops
