// upfirdn2d's entry points. Backward is the transposed resampling, and each pass takes the first way that fits it.
#include <utility>

#include "ops/upfirdn2d/arguments.h"
#include "upfirdn2d_channels_last.h"
#include "upfirdn2d_tiles.h"

namespace accelops::upfirdn2d {
namespace {

enum Way { kTiles, kChannelsLast, kGeneral };

// Both maps have the axes (planes, height, width, channels). In NCHW a plane is one channel of a sample.
template <class S>
struct Pass {
  Resampling<S> resampling;
  Scalars<S> source, target;
  Index planes;
  Count channels;

  Index elements(Index height, Index width) const { return planes * height * width * channels; }
};

// A thread for each element of the target.
template <class S>
struct General : PerThread {
  Pass<S> pass;

  DEVICE void operator()(Index element) const {
    const Resampling<S>& r = pass.resampling;
    Index plane = element;
    const Index channel = pass.channels.peel(plane);
    const Index x = r.x.target.peel(plane);
    const Index y = r.y.target.peel(plane);
    const Scalars<S> source = pass.source + (plane * r.y.source * r.x.source * pass.channels + channel);
    const S value = r.pixel(source, pass.channels, 0, y, x);
    reread(*this).pass.target.set(element, value);
  }
};

template <class S>
void launch_general(Launch& launch, const Pass<S>& pass) {
  launch.threads(General<S>{{}, pass}, pass.elements(pass.resampling.y.target, pass.resampling.x.target));
}

// A separable filter goes along the rows and then down the columns, if the map between takes no more than the source.
template <class S>
void in_general(Launch& launch, const Pass<S>& pass) {
  const FirAxis &y = pass.resampling.y, &x = pass.resampling.x;
  if (!pass.resampling.filter.separable || x.target > x.source) return launch_general(launch, pass);
  const auto unchanged = [](Index size) { return FirAxis{size, size, 0, 1, 1, 1}; };
  Pass<S> rows = pass;
  rows.resampling.filter.separable = false;
  Pass<S> columns = rows;
  rows.resampling.y = unchanged(y.source);
  rows.resampling.gain = 1;
  columns.resampling.x = unchanged(x.target);
  rows.target = columns.source = {launch.workspace<S>(pass.elements(y.source, x.target)), kDtype<S>};
  launch_general(launch, rows);
  launch_general(launch, columns);
}

// A pass as the tuned kernels see it.
struct Sizes {
  Point source, target, padding, lead;

  explicit Sizes(const Resampling<float>& r)
      : source{int(r.y.source), int(r.x.source)},
        target{int(r.y.target), int(r.x.target)},
        padding{int(r.y.padding), int(r.x.padding)},
        lead{int(r.y.padding & (r.y.up - 1)), int(r.x.padding & (r.x.up - 1))} {}

