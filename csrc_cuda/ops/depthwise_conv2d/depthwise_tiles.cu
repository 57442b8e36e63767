// The shapes that have tiles, and how large those are.
#include "depthwise_conv2d.h"
#include "depthwise_tiles.h"

namespace accelops::depthwise_conv2d {
namespace {

constexpr int kMostSpans = 16;    // in a tile's row
constexpr int kMostKernel = 128;  // a side of it: no larger one fits shared memory with its halo
constexpr int kMostDilation = 8;  // lattices any sparser leave tiles and cache lines mostly empty
constexpr int kWave = 64;         // blocks are whole warps on every device

bool tiles_fit(const Geometry& g) {
  const auto fits = [](const Window& w) {
    return w.stride == 1 && w.dilation <= kMostDilation && w.kernel <= kMostKernel && w.size < kMostSide;
  };
  return fits(g.y) && fits(g.x);
}

Point dilation(const Geometry& g) { return {int(g.y.dilation), int(g.x.dilation)}; }

// A tile's planes, its bands of rows, and its spans.
struct Extent {
  int planes, bands, spans;
};

// Cuts an extent down until its `bytes` fit: first its planes, and then its longer side, evenly over the `whole` map.
template <class Bytes>
bool shrink(Extent& extent, Extent whole, Bytes bytes) {
  while (bytes(extent) > hardware::kTileBytes) {
    if (extent.planes > 1) {
      extent.planes = extent.planes * 7 / 8;
    } else if (extent.bands > 1 && 2 * extent.bands >= extent.spans) {
      extent.bands = even_size(whole.bands, extent.bands - 1);
    } else if (extent.spans > 1) {
      extent.spans = even_size(whole.spans, extent.spans - 1);
    } else {
      return false;
    }
  }
  return true;
}

}  // namespace

template <class S>
bool in_tiles(Launch& launch, const Geometry& g, const Filtering<S>& pass) {
  if (!tiles_fit(g)) return false;
  const Pass y(g.y, pass.mirrored), x(g.x, pass.mirrored);
  const Lattice<S> source(pass.source, y.source, x.source, dilation(g), x.padding);
  const Lattice<S> target(pass.target, y.target, x.target, dilation(g));
  const Point kernel{int(g.y.kernel), int(g.x.kernel)};
  // An odd number of spans puts the different rows that a warp may read in different banks.
  const int filter_width = int(round_up(kernel.x, kSpan<S>)), filter_pitch = filter_width | kSpan<S>;
  const Index planes = g.batch * g.channels / (pass.mirrored ? Index(g.multiplier) : 1);

  const Extent whole{0, int(ceil_div(y.target, kPatchRows * g.y.dilation)),
                     int(ceil_div(x.target, kSpan<S> * g.x.dilation))};
  Extent extent;
  extent.spans = even_size(whole.spans, kMostSpans);
  extent.bands = even_size(whole.bands, kTileThreads / extent.spans);
  // The planes of a tile are evenly spaced in the source, which those of a multiplier are not.
  const bool alone = g.multiplier > 1 && !pass.mirrored;
  extent.planes =
      alone ? 1 : int(lesser(kTileThreads / (extent.spans * extent.bands), ceil_div(planes, launch.processors())));
  const auto tile_of = [&](Extent e) {
    return Tile<S>(source, e.planes, e.bands * kPatchRows + kernel.y - 1, e.spans * kSpan<S> + filter_width);
  };
  const auto bytes = [&](Extent e) {
    const int elements = tile_of(e).size() + e.planes * kernel.y * filter_pitch + kSlack<S>;
    return elements * sizeof(S);
  };
  if (!shrink(extent, whole, bytes)) return false;

  const Tiling tiling(target, extent.bands * kPatchRows, extent.spans * kSpan<S>);
  const TileFilter<S> filter{.source = source,
                             .target = target,
                             .weight = pass.weight,
                             .bias = pass.bias,
                             .tile = tile_of(extent),
                             .tiling = tiling,
                             .kernel = kernel,
                             .padding = {int(y.padding), int(x.padding)},
                             .spans = extent.spans,
                             .bands = extent.bands,
                             .filter_pitch = filter_pitch,
                             .filter_rows = kernel.y,
                             .mirrored = pass.mirrored,
                             .channels = g.channels,
                             .multiplier = g.multiplier,
                             .planes = planes};
  launch.blocks(filter, ceil_div(planes, extent.planes) * tiling.count(), bytes(extent),
                int(round_up(extent.planes * extent.bands * extent.spans, kWave)));
  return true;
}

template <class S>
bool in_tiles(Launch& launch, const Geometry& g, const Summing<S>& pass) {
  constexpr int kLeastBand = 8;  // rows; each band reads three more
  if (!tiles_fit(g)) return false;
  const int patch_rows = int(ceil_div(g.y.kernel, kPatchRows)), spans = int(ceil_div(g.x.kernel, kSpan<S>));
  const int groups = kTileThreads / (patch_rows * spans);
  if (!groups) return false;
  const Lattice<S> input(pass.input, g.y.size, g.x.size, dilation(g), g.x.padding);
  const Lattice<S> grad(pass.grad, g.y.outputs, g.x.outputs, dilation(g));

  const Index height = ceil_div(g.y.outputs, g.y.dilation);
  const Extent whole{0, int(ceil_div(height, kPatchRows)), int(ceil_div(g.x.outputs, kSpan<S> * g.x.dilation))};
  Extent extent{1, even_size(whole.bands, kMostSpans), even_size(whole.spans, kMostSpans)};
  const auto rows = [&](Extent e) { return int(lesser(e.bands * kPatchRows, height)); };
  const auto bands = [&](Extent e) { return int(lesser(groups / e.planes, ceil_div(rows(e), kLeastBand))); };
  const auto grad_tile = [&](Extent e) { return Tile<S>(grad, e.planes, rows(e), e.spans * kSpan<S>); };
  const auto input_tile = [&](Extent e) {
    return Tile<S>(input, e.planes, rows(e) + patch_rows * kPatchRows - 1, (e.spans + spans) * kSpan<S>);
  };
  const auto threads = [&](Extent e) { return e.planes * bands(e) * patch_rows * spans; };
  const auto bytes = [&](Extent e) {
    const int elements = grad_tile(e).size() + input_tile(e).size() + kSlack<S>;
    return greater(elements * sizeof(S), threads(e) * sizeof(Patch<S>));
  };
  extent.planes = int(lesser(groups / bands(extent), g.batch));
  if (!shrink(extent, whole, bytes)) return false;

  const Tiling tiling(grad, rows(extent), extent.spans * kSpan<S>);
  const Index units = ceil_div(g.batch, extent.planes) * tiling.count();
  const Partials<S> partials(launch, g, units, g.channels);
  const TilePartials<S> kernel{.input = input,
                               .grad = grad,
                               .partials = partials.rows,
                               .input_tile = input_tile(extent),
                               .grad_tile = grad_tile(extent),
                               .tiling = tiling,
                               .padding = {int(g.y.padding), int(g.x.padding)},
                               .kernel_width = g.x.kernel,
                               .spans = spans,
                               .patch_rows = patch_rows,
                               .bands = bands(extent),
                               .taps = int(g.taps()),
                               .band_rows = int(ceil_div(rows(extent), bands(extent))),
                               .slices = partials.slices,
                               .multiplier = g.multiplier,
                               .batch = g.batch,
                               .channels = g.channels,
                               .inputs = g.channels / g.multiplier,
                               .units = units};
  launch.blocks(kernel, g.channels * partials.slices, bytes(extent));
  if (pass.bias.data) partials.sum_bias(launch, g, pass.grad);
  partials.finish(launch, pass);
  return true;
}

template bool in_tiles(Launch&, const Geometry&, const Filtering<float>&);
template bool in_tiles(Launch&, const Geometry&, const Filtering<double>&);
template bool in_tiles(Launch&, const Geometry&, const Summing<float>&);
template bool in_tiles(Launch&, const Geometry&, const Summing<double>&);

}  // namespace accelops::depthwise_conv2d
