// The shapes that have strips, and how large those are.
#include <optional>

#include "depthwise_conv2d.h"
#include "depthwise_strips.h"

namespace accelops::depthwise_conv2d {
namespace {

constexpr Index kMostStrips = 1 << 30;  // of all planes, so that an int counts them

// Calls body(kernel, stride) for the windows of MobileNets and ConvNeXt. float64 has no registers for the larger ones.
template <class S, class Body>
bool with_window(const Geometry& g, Body body) {
  const auto plain = [](const Window& w) { return w.dilation == 1 && w.padding < w.kernel && w.size < kMostSide; };
  if (g.multiplier != 1 || !plain(g.y) || !plain(g.x) || g.y.kernel != g.x.kernel || g.y.stride != g.x.stride) {
    return false;
  }
  const auto is = [&](int kernel, int stride) { return g.y.kernel == kernel && g.y.stride == stride; };
  if (is(3, 1)) return body(Constant<3>{}, Constant<1>{});
  if (is(3, 2)) return body(Constant<3>{}, Constant<2>{});
  if constexpr (sizeof(S) == 4) {
    if (is(5, 1)) return body(Constant<5>{}, Constant<1>{});
    if (is(5, 2)) return body(Constant<5>{}, Constant<2>{});
    if (is(7, 1)) return body(Constant<7>{}, Constant<1>{});
  }
  return false;
}

template <class S, int K, int Down, int Up>
struct Sized {
  Strips<S, K, Down, Up> strips;
  Index bytes;
};

// As many whole planes as fit, of `most`; or else the tallest strips of one plane. Very wide maps have neither.
template <class S, int K, int Down, int Up>
std::optional<Sized<S, K, Down, Up>> lay_out(const Geometry& g, bool mirrored, Index most) {
  using Shape = Strips<S, K, Down, Up>;
  const Pass y(g.y, mirrored), x(g.x, mirrored);
  const int lead = int(y.padding % Up);
  const Index runs = ceil_div(y.target + lead, kRun);
  const auto source = [&](Index planes, Index runs) {
    const Index rows = planes > 1 ? planes * y.source : lesser(y.source, Shape::reach(runs * kRun));
    return kAlign + Rows<S>::capacity(rows * x.source);
  };
  const auto bytes = [&](Index planes, Index runs) {
    return (source(planes, runs) + Rows<S>::capacity(planes * lesser(y.target, runs * kRun) * x.target)) * sizeof(S);
  };
  if (bytes(1, 1) > hardware::kTileBytes) return {};

  int planes = 1, tallest = 1;
  while (tallest < runs && bytes(1, tallest + 1) <= hardware::kStripBytes) ++tallest;
  while (tallest == runs && planes < lesser(most, kStripThreads / Up) &&
         bytes(2 * planes, runs) <= hardware::kStripBytes) {
    planes *= 2;
  }
  tallest = even_size(runs, tallest);
  if (g.batch * g.channels * ceil_div(runs, tallest) >= kMostStrips) return {};
  const Shape strips{.source = {int(y.source), int(x.source)},
                     .padding = {int(y.padding), int(x.padding)},
                     .height = int(y.target),
                     .width = int(x.target),
                     .columns = round_up(x.target, Up),
                     .team = kStripThreads / planes,
                     .lead = lead,
                     .rows = tallest * kRun,
                     .planes = planes,
                     .target_tile = int(source(planes, tallest)),
                     .source_pitch = int(x.source * sizeof(S)),
                     .target_pitch = int(x.target * sizeof(S)),
                     .count = ceil_div(runs, tallest)};
  return {{strips, Index(bytes(planes, tallest))}};
}

template <class S, int K, int Down, int Up>
bool filter(Launch& launch, const Geometry& g, const Filtering<S>& pass) {
  const Index planes = g.batch * g.channels;
  // A small call spreads over the multiprocessors first.
  const auto layout = lay_out<S, K, Down, Up>(g, pass.mirrored, ceil_div(planes, launch.processors()));
  if (!layout) return false;
  const auto& strips = layout->strips;
  launch.blocks(StripFilter<S, K, Down, Up>{strips, pass.source, pass.weight, pass.bias, pass.target, pass.mirrored,
                                            Index(g.channels), int(planes)},
                ceil_div(planes, strips.planes) * strips.count, layout->bytes);
  return true;
}

}  // namespace

template <class S>
bool in_strips(Launch& launch, const Geometry& g, const Filtering<S>& pass) {
  return with_window<S>(g, [&](auto kernel, auto stride) {
    constexpr int K = decltype(kernel)::value, kStride = decltype(stride)::value;
    return pass.mirrored ? filter<S, K, 1, kStride>(launch, g, pass) : filter<S, K, kStride, 1>(launch, g, pass);
  });
}

template <class S>
bool in_strips(Launch& launch, const Geometry& g, const Summing<S>& pass, const Filtering<S>& filtering) {
  return with_window<S>(g, [&](auto kernel, auto stride) {
    constexpr int K = decltype(kernel)::value, kStride = decltype(stride)::value;
    using Kernel = StripGradients<S, K, kStride>;
    const auto layout = lay_out<S, K, 1, kStride>(g, /*mirrored=*/true, g.channels);
    if (!layout) return false;
    const int planes = layout->strips.planes;
    const Index groups = ceil_div(g.channels, planes), units = g.batch * layout->strips.count;
    const Partials<S> partials(launch, g, units, groups);
    const Kernel gradients{.strips = layout->strips,
                           .grad = pass.grad,
                           .input = pass.input,
                           .weight = filtering.weight,
                           .grad_input = filtering.target,
                           .partials = partials.rows,
                           .for_bias = pass.bias.data != nullptr,
                           .slices = partials.slices,
                           .units = int(units),
                           .channels = int(g.channels)};
    const Index totals = Kernel::kScratch + planes * Kernel::kSums;
    launch.blocks(gradients, groups * partials.slices, greater(layout->bytes, totals * Index(sizeof(S))));
    partials.finish(launch, pass);
    return true;
  });
}

template bool in_strips(Launch&, const Geometry&, const Filtering<float>&);
template bool in_strips(Launch&, const Geometry&, const Filtering<double>&);
template bool in_strips(Launch&, const Geometry&, const Summing<float>&, const Filtering<float>&);
template bool in_strips(Launch&, const Geometry&, const Summing<double>&, const Filtering<double>&);

}  // namespace accelops::depthwise_conv2d