  Tiling tiling(Point tile, int spare) const { return {{target.y + lead.y, target.x + lead.x}, tile, spare}; }
};

template <int Taps, bool Separable, int Up, int Down>
bool in_tiles(Launch& launch, const Pass<float>& pass) {
  using Kernel = TiledResampling<Taps, Separable, Up, Down>;
  const Resampling<float>& r = pass.resampling;
  if (!r.is(Taps, Up, Down) || r.filter.separable != Separable) return false;
  const Sizes sizes(r);
  const Tiling tiling = sizes.tiling({Kernel::kRows, kAcross * Kernel::kWidth}, kSpareAcross * Kernel::kWidth);
  if (!tiling.can_count(pass.planes)) return false;
  const Index area = r.y.source * r.x.source, in_vectors = pass.planes * area / kVector * kVector;
  const Kernel kernel{.source = pass.source,
                      .target = pass.target,
                      .filter = r.filter,
                      .gain = r.gain,
                      .source_size = sizes.source,
                      .target_size = sizes.target,
                      .padding = sizes.padding,
                      .lead = sizes.lead,
                      .tiling = tiling,
                      .vector_lanes = Kernel::vector_lanes_for(tiling.widest()),
                      .vector_planes = int(in_vectors / area)};
  launch.blocks(kernel, pass.planes * tiling.of_a_plane(), Kernel::kBytes, Kernel::threads_for(tiling.widest()));
  return true;
}

template <int Up, int Down>
bool in_channels_last(Launch& launch, const Pass<float>& pass) {
  const Resampling<float>& r = pass.resampling;
  if (!r.is(kChannelsLastTaps, Up, Down) || r.filter.separable || pass.channels >= kMostSide) return false;
  return with_element(pass.source.dtype, [&](auto element) {
    using T = decltype(element);
    using Kernel = ChannelsLastResampling<T, Up, Down>;
    if (pass.channels % Vectors<T>::kWidth) return false;
    const Index vectors = pass.channels / Vectors<T>::kWidth;
    const int lanes = power_of_two(vectors, Kernel::kMostLanes);
    const Index slabs = ceil_div(vectors, lanes);
    const Sizes sizes(r);
    const Tiling tiling = sizes.tiling(Kernel::tile_size(lanes), 0);
    if (!tiling.can_count(pass.planes * slabs)) return false;
    const Kernel kernel{.source = pass.source.as<T>(),
                        .target = pass.target.as<T>(),
                        .filter = r.filter,
                        .gain = r.gain,
                        .source_size = sizes.source,
                        .target_size = sizes.target,
                        .padding = sizes.padding,
                        .lead = sizes.lead,
                        .tiling = tiling,
                        .channels = int(pass.channels),
                        .lanes = lanes,
                        .slabs = slabs};
    launch.blocks(kernel, pass.planes * slabs * tiling.of_a_plane(), r.filter.count * sizeof(float));
    return true;
  });
}

// StyleGAN2 blurs and resamples with 4 by 4 taps, and its augmentation resamples with 12 separable ones.
template <class S>
Way resample(Launch& launch, const Pass<S>& pass) {
  if constexpr (sizeof(S) == 4) {
    constexpr bool kSquare = false, kSeparable = true;
    if (pass.channels == 1) {
      if (in_tiles<4, kSquare, 1, 1>(launch, pass) || in_tiles<4, kSquare, 2, 1>(launch, pass) ||
          in_tiles<4, kSquare, 1, 2>(launch, pass) || in_tiles<12, kSeparable, 2, 1>(launch, pass) ||
          in_tiles<12, kSeparable, 1, 2>(launch, pass)) {
        return kTiles;
      }
    } else if (in_channels_last<1, 1>(launch, pass) || in_channels_last<2, 1>(launch, pass) ||
               in_channels_last<1, 2>(launch, pass)) {
      return kChannelsLast;
    }
  }
  in_general(launch, pass);
  return kGeneral;
}

// The maps of one call have one layout. A channels-last call that has no kernel of its own is quicker by way of NCHW.
Layout layout_of_maps(const Inputs& arguments) {
  const TensorArgument &x = arguments.x, &f = arguments.f;
  const bool in_vectors = x.dtype != ACCELOPS_FLOAT64 && x.shape[1] * x.element_bytes() % 16 == 0;
  const bool has_kernel =
      in_vectors && f.rank == 2 && f.shape[0] == kChannelsLastTaps && f.shape[1] == kChannelsLastTaps;
  return has_kernel ? layout_of_results(arguments) : Layout::kContiguous;
}

void choose_layouts(const ForwardArguments& arguments) {
  ask_for(layout_of_maps(arguments), {arguments.x, arguments.output});
}

void choose_layouts(const BackwardArguments& arguments) {
  ask_for(layout_of_maps(arguments), {arguments.grad_output, arguments.grad_x});
}

template <class S>
Pass<S> forward_pass(const Inputs& arguments, const TensorArgument& x, const TensorArgument& output) {
  const auto &up = arguments.up, &down = arguments.down;
  const TensorArgument& f = arguments.f;
  const FirAxis along{x.shape[2], output.shape[2], arguments.padding[2], up[1], down[1], Filter<S>::height(f)};
  const FirAxis across{x.shape[3], output.shape[3], arguments.padding[0], up[0], down[0], Filter<S>::width(f)};
  const Index channels = is_contiguous(x) && is_contiguous(output) ? 1 : x.shape[1];
  return {.resampling = {along, across, {f, !arguments.flip_filter}, S(arguments.gain)},
          .source = scalars<S>(x),
          .target = scalars<S>(output),
          .planes = x.shape[0] * x.shape[1] / channels,
          .channels = channels};
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  static const char* const kNames[] = {"upfirdn2d_tiles", "upfirdn2d_channels_last", "upfirdn2d_general"};
  return kNames[resample(launch, forward_pass<S>(arguments, arguments.x, arguments.output))];
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  static const char* const kNames[] = {"upfirdn2d_backward_tiles", "upfirdn2d_backward_channels_last",
                                       "upfirdn2d_backward_general"};
  Pass<S> pass = forward_pass<S>(arguments, arguments.grad_x, arguments.grad_output);
  pass.resampling = pass.resampling.transposed();
  std::swap(pass.source, pass.target);
  return kNames[resample(launch, pass)];
}

}  // namespace
}  // namespace accelops::upfirdn2d

ACCELOPS_ENTRY_POINTS(upfirdn2d)
ACCELOPS_CHANNELS_LAST(upfirdn2d)
