// The geometry of resampling by a FIR filter, as `ops/_fir.py` defines it, and the tiles that a map is cut into for it.
#pragma once

#include <numeric>

#include "canvas.h"

namespace accelops::fir {

// Output i is the sum of tap a times element `i * down + a - padding` of the source, once that is spread `up` apart.
struct Axis {
  // An output's first tap that meets a pixel of the source, and that pixel. Every `up`th tap then meets the next one.
  struct Start {
    Index tap, pixel;
  };

  Index up = 1, down = 1, padding = 0, taps = 1;

  // Outputs that are `period` apart use the same taps, on pixels that are `stride` apart. They make up a phase.
  Index period() const { return up / std::gcd(up, down); }
  Index stride() const { return down / std::gcd(up, down); }

  Start start(Index output) const {
    const Index place = output * down - padding, pixel = pixel_from(place);
    return {pixel * up - place, pixel};
  }
  Index taps_from(Index tap) const { return pixel_from(taps - tap); }

  // The source's pixels that these outputs read, and the most that any run of outputs does.
  Range reach(Range outputs) const {
    return {start(outputs.begin).pixel, pixel_from((outputs.end - 1) * down - padding + taps)};
  }
  Index most_reach(Index outputs) const { return pixel_from((outputs - 1) * down + taps); }

  Axis transposed() const { return {down, up, taps - 1 - padding, taps}; }

 private:
  // The usual factors need no division, which would slow small tiles down.
  Index pixel_from(Index place) const {
    return up & (up - 1) ? ceil_div(place, up) : (place + up - 1) >> __builtin_ctzll(up);
  }
};

struct Resampling {
  using Pair = std::array<Index, 2>;  // (x, y)

  Tensor filter;
  Axis y, x;
  bool flip_filter;
  double gain;
  bool separable;  // whether it takes a vertical and a horizontal pass, in either order

  static Resampling of(const Tensor& filter, Pair up, Pair down, Pair padding, bool flip_filter, double gain) {
    const Axis y{up[1], down[1], padding[1], filter ? filter.shape[0] : 1};
    const Axis x{up[0], down[0], padding[0], filter ? filter.shape[filter.rank - 1] : 1};
    return {filter, y, x, flip_filter, gain, filter.rank == 1};
  }

  // The one that takes the output's gradient to the source's.
  Resampling transposed() const { return {filter, y.transposed(), x.transposed(), !flip_filter, gain, separable}; }

  Resampling vertical() const { return {filter, y, {}, flip_filter, gain, false}; }
  Resampling horizontal() const { return {filter, {}, x, flip_filter, 1, false}; }

  Patch reach(Patch patch) const {
    patch.ys = y.reach(patch.ys);
    patch.xs = x.reach(patch.xs);
    return patch;
  }

  // About how many each output takes.
  double multiply_adds() const {
    const double along = y.taps_from(0), across = x.taps_from(0);
    return separable ? along + across * y.down / y.up : along * across;
  }
};

// Row by row, as a correlation takes them, and times the gain.
template <class T>
std::vector<T> taps_of(const Resampling& resampling) {
  const Tensor& filter = resampling.filter;
  std::vector<T> taps(resampling.y.taps * resampling.x.taps, 1);
  if (filter) {
    const Index columns = filter.rank == 2 ? filter.shape[1] : 1;
    filter.read({0, filter.shape[0], filter.strides[0], columns, filter.strides[1]}, taps.data(), columns);
  }
  if (!resampling.flip_filter) std::reverse(taps.begin(), taps.end());
  for (T& tap : taps) tap = T(tap * resampling.gain);
  return taps;
}

struct Size {
  Index rows, columns;

  Index pixels() const { return rows * columns; }
};

inline Size most_reach(const Resampling& resampling, Size outputs) {
  return {resampling.y.most_reach(outputs.rows), resampling.x.most_reach(outputs.columns)};
}

// Whether the channels of a pixel are side by side.
inline bool is_interleaved(const Tensor& map) { return map.shape[1] > 1 && map.strides[1] == 1; }

// Each task owns one tile of an (N, C, H, W) map. Neighbouring tasks follow the order of its memory.
class Tiling {
 public:
  Index channels;  // at most, in a tile
  Size size;

  // Tiles have about the `wanted` size, unless the threads need more of them or a large factor makes them too large.
  // held(size) is the number of pixels that a thread then holds for each channel.
  template <class Held>
  Tiling(const Launch& launch, const Tensor& map, Index wanted_channels, Size wanted, Held held)
      : channels(even_size(map.shape[1], wanted_channels)), map_(map), interleaved_(is_interleaved(map)) {
    channels = std::min(round_up(channels, std::min(wanted_channels, kRun)), map.shape[1]);
    size = {fitted(map.shape[2], wanted.rows), fitted(map.shape[3], wanted.columns)};
    const Index most = std::max(kMostHeld / channels, 4 * held(Size{1, 1}));
    while (held(size) > most) {
      Index& side = size.rows >= size.columns ? size.rows : size.columns;
      side = ceil_div(side, 2);
    }
    while (!launch.balanced(tasks()) && size.rows > kRun) size.rows = round_up(size.rows / 2, kRun);
  }

  Index tasks() const { return map_.shape[0] * ceil_div(map_.shape[1], channels) * per_plane(); }
  Index per_plane() const { return ceil_div(map_.shape[2], size.rows) * ceil_div(map_.shape[3], size.columns); }

  Patch tile(Index task) const {
    Range planes = interleaved_ ? next_piece(task, map_.shape[1], channels) : Range{};
    const Range xs = next_piece(task, map_.shape[3], size.columns), ys = next_piece(task, map_.shape[2], size.rows);
    if (!interleaved_) planes = next_piece(task, map_.shape[1], channels);
    return {task, planes.begin, planes.size(), 1, ys, xs};
  }

  // The tile's place among all those that have its channels.
  Index rank_of(const Patch& tile) const {
    const Index across = ceil_div(map_.shape[3], size.columns);
    return tile.n * per_plane() + tile.ys.begin / size.rows * across + tile.xs.begin / size.columns;
  }

 private:
  static constexpr Index kRun = std::max(kLanes<float>, 8);  // sides that are multiples of this waste no lanes
  static constexpr Index kMostHeld = 1 << 20;                // several times what the usual geometries want

  static Index fitted(Index whole, Index wanted) { return std::min(round_up(even_size(whole, wanted), kRun), whole); }

  const Tensor& map_;
  const bool interleaved_;
};

}  // namespace accelops::fir
