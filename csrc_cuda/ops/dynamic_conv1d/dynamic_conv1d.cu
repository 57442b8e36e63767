// Dynamic convolution's entry points.
#include "dynamic_conv1d_fused.h"
#include "ops/dynamic_conv1d/arguments.h"
#include "partials.h"

namespace accelops::dynamic_conv1d {
namespace {

Geometry geometry(const Inputs& arguments) {
  const Index *shape = arguments.input.shape, *weight = arguments.weight.shape;
  const Index heads = weight[2];
  if (weight[3] > 1 << 30) throw Failure{"weight has more than 2^30 taps; use a smaller kernel"};
  return {.steps = shape[0] - arguments.history,
          .inputs = shape[0],
          .row = shape[1] * shape[2],
          .depth = shape[2] / heads,
          .heads = heads,
          .batch = shape[1],
          .taps = int(weight[3]),
          .step_stride = arguments.shared ? 0 : shape[1] * heads * weight[3],
          .shift = arguments.history - arguments.padding_l,
          .shared = arguments.shared};
}

// Returns whether the heads divided into vectors.
template <class S>
bool multiply_band(Launch& launch, const Geometry& g, Scalars<S> source, Scalars<S> weight, Scalars<S> target,
                   bool transposed) {
  const Index sources = transposed ? g.steps : g.inputs, targets = transposed ? g.inputs : g.steps;
  const Index shift = transposed ? 1 - g.taps - g.shift : g.shift;
  return with_widest(source, g.depth, [&](auto access) {
    using V = decltype(access(source));
    if constexpr (V::kWidth == 1) {
      launch.threads(GeneralBand<S>{{}, g, source, target, weight, transposed, sources, shift, g.row}, targets * g.row);
    } else {
      const Index per_head = g.depth / V::kWidth;
      const int columns = int(lesser(kColumns, kMostHeads * per_head));
      const Index heads = ceil_div(columns, per_head) + (columns % per_head && per_head % columns);
      const Index across = ceil_div(g.row, columns * V::kWidth);
      const auto start = [&](auto is_short) {
        using Kernel = Band<V, decltype(is_short)::value>;
        launch.blocks(
            Kernel{g, access(source), access(target), weight, transposed, sources, targets, shift, columns, across},
            across * ceil_div(targets, kRuns * kRun), heads * Kernel::kHeadSize * sizeof(S));
      };
      if (g.taps <= kRun) {
        start(std::true_type{});
      } else {
        start(std::false_type{});
      }
    }
    return V::kWidth > 1;
  });
}

template <class S>
bool weight_gradient(Launch& launch, const Geometry& g, Scalars<S> grad, Scalars<S> input, Scalars<S> result) {
  const Index runs = ceil_div(g.steps, kRun), row_blocks = ceil_div(g.taps + lesser(g.steps, kRun) - 1, kRun);
  const Index copies = g.shared ? g.batch : 1, heads = g.shared ? Index(g.heads) : g.batch * g.heads;
  const auto start = [&](auto access) {
    using Kernel = BandGradient<decltype(access(input))>;
    constexpr int kItems = Kernel::kThreads / Kernel::kLanes;
    const Index taps = heads * g.taps, parts = lesser(g.steps, kRun);
    Index slices = runs;
    Scalars<S> sums = result;
    if (g.shared) {
      slices = slice_count(launch, runs * copies, ceil_div(heads * row_blocks, kItems), taps * parts, g.inputs * g.row);
      sums = {launch.workspace<S>(taps * slices * parts), kDtype<S>};
    }
    launch.blocks(Kernel{g, access(grad), access(input), sums, row_blocks, slices, copies, heads, runs},
                  ceil_div(heads * slices * row_blocks, kItems));
    if (g.shared) finish_sums(launch, static_cast<S*>(sums.data), slices * parts, Totals<S>{result, taps});
    return access(input).kWidth > 1;
  };
  if constexpr (sizeof(S) == 8) {
    return start([](Scalars<S> each) { return each; });  // its 64 sums leave no registers for vectors
  } else {
    return with_widest(input, g.depth, start);
  }
}

// Shallow heads would leave half the lanes idle.
bool fuses(const Geometry& g, const BackwardArguments& arguments) {
  const bool fills_lanes = g.depth > kRun / 2 * kOwnChannels && g.depth <= kColumns * kOwnChannels;
  return arguments.grad_input && arguments.grad_weight && !g.shared && fills_lanes && g.depth % kOwnChannels == 0;
}

void both_gradients(Launch& launch, const Geometry& g, const BackwardArguments& arguments) {
  const int lanes = power_of_two(g.depth / kOwnChannels, kColumns);
  const Index heads = g.batch * g.heads, head_blocks = ceil_div(heads, kColumns / lanes);
  // A run starts on the input's first row.
  const Index first_row = -round_up(greater(-g.shift, 0), kRun), end_row = g.steps + g.shift + g.taps - 1;
  const auto start = [&](auto feature, auto weight) {
    using T = decltype(feature);
    using W = decltype(weight);
    const BothGradients<T, W> kernel{.g = g,
                                     .grad = {static_cast<T*>(arguments.grad_output.data)},
                                     .input = {static_cast<T*>(arguments.input.data)},
                                     .grad_input = {static_cast<T*>(arguments.grad_input.data)},
                                     .weight = {static_cast<W*>(arguments.weight.data)},
                                     .grad_weight = {static_cast<W*>(arguments.grad_weight.data)},
                                     .lanes = lanes,
                                     .head_blocks = head_blocks,
                                     .heads = heads,
                                     .first_row = first_row};
    launch.blocks(kernel, head_blocks * ceil_div(end_row - first_row, kRuns * kRun));
  };
  with_element(arguments.input.dtype, [&](auto feature) {
    if (arguments.weight.dtype == ACCELOPS_FLOAT32) return start(feature, float{});
    start(feature, feature);
  });
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const auto input = scalars<S>(arguments.input), weight = scalars<S>(arguments.weight);
  const bool vectors =
      multiply_band(launch, geometry(arguments), input, weight, scalars<S>(arguments.output), /*transposed=*/false);
  return vectors ? "dynamic_conv1d_vectors" : "dynamic_conv1d_general";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Geometry g = geometry(arguments);
  if (sizeof(S) == 4 && fuses(g, arguments) && launch.chooses("fused_gradients", true)) {
    both_gradients(launch, g, arguments);
    return "dynamic_conv1d_backward_fused";
  }
  const auto grad = scalars<S>(arguments.grad_output);
  bool vectors = false;
  if (arguments.grad_weight) {
    vectors = weight_gradient(launch, g, grad, scalars<S>(arguments.input), scalars<S>(arguments.grad_weight));
  }
  if (arguments.grad_input) {
    vectors = multiply_band(launch, g, grad, scalars<S>(arguments.weight), scalars<S>(arguments.grad_input),
                            /*transposed=*/true);
  }
  return vectors ? "dynamic_conv1d_backward_vectors" : "dynamic_conv1d_backward_general";
}

}  // namespace
}  // namespace accelops::dynamic_conv1d

ACCELOPS_ENTRY_POINTS(dynamic_conv1d)
