// DCNv3's geometry and its passes, which DCNv4 shares.
#pragma once

#include "launch.h"
#include "tensor.h"
#include "window.h"

namespace accelops::dcnv3 {

using Axis = WindowAxis<Index>;

// Some of a tensor's values at each pixel of the output: `count` for each group, `pitch` apart, from `first` on.
struct Part : Tensor {
  Index first, count, pitch;

  Part(const Tensor& tensor, Index first, Index count, Index pitch)
      : Tensor(tensor), first(first), count(count), pitch(pitch) {}
  Part(const Tensor& tensor, Index count) : Part(tensor, 0, count, count) {}
};

struct TapValues {
  Part offset, mask;
};

template <class Arguments>
Index count_taps(const Arguments& arguments) {
  return arguments.kernel_size[0] * arguments.kernel_size[1] - arguments.remove_center;
}

struct Problem : TapValues {
  Tensor input;
  Axis y, x;
  Index batch, groups, depth, taps;
  bool remove_center;
  double scale;

  // The arguments are DCNv3's or DCNv4's, which have the same input and options.
  template <class Arguments>
  Problem(const Arguments& arguments, const TapValues& values)
      : TapValues(values),
        input(arguments.input),
        y(window_axis<Index>(arguments, 0, input.shape[1], offset.shape[1], arguments.kernel_size[0])),
        x(window_axis<Index>(arguments, 1, input.shape[2], offset.shape[2], arguments.kernel_size[1])),
        batch(input.shape[0]),
        groups(arguments.groups),
        depth(input.shape[3] / groups),
        taps(count_taps(arguments)),
        remove_center(arguments.remove_center),
        scale(arguments.offset_scale) {}

  Index channels() const { return groups * depth; }
  double multiply_adds() const {
    return 4.0 * batch * y.outputs * x.outputs * groups * taps * std::max<Index>(depth, 8);
  }
};

// The passes exist for float and double. Each returns whether it staged a map in workspace.
template <class T>
bool sample(Launch& launch, const Problem& problem, const Tensor& output);
template <class T>
bool gradients(Launch& launch, const Problem& problem, const Tensor& grad_output, const Tensor& grad_input,
               const TapValues& grads);

}  // namespace accelops::dcnv3
