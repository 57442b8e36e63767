// Correlation's entry points: which kernels a call gets, and their tiles.
#include "correlation_general.h"
#include "correlation_tiles.h"

namespace accelops::correlation {
namespace {

constexpr Index kMostStep = 8;  // lattices any sparser leave tiles and cache lines mostly empty

Geometry geometry(const Launch& launch, int input, int volume) {
  const int64_t *shape = launch.shape(input), *outputs = launch.shape(volume) + 3;
  const auto axis = [&](int i) {
    const int64_t* options = launch.call.integers + i;  // kernel, patch, stride, padding, dilation, dilation_patch
    return Axis{{shape[2 + i], outputs[i], options[0], options[6], options[4], options[8]}, options[2], options[10]};
  };
  return {shape[0], shape[1], axis(0), axis(1)};
}

// With a stride that divides the step, every pixel that is read lies on the lattice of some output.
bool tiles_fit(const Geometry& g) {
  const auto fits = [](const Axis& a) {
    return a.kernel == 1 && a.padding == 0 && a.step <= kMostStep && a.step % a.stride == 0 && a.size < kMostSide;
  };
  return fits(g.y) && fits(g.x);
}

Point strides(const Geometry& g) { return {int(g.y.stride), int(g.x.stride)}; }

template <class S>
Patch patch_of(const Geometry& g, bool mirrored, int most_band) {
  const auto lowest = [&](const Axis& a) { return -int(mirrored ? a.patch - 1 - a.centre() : a.centre()); };
  return Patch::make<S>({int(g.y.patch), int(g.x.patch)}, {lowest(g.y), lowest(g.x)}, most_band);
}

template <class S>
Lattice<S> features(const Geometry& g, Scalars<S> tensor, Index left = 0) {
  return {tensor, g.y.size, g.x.size, {int(g.y.step), int(g.x.step)}, left};
}

template <class S>
Lattice<S> volume(const Geometry& g, Scalars<S> tensor, Index left = 0) {
  return {tensor, g.y.outputs, g.x.outputs, {int(g.y.step / g.y.stride), int(g.x.step / g.x.stride)}, left};
}

template <class S>
const char* forward(Launch& launch) {
  enum { kInput1, kInput2, kOutput };
  const Geometry g = geometry(launch, kInput1, kOutput);
  const auto tensor = [&](int index) { return launch.tensor<S>(index); };
  if (!tiles_fit(g)) {
    launch.threads(GeneralVolume<S>{{}, g, tensor(kInput1), tensor(kInput2), tensor(kOutput)},
                   launch.elements(kOutput));
    return "correlation_general";
  }
  using Kernel = TiledVolume<S>;
  const Patch patch = patch_of<S>(g, false, kSteps);
  const auto input1 = features(g, tensor(kInput1)), input2 = features(g, tensor(kInput2), patch.left());
  const auto output = volume(g, tensor(kOutput));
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
void gather(Launch& launch, const Geometry& g) {
  constexpr int kGrad = 0, kOther = Second ? 1 : 2, kResult = Second ? 4 : 3;
  if (!launch.has(kResult)) return;
  const auto tensor = [&](int index) { return launch.tensor<S>(index); };
  if (!tiles_fit(g)) {
    return launch.threads(GeneralGather<S>{{}, g, tensor(kGrad), tensor(kOther), tensor(kResult), Second},
                          launch.elements(kResult));
  }
  if (g.y.stride > 1 || g.x.stride > 1) launch.clear(kResult);  // the pixels between the lattices
  using Kernel = TiledGather<S, Second>;
  const Patch patch = patch_of<S>(g, Second, Kernel::kMostBand);
  const auto grad = volume(g, tensor(kGrad), Second ? patch.left() : 0);
  const auto other = features(g, tensor(kOther), patch.left()), result = features(g, tensor(kResult));
  const Tile<S> weights(grad, kSteps, Kernel::kRows, Kernel::kWeightPitch);
  const Tile<S> tile(other, Kernel::kChannels, Kernel::kRows + patch.band - 1, kPitch<S>);
  const Tiling tiling(grad, Kernel::kRows, kColumns<S>);
  const Index chunks = ceil_div(g.channels, Kernel::kChannels);
  launch.blocks(Kernel{grad, other, result, weights, tile, tiling, patch, strides(g), chunks, g.channels},
                g.batch * tiling.count() * chunks, (tile.size() + weights.size()) * sizeof(S));
}

template <class S>
const char* backward(Launch& launch) {
  const Geometry g = geometry(launch, 1, 0);
  gather<S, false>(launch, g);
  gather<S, true>(launch, g);
  return tiles_fit(g) ? "correlation_backward_tiles" : "correlation_backward_general";
}

}  // namespace
}  // namespace accelops::correlation

ACCELOPS_ENTRY_POINTS(correlation)
