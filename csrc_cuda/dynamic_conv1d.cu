// Dynamic convolution's entry points.
#include "dynamic_conv1d.h"
#include "partials.h"

namespace accelops::dynamic_conv1d {
namespace {

// The weight follows the input among the call's tensors.
Geometry geometry(const Launch& launch, int input) {
  const int64_t *shape = launch.shape(input), *weight = launch.shape(input + 1), *options = launch.call.integers;
  const Index padding = options[0], history = options[1], heads = weight[2];
  if (weight[3] > 1 << 30) throw Failure{"weight has more than 2^30 taps; use a smaller kernel"};
  const bool shared = options[2];
  return {.steps = shape[0] - history,
          .inputs = shape[0],
          .row = shape[1] * shape[2],
          .depth = shape[2] / heads,
          .heads = heads,
          .batch = shape[1],
          .taps = int(weight[3]),
          .step_stride = shared ? 0 : shape[1] * heads * weight[3],
          .shift = history - padding,
          .shared = shared};
}

// Returns whether the heads divided into vectors.
template <class S>
bool band(Launch& launch, const Geometry& g, Scalars<S> source, Scalars<S> weight, Scalars<S> target, bool transposed) {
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
      g.taps <= kRun ? start(std::true_type{}) : start(std::false_type{});
    }
    return V::kWidth > 1;
  });
}

template <class S>
bool weight_gradient(Launch& launch, const Geometry& g, Scalars<S> grad, Scalars<S> input, Scalars<S> result) {
  const Index runs = ceil_div(g.steps, kRun), row_blocks = ceil_div(g.taps + lesser(g.steps, kRun) - 1, kRun);
  const Index copies = g.shared ? g.batch : 1, heads = g.shared ? Index(g.heads) : g.batch * g.heads;
  return with_widest(input, g.depth, [&](auto access) {
    using Kernel = BandGradient<decltype(access(input))>;
    constexpr int kItems = Kernel::kThreads / Kernel::kLanes;
    const Index taps = heads * g.taps, parts = lesser(g.steps, kRun);
    Index slices = runs;
    Scalars<S> sums = result;
    if (g.shared) {
      slices = slice_count(launch, runs * copies, ceil_div(heads * row_blocks, kItems), taps * parts, g.inputs * g.row);
      sums = {launch.workspace<S>(taps * slices * parts), sizeof(S) == 8 ? ACCELOPS_FLOAT64 : ACCELOPS_FLOAT32};
    }
    launch.blocks(Kernel{g, access(grad), access(input), sums, row_blocks, slices, copies, heads, runs},
                  ceil_div(heads * slices * row_blocks, kItems));
    if (g.shared) finish_sums(launch, static_cast<const S*>(sums.data), slices * parts, result, taps);
    return access(input).kWidth > 1;
  });
}

template <class S>
const char* forward(Launch& launch) {
  enum { kInput, kWeight, kOutput };
  const auto tensor = [&](int index) { return launch.tensor<S>(index); };
  const bool vectors = band(launch, geometry(launch, kInput), tensor(kInput), tensor(kWeight), tensor(kOutput), false);
  return vectors ? "dynamic_conv1d_vectors" : "dynamic_conv1d_general";
}

template <class S>
const char* backward(Launch& launch) {
  enum { kGrad, kInput, kWeight, kGradInput, kGradWeight };
  const auto tensor = [&](int index) { return launch.tensor<S>(index); };
  const Geometry g = geometry(launch, kInput);
  bool vectors = false;
  if (launch.has(kGradWeight)) vectors = weight_gradient(launch, g, tensor(kGrad), tensor(kInput), tensor(kGradWeight));
  if (launch.has(kGradInput)) vectors = band(launch, g, tensor(kGrad), tensor(kWeight), tensor(kGradInput), true);
  return vectors ? "dynamic_conv1d_backward_vectors" : "dynamic_conv1d_backward_general";
}

}  // namespace
}  // namespace accelops::dynamic_conv1d

ACCELOPS_ENTRY_POINTS(dynamic_conv1d)
