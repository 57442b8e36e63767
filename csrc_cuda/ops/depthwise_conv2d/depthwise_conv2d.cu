// Depthwise convolution's entry points, on NCHW: each pass takes the first way that fits it.
#include "depthwise_conv2d.h"
#include "ops/depthwise_conv2d/arguments.h"

namespace accelops::depthwise_conv2d {
namespace {

enum Way { kStrips, kTiles, kGeneral };

Geometry geometry(const Inputs& arguments, const TensorArgument& output) {
  const Index *in = arguments.input.shape, *weight = arguments.weight.shape, *out = output.shape;
  const auto axis = [&](int i) { return window_axis<Count>(arguments, i, in[2 + i], out[2 + i], weight[2 + i]); };
  return {in[0], out[1], out[1] / in[1], axis(0), axis(1)};
}

template <class S>
Way filter(Launch& launch, const Geometry& g, const Filtering<S>& pass, Index elements) {
  if (in_strips(launch, g, pass)) return kStrips;
  if (in_tiles(launch, g, pass)) return kTiles;
  if (pass.mirrored) {
    launch.threads(GeneralInputGradient<S>{{}, g, pass.source, pass.weight, pass.target}, elements);
  } else {
    launch.threads(GeneralOutput<S>{{}, g, pass.source, pass.weight, pass.bias, pass.target}, elements);
  }
  return kGeneral;
}

template <class S>
Way sum(Launch& launch, const Geometry& g, const Summing<S>& pass) {
  if (pass.weight.data && in_strips(launch, g, pass)) return kStrips;
  if (pass.weight.data && in_tiles(launch, g, pass)) return kTiles;
  using Kernel = GeneralPartials<S>;
  const Index units = ceil_div(g.batch * g.y.outputs * g.x.outputs, Kernel::kThreads);
  const Partials<S> partials(launch, g, units, g.channels * (pass.weight.data ? g.taps() : 1));
  if (pass.weight.data) {
    launch.blocks(Kernel{g, pass.grad, pass.input, partials.weight, g.taps(), g.x.kernel, partials.slices},
                  g.channels * g.taps() * partials.slices, partials.kScratchBytes);
  }
  if (pass.bias.data) partials.sum_bias(launch, g, pass.grad);
  partials.finish(launch, g, pass);
  return kGeneral;
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Filtering<S> pass{.source = scalars<S>(arguments.input),
                          .weight = scalars<S>(arguments.weight),
                          .bias = scalars<S>(arguments.bias),
                          .target = scalars<S>(arguments.output),
                          .mirrored = false};
  static const char* const kNames[] = {"depthwise_conv2d_strips", "depthwise_conv2d_tiles", "depthwise_conv2d_general"};
  return kNames[filter(launch, geometry(arguments, arguments.output), pass, arguments.output.elements())];
}

// It is named after its slower pass.
template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Geometry g = geometry(arguments, arguments.grad_output);
  const auto grad = scalars<S>(arguments.grad_output);
  Way way = kStrips;
  if (arguments.grad_weight || arguments.grad_bias) {
    const auto grad_weight = scalars<S>(arguments.grad_weight), grad_bias = scalars<S>(arguments.grad_bias);
    way = sum(launch, g, Summing<S>{grad, scalars<S>(arguments.input), grad_weight, grad_bias});
  }
  if (arguments.grad_input) {
    const Filtering<S> pass{grad, scalars<S>(arguments.weight), {}, scalars<S>(arguments.grad_input), true};
    way = greater(way, filter(launch, g, pass, arguments.grad_input.elements()));
  }
  static const char* const kNames[] = {"depthwise_conv2d_backward_strips", "depthwise_conv2d_backward_tiles",
                                       "depthwise_conv2d_backward_general"};
  return kNames[way];
}

}  // namespace
}  // namespace accelops::depthwise_conv2d

ACCELOPS_ENTRY_POINTS(depthwise_conv2d)
