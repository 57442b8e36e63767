// Correlation's entry points: which kernels a call gets, and their tiles.
#include "correlation_general.h"
#include "correlation_tiles.h"
#include "ops/correlation/arguments.h"

namespace accelops::correlation {
namespace {

constexpr Index kMostStep = 8;  // lattices any sparser leave tiles and cache lines mostly empty

// `volume` is the output or its gradient.
Geometry geometry(const Inputs& arguments, const TensorArgument& volume) {
  const Index* shape = arguments.input1.shape;
  const auto axis = [&](int i) {
    const Window window = window_axis<Count>(arguments, i, shape[2 + i], volume.shape[3 + i], arguments.kernel_size[i]);
    return PatchAxis{window, arguments.patch_size[i], arguments.dilation_patch[i]};
  };
  return {shape[0], shape[1], axis(0), axis(1)};
}

// With a stride that divides the step, every pixel that is read lies on the lattice of some output.
bool tiles_fit(const Geometry& g) {
  const auto fits = [](const PatchAxis& a) {
    return a.kernel == 1 && a.padding == 0 && a.step <= kMostStep && a.step % a.stride == 0 && a.size < kMostSide;
  };
  return fits(g.y) && fits(g.x);
}

Point strides(const Geometry& g) { return {int(g.y.stride), int(g.x.stride)}; }

template <class S>
Patch patch_of(const Geometry& g, bool mirrored, int most_band) {
  const auto lowest = [&](const PatchAxis& a) { return -int(mirrored ? a.patch - 1 - a.centre() : a.centre()); };
  return Patch::make<S>({int(g.y.patch), int(g.x.patch)}, {lowest(g.y), lowest(g.x)}, most_band);
}

template <class S>
Lattice<S> features(const Geometry& g, const TensorArgument& tensor, Index left = 0) {
  return {scalars<S>(tensor), g.y.size, g.x.size, {int(g.y.step), int(g.x.step)}, left};
}

template <class S>
Lattice<S> volume(const Geometry& g, const TensorArgument& tensor, Index left = 0) {
  return {scalars<S>(tensor), g.y.outputs, g.x.outputs, {int(g.y.step / g.y.stride), int(g.x.step / g.x.stride)}, left};
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Geometry g = geometry(arguments, arguments.output);
  if (!tiles_fit(g)) {
    const auto input1 = scalars<S>(arguments.input1), input2 = scalars<S>(arguments.input2);
    launch.threads(GeneralVolume<S>{{}, g, input1, input2, scalars<S>(arguments.output)}, arguments.output.elements());
    return "correlation_general";
  }
  using Kernel = TiledVolume<S>;
  const Patch patch = patch_of<S>(g, false, kSteps);
  const auto input1 = features<S>(g, arguments.input1);
  const auto input2 = features<S>(g, arguments.input2, patch.left());
  const auto output = volume<S>(g, arguments.output);
  const Tile<S> tile1(input1, Kernel::kChannels, Kernel::kRows, kColumns<S>);
  const Tile<S> tile2(input2, Kernel::kChannels, Kernel::kRows + patch.band - 1, kPitch<S>);
  const Tiling tiling(output, Kernel::kRows, kColumns<S>);
  const Index bands = ceil_div(patch.size.y, patch.band), chunks = ceil_div(patch.size.x, kSteps);
  launch.blocks(Kernel{input1, input2, output, tile1, tile2, tiling, patch, strides(g), bands, chunks, g.channels},
                g.batch * tiling.count() * bands * chunks, (tile1.size() + tile2.size()) * sizeof(S),
                kSpans * Kernel::kRows * patch.band);
  return "correlation_tiles";
}

template <class S, bool Second>
void gather(Launch& launch, const Geometry& g, const BackwardArguments& arguments) {
  const TensorArgument& other_input = Second ? arguments.input1 : arguments.input2;
  const TensorArgument& grad_input = Second ? arguments.grad_input2 : arguments.grad_input1;
  if (!grad_input) return;
  if (!tiles_fit(g)) {
    const auto grad = scalars<S>(arguments.grad_output), other = scalars<S>(other_input);
    return launch.threads(GeneralGather<S>{{}, g, grad, other, scalars<S>(grad_input), Second}, grad_input.elements());
  }
  if (g.y.stride > 1 || g.x.stride > 1) launch.clear(grad_input);  // the pixels between the lattices
  using Kernel = TiledGather<S, Second>;
  const Patch patch = patch_of<S>(g, Second, Kernel::kMostBand);
  const auto grad = volume<S>(g, arguments.grad_output, Second ? patch.left() : 0);
  const auto other = features<S>(g, other_input, patch.left()), result = features<S>(g, grad_input);
  const Tile<S> weights(grad, kSteps, Kernel::kRows, Kernel::kWeightPitch);
  const Tile<S> tile(other, Kernel::kChannels, Kernel::kRows + patch.band - 1, kPitch<S>);
  const Tiling tiling(grad, Kernel::kRows, kColumns<S>);
  const Index chunks = ceil_div(g.channels, Kernel::kChannels);
  launch.blocks(Kernel{grad, other, result, weights, tile, tiling, patch, strides(g), chunks, g.channels},
                g.batch * tiling.count() * chunks, (tile.size() + weights.size()) * sizeof(S));
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Geometry g = geometry(arguments, arguments.grad_output);
  gather<S, false>(launch, g, arguments);
  gather<S, true>(launch, g, arguments);
  return tiles_fit(g) ? "correlation_backward_tiles" : "correlation_backward_general";
}

}  // namespace
}  // namespace accelops::correlation

ACCELOPS_ENTRY_POINTS(correlation)
