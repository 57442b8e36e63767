// Depthwise convolution's three passes, and the tuned ways to launch them. Each way returns false, having done
// nothing, if it cannot take the call.
#pragma once

#include "depthwise_general.h"
#include "partials.h"

namespace accelops::depthwise_conv2d {

// The output from the input or, if `mirrored`, the input's gradient from the output's.
template <class S>
struct Filtering {
  Scalars<S> source, weight, bias, target;
  bool mirrored;
};

// The weight's and the bias's gradients, either of which may be left out.
template <class S>
struct Summing {
  Scalars<S> grad, input, weight, bias;
};

// A filtering pass along one axis.
struct Pass {
  Index source, target, padding;

  Pass(const Window& w, bool mirrored)
      : source(mirrored ? w.outputs : w.size),
        target(mirrored ? w.size : w.outputs),
        padding(mirrored ? w.span() - w.padding : w.padding) {}
};

// Workspace for the partial sums of a weight and a bias, in slices of `units`.
template <class S>
struct Partials {
  Index slices;
  PartialRows<S> rows;

  Partials(Launch& launch, const Geometry& g, Index units, Index tasks) {
    const Index operands = g.batch * g.channels * (g.y.outputs * g.x.outputs + g.y.size * g.x.size / g.multiplier);
    slices = slice_count(launch, units, tasks, g.channels * (g.taps() + 1), operands);
    rows = {launch.workspace<S>(g.channels * (g.taps() + 1) * slices), g.channels * g.taps(), g.channels};
  }

  void finish(Launch& launch, const Summing<S>& pass) const {
    finish_sums<S>(launch, rows.data, slices, {pass.weight, rows.weights}, {pass.bias, rows.biases});
  }

  void sum_bias(Launch& launch, const Geometry& g, Scalars<S> grad) const {
    const GeneralPartials<S> kernel{g, Map<S>::output(g, grad), Map<S>::input(g, {}), rows, 1, 1, slices};
    launch.blocks(kernel, g.channels * slices, kScratchBytes);
  }

  static constexpr int kScratchBytes = team_scratch(GeneralPartials<S>::kThreads, 1) * sizeof(S);
};

// Each is in the file of its name, for float and double. Strips and tiles are for NCHW.
template <class S>
bool in_channels_last(Launch& launch, const Geometry& g, const Filtering<S>& pass);
template <class S>
bool in_channels_last(Launch& launch, const Geometry& g, const Summing<S>& pass);
template <class S>
bool in_strips(Launch& launch, const Geometry& g, const Filtering<S>& pass);
// It also does `filtering`, the input's gradient, if that has a target.
template <class S>
bool in_strips(Launch& launch, const Geometry& g, const Summing<S>& pass, const Filtering<S>& filtering);
template <class S>
bool in_tiles(Launch& launch, const Geometry& g, const Filtering<S>& pass);
template <class S>
bool in_tiles(Launch& launch, const Geometry& g, const Summing<S>& pass);

}  // namespace accelops::depthwise_conv2d
