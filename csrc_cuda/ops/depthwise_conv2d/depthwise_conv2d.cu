// Depthwise convolution's entry points: each pass takes the first way that fits it.
#include "depthwise_conv2d.h"
#include "ops/depthwise_conv2d/arguments.h"

namespace accelops::depthwise_conv2d {
namespace {

enum Way { kStrips, kTiles, kChannelsLast, kGeneral };

// The maps of one call have one layout, which is that of its results.
void choose_layouts(const ForwardArguments& arguments) { ask_for(layout_of_results(arguments), {arguments.input}); }

void choose_layouts(const BackwardArguments& arguments) {
  ask_for(layout_of_results(arguments), {arguments.input, arguments.grad_output, arguments.grad_input});
}

Geometry geometry(const Inputs& arguments, const TensorArgument& output) {
  const Index *in = arguments.input.shape, *weight = arguments.weight.shape, *out = output.shape;
  const auto axis = [&](int i) { return window_axis<Count>(arguments, i, in[2 + i], out[2 + i], weight[2 + i]); };
  // With one channel the layouts are the same, and only NCHW's kernels fill a warp.
  const bool channels_last = arguments.channels_last && out[1] > 1;
  return {in[0], out[1], out[1] / in[1], axis(0), axis(1), channels_last};
}

template <class S>
Way filter(Launch& launch, const Geometry& g, const Filtering<S>& pass, Index elements) {
  if (g.channels_last) {
    if (in_channels_last(launch, g, pass)) return kChannelsLast;
  } else {
    if (in_strips(launch, g, pass)) return kStrips;
    if (in_tiles(launch, g, pass)) return kTiles;
  }
  if (pass.mirrored) {
    const auto grad = Map<S>::output(g, pass.source), result = Map<S>::input(g, pass.target);
    launch.threads(GeneralInputGradient<S>{{}, g, grad, result, pass.weight}, elements);
  } else {
    const auto input = Map<S>::input(g, pass.source), output = Map<S>::output(g, pass.target);
    launch.threads(GeneralOutput<S>{{}, g, input, output, pass.weight, pass.bias}, elements);
  }
  return kGeneral;
}

template <class S>
Way sum(Launch& launch, const Geometry& g, const Summing<S>& pass) {
  if (g.channels_last && in_channels_last(launch, g, pass)) return kChannelsLast;
  if (!g.channels_last && pass.weight.data && in_tiles(launch, g, pass)) return kTiles;
  using Kernel = GeneralPartials<S>;
  const Index units = ceil_div(g.batch * g.y.outputs * g.x.outputs, Kernel::kThreads);
  const Partials<S> partials(launch, g, units, g.channels * (pass.weight.data ? g.taps() : 1));
  if (pass.weight.data) {
    const auto grad = Map<S>::output(g, pass.grad), input = Map<S>::input(g, pass.input);
    launch.blocks(Kernel{g, grad, input, partials.rows, g.taps(), g.x.kernel, partials.slices},
                  g.channels * g.taps() * partials.slices, partials.kScratchBytes);
  }
  if (pass.bias.data) partials.sum_bias(launch, g, pass.grad);
  partials.finish(launch, pass);
  return kGeneral;
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Filtering<S> pass{.source = scalars<S>(arguments.input),
                          .weight = scalars<S>(arguments.weight),
                          .bias = scalars<S>(arguments.bias),
                          .target = scalars<S>(arguments.output),
                          .mirrored = false};
  static const char* const kNames[] = {"depthwise_conv2d_strips", "depthwise_conv2d_tiles",
                                       "depthwise_conv2d_channels_last", "depthwise_conv2d_general"};
  return kNames[filter(launch, geometry(arguments, arguments.output), pass, arguments.output.elements())];
}

// It is named after its slower pass.
template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Geometry g = geometry(arguments, arguments.grad_output);
  const auto grad = scalars<S>(arguments.grad_output);
  // The bias's gradient alone reads no input, but its kernels still work out addresses in one.
  const auto input = arguments.input.data ? scalars<S>(arguments.input) : grad;
  const Summing<S> summing{.grad = grad,
                           .input = input,
                           .weight = scalars<S>(arguments.grad_weight),
                           .bias = scalars<S>(arguments.grad_bias)};
  const Filtering<S> filtering{.source = grad,
                               .weight = scalars<S>(arguments.weight),
                               .bias = {},
                               .target = scalars<S>(arguments.grad_input),
                               .mirrored = true};
  static const char* const kNames[] = {"depthwise_conv2d_backward_strips", "depthwise_conv2d_backward_tiles",
                                       "depthwise_conv2d_backward_channels_last", "depthwise_conv2d_backward_general"};
  if (arguments.grad_weight && !g.channels_last && in_strips(launch, g, summing, filtering)) return kNames[kStrips];
  Way way = kStrips;
  if (arguments.grad_weight || arguments.grad_bias) way = sum(launch, g, summing);
  if (arguments.grad_input) way = greater(way, filter(launch, g, filtering, arguments.grad_input.elements()));
  return kNames[way];
}

}  // namespace
}  // namespace accelops::depthwise_conv2d

ACCELOPS_ENTRY_POINTS(depthwise_conv2d)
ACCELOPS_CHANNELS_LAST(depthwise_conv2d)
