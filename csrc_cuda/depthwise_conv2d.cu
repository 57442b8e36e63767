// Depthwise convolution's entry points, on NCHW: each pass takes the first way that fits it.
#include "depthwise_conv2d.h"

namespace accelops::depthwise_conv2d {
namespace {

enum Way { kStrips, kTiles, kGeneral };

// The weight follows the input among the call's tensors.
Geometry geometry(const Launch& launch, int input, int output) {
  const int64_t *in = launch.shape(input), *weight = launch.shape(input + 1), *out = launch.shape(output);
  const auto axis = [&](int i) {
    const int64_t* options = launch.call.integers + i;  // stride, padding, dilation
    return Window{in[2 + i], out[2 + i], weight[2 + i], options[2], options[0], options[4]};
  };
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
const char* forward(Launch& launch) {
  enum { kInput, kWeight, kBias, kOutput };
  const auto tensor = [&](int index) { return launch.tensor<S>(index); };
  const Filtering<S> pass{tensor(kInput), tensor(kWeight), tensor(kBias), tensor(kOutput), false};
  static const char* const kNames[] = {"depthwise_conv2d_strips", "depthwise_conv2d_tiles", "depthwise_conv2d_general"};
  return kNames[filter(launch, geometry(launch, kInput, kOutput), pass, launch.elements(kOutput))];
}

// It is named after its slower pass.
template <class S>
const char* backward(Launch& launch) {
  enum { kGrad, kInput, kWeight, kBias, kGradInput, kGradWeight, kGradBias };
  const auto tensor = [&](int index) { return launch.tensor<S>(index); };
  const Geometry g = geometry(launch, kInput, kGrad);
  Way way = kStrips;
  if (launch.has(kGradWeight) || launch.has(kGradBias)) {
    way = sum(launch, g, Summing<S>{tensor(kGrad), tensor(kInput), tensor(kGradWeight), tensor(kGradBias)});
  }
  if (launch.has(kGradInput)) {
    const Filtering<S> pass{tensor(kGrad), tensor(kWeight), {}, tensor(kGradInput), true};
    way = greater(way, filter(launch, g, pass, launch.elements(kInput)));
  }
  static const char* const kNames[] = {"depthwise_conv2d_backward_strips", "depthwise_conv2d_backward_tiles",
                                       "depthwise_conv2d_backward_general"};
  return kNames[way];
}

}  // namespace
}  // namespace accelops::depthwise_conv2d

ACCELOPS_ENTRY_POINTS(depthwise_conv2d)
