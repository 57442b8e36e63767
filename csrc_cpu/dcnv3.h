// DCNv3's geometry and its passes, which DCNv4 shares.
#pragma once

#include "launch.h"
#include "tensor.h"

namespace accelops::dcnv3 {

struct Axis {
  Index size, outputs, kernel, stride, padding, dilation;

  Range whole() const { return {0, size}; }
  Index centre() const { return dilation * (kernel - 1) / 2; }
  Index anchor(Index output) const { return output * stride - padding + centre(); }
};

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

struct Problem : TapValues {
  Tensor input;
  Axis y, x;
  Index batch, groups, depth, taps;
  bool remove_center;
  double scale;

  Problem(const accelops_call& call, int input_index, const TapValues& values)
      : TapValues(values),
        input(call, input_index),
        y(axis(call, 0)),
        x(axis(call, 1)),
        batch(input.shape[0]),
        groups(call.integers[8]),
        depth(input.shape[3] / groups),
        taps(count_taps(call)),
        remove_center(call.integers[9]),
        scale(call.reals[0]) {}

  static Index count_taps(const accelops_call& call) { return call.integers[0] * call.integers[1] - call.integers[9]; }
  Index channels() const { return groups * depth; }
  double multiply_adds() const {
    return 4.0 * batch * y.outputs * x.outputs * groups * taps * std::max<Index>(depth, 8);
  }

 private:
  Axis axis(const accelops_call& call, int i) const {
    const int64_t* option = call.integers + i;
    return {input.shape[1 + i], offset.shape[1 + i], option[0], option[2], option[4], option[6]};
  }
};

// The passes, for float and double.
enum class Route { kNeedsWorkspace, kDirect, kStaged };
template <class T>
Route forward(Launch& launch, const Problem& problem, const Tensor& output);
template <class T>
Route backward(Launch& launch, const Problem& problem, const Tensor& grad_output, const Tensor& grad_input,
               const TapValues& grads);

inline const char* variant(Route route, const char* direct, const char* staged) {
  return route == Route::kDirect ? direct : route == Route::kStaged ? staged : nullptr;
}

}  // namespace accelops::dcnv3
