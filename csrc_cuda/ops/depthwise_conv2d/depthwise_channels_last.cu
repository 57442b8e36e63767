// The shapes that the channels-last kernels take, and their patches.
#include "depthwise_channels_last.h"
#include "depthwise_conv2d.h"

namespace accelops::depthwise_conv2d {
namespace {

// Within these, every position, channel and count of patches is an int.
constexpr Index kMostStep = 256, kMostKernel = 1024, kMostChannels = 1 << 18, kMostPixels = 1 << 22;
constexpr Index kMostPatches = 1 << 30;

constexpr int kBandRows = 32;  // of `grad`; each band reads a few more of the input

bool fits(const Geometry& g) {
  const auto axis = [](const Window& w) {
    return w.stride <= kMostStep && w.dilation <= kMostStep / w.stride && w.kernel <= kMostKernel &&
           w.size <= kMostPixels && w.padding <= kMostPixels;
  };
  return axis(g.y) && axis(g.x) && g.channels <= kMostChannels;
}

// With few taps a call waits on memory, so a lane takes four channels at once. Otherwise it has one, and the largest
// patch that registers allow. Seven columns divide the maps of ImageNet's models, and hold ConvNeXt's kernel.
using FilterOfFour = Stencil<float, 4, 2, 4, 3>;
using PartialsOfFour = Stencil<float, 4, 3, 3, 2>;
template <class S>
using OfOne = std::conditional_t<sizeof(S) == 8, Stencil<S, 1, 2, 4, 4>, Stencil<S, 1, 4, 7, 7>>;

// Calls body(element, patch) with a value of the dtype and an empty patch.
template <class OfFour, class S, class Body>
bool with_patch(const Geometry& g, int dtype, Body body) {
  if constexpr (sizeof(S) == 8) {
    return body(S{}, OfOne<S>{});
  } else {
    const auto few = [](const Window& w) { return w.kernel <= FilterOfFour::kTaps * w.stride; };
    const bool four = few(g.y) && few(g.x) && g.multiplier == 1 && g.channels % OfFour::kWidth == 0;
    return with_element(dtype,
                        [&](auto element) { return four ? body(element, OfFour{}) : body(element, OfOne<S>{}); });
  }
}

// Its runs of targets are `run` long, or as even as can be if `evenly`.
Walk walk(const Window& w, bool mirrored, int run, bool evenly = false) {
  const Pass pass(w, mirrored);
  const Index up = mirrored ? Index(w.stride) : 1;
  const Index down = w.stride / up;
  const Index lead = ceil_div(pass.padding, up);
  const Index spacing = w.dilation * up;
  const Index length = ceil_div(pass.target, spacing);
  return {.sources = int(pass.source),
          .targets = int(pass.target),
          .kernel = int(w.kernel),
          .down = int(down),
          .dilation = int(w.dilation),
          .lead = int(lead),
          .shift = int(lead * up - pass.padding),
          .up = up,
          .stride = Index(w.stride),
          .step = w.dilation * down,
          .spacing = spacing,
          .run = evenly ? even_size(length, run) : run,
          .runs = ceil_div(length, run),
          .phases = lesser(spacing, pass.target),
          .tap_phases = lesser(w.kernel, Index(w.stride))};
}

// Past `kMostPatches` it is only known to be so.
Index patch_count(const Geometry& g, const Walk& y, const Walk& x) {
  return lesser(Index(y.runs) * y.phases * x.runs * x.phases, kMostPatches) * lesser(g.batch, kMostPatches);
}

// Groups of channels start on a sector where they can.
Team team_for(Index channels, int width, int threads, Index most_lanes) {
  const Index vectors = channels / width;
  const Index most = lesser(lesser(most_lanes, width > 1 ? 16 : 32), vectors);
  const Index lanes = lesser(round_up(even_size(vectors, most), 8), most);
  return {lanes, ceil_div(vectors, lanes), int(threads / lanes), int(channels)};
}

template <class V, class S>
Pixels<V> pixels(Scalars<S> tensor, Point size, Index channels, Point step) {
  const V vectors = tensor.template as<typename V::Element, V::kWidth>();
  return {vectors, size.y, size.x, int(channels), int(step.x * channels), step.y * channels * size.x};
}

template <class V, class S>
Pixels<V> sources(Scalars<S> tensor, Index channels, const Walk& y, const Walk& x) {
  return pixels<V>(tensor, {y.sources, x.sources}, channels, {y.step, x.step});
}

template <class V, class S>
Pixels<V> targets(Scalars<S> tensor, Index channels, const Walk& y, const Walk& x) {
  return pixels<V>(tensor, {y.targets, x.targets}, channels, {y.spacing, x.spacing});
}

template <class T, class Patch, class S>
bool filter(Launch& launch, const Geometry& g, const Filtering<S>& pass) {
  using Kernel = ChannelsLastFilter<T, Patch>;
  using V = typename Kernel::V;
  const Walk y = walk(g.y, pass.mirrored, Patch::kRows), x = walk(g.x, pass.mirrored, Patch::kColumns);
  const Index terms = pass.mirrored ? Index(g.multiplier) : 1, sharers = g.multiplier / terms;
  // An odd number of spans puts neighbouring lanes' weights in different banks.
  const int lane_pitch = (x.tap_phases * y.kernel * Kernel::kRowPitch) | kSpan<S>;
  const Index most_lanes = hardware::kTileBytes / (lane_pitch * sizeof(S));
  if (!most_lanes) return false;
  const Team team = team_for(g.channels / terms, V::kWidth, Kernel::kThreads, most_lanes);
  const Index patches = patch_count(g, y, x);
  if (patches >= kMostPatches / team.groups) return false;

  const Kernel kernel{.y = y,
                      .x = x,
                      .team = team,
                      .source = sources<V>(pass.source, g.channels / sharers, y, x),
                      .target = targets<V>(pass.target, team.channels, y, x),
                      .weight = pass.weight.template as<T, 1>(),
                      .bias = pass.bias.template as<T, V::kWidth>(),
                      .mirrored = pass.mirrored,
                      .batch = int(g.batch),
                      .terms = int(terms),
                      .sharers = sharers,
                      .filter_rows = y.kernel,
                      .lane_pitch = lane_pitch};
  launch.blocks(kernel, team.groups * ceil_div(patches, team.slots), team.lanes * lane_pitch * sizeof(S));
  return true;
}

template <class T, class Patch, class S>
bool sum(Launch& launch, const Geometry& g, const Summing<S>& pass) {
  using Kernel = ChannelsLastPartials<T, Patch>;
  using V = typename Kernel::V;
  const Walk y = walk(g.y, /*mirrored=*/false, kBandRows, /*evenly=*/true);
  const Walk x = walk(g.x, /*mirrored=*/false, Patch::kTaps);
  const auto patches = [&](const Walk& axis, int length) {
    return pass.weight.data ? axis.tap_phases * ceil_div(axis.kernel, axis.stride * length) : 1;
  };
  const Index patches_y = patches(y, Patch::kRows), patches_x = patches(x, Patch::kColumns);
  const Team team = team_for(g.channels, V::kWidth, Kernel::kThreads, Kernel::kThreads);
  const Index bands = patch_count(g, y, x), tasks = patches_y * patches_x * team.groups;
  if (bands >= kMostPatches || tasks >= kMostPatches) return false;

  // A block's partial sums are many, so there are half as many blocks as usual.
  const Partials<S> partials(launch, g, ceil_div(bands, team.slots), 2 * tasks);
  const Kernel kernel{.y = y,
                      .x = x,
                      .team = team,
                      .input = sources<V>(pass.input, g.channels / g.multiplier, y, x),
                      .grad = targets<V>(pass.grad, g.channels, y, x),
                      .partials = partials.rows,
                      .for_weight = pass.weight.data != nullptr,
                      .for_bias = pass.bias.data != nullptr,
                      .patches_y = patches_y,
                      .patches_x = patches_x,
                      .multiplier = Index(g.multiplier),
                      .slices = int(partials.slices),
                      .bands = int(bands)};
  launch.blocks(kernel, tasks * partials.slices, Kernel::kScratchBytes);
  partials.finish(launch, pass);
  return true;
}

}  // namespace

template <class S>
bool in_channels_last(Launch& launch, const Geometry& g, const Filtering<S>& pass) {
  const auto start = [&](auto element, auto patch) {
    return filter<decltype(element), decltype(patch)>(launch, g, pass);
  };
  return fits(g) && with_patch<FilterOfFour, S>(g, pass.source.dtype, start);
}

template <class S>
bool in_channels_last(Launch& launch, const Geometry& g, const Summing<S>& pass) {
  const auto start = [&](auto element, auto patch) { return sum<decltype(element), decltype(patch)>(launch, g, pass); };
  return fits(g) && with_patch<PartialsOfFour, S>(g, pass.grad.dtype, start);
}

template bool in_channels_last(Launch&, const Geometry&, const Filtering<float>&);
template bool in_channels_last(Launch&, const Geometry&, const Filtering<double>&);
template bool in_channels_last(Launch&, const Geometry&, const Summing<float>&);
template bool in_channels_last(Launch&, const Geometry&, const Summing<double>&);

}  // namespace accelops::depthwise_conv2d
