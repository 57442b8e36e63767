// Deformable attention's levels, and the block that each of its passes works on: a run of queries of one head, which
// keeps that head's share of the value in cache. Its taps are placed a vector at a time, each lane on its own level.
#pragma once

#include "bilinear.h"
#include "lookahead.h"
#include "ops/ms_deform_attn/levels.h"

namespace accelops::ms_deform_attn {

using bilinear::Cells;
using bilinear::Map;

constexpr Index kBlockTaps = 384, kBlockFeatures = 2048;  // a block's arrays then leave most of L1 to the value

struct Level {
  Index start, height, width;
  Range taps;
};

// With the heads before the pixels, so that a staged copy has each head's pixels together.
inline Tensor by_head(Tensor value) {
  std::swap(value.shape[1], value.shape[2]);
  std::swap(value.strides[1], value.strides[2]);
  return value;
}

struct Problem {
  Tensor value, locations, weights;
  Index batch, heads, pixels, depth, queries, taps, run;  // `run` queries make a block
  std::vector<Level> levels;                              // none if a tensor gave sizes that are not the value's

  explicit Problem(const Inputs& arguments)
      : value(by_head(arguments.value)),
        locations(arguments.sampling_locations),
        weights(arguments.attention_weights),
        batch(value.shape[0]),
        heads(value.shape[1]),
        pixels(value.shape[2]),
        depth(value.shape[3]),
        queries(weights.shape[1]),
        taps(weights.shape[3]),
        run(even_size(queries, std::min(kBlockTaps / taps, kBlockFeatures / depth))) {
    const Tensor shapes = arguments.shapes;
    const List<Index> points = arguments.points_per_level;
    const auto side = [&](Index level, int axis) {
      if (!shapes) return arguments.spatial_shapes[2 * level + axis];
      return load_as<Index>(static_cast<const char*>(shapes.data) + shapes.at(level, axis) * Index{sizeof(Index)});
    };
    Index start = 0, tap = 0;
    levels.reserve(points.size());
    for (Index level = 0; level < points.size(); ++level) {
      levels.push_back({start, side(level, 0), side(level, 1), {tap, tap + points[level]}});
      start = after_level(start, side(level, 0), side(level, 1), pixels);
      tap += points[level];
    }
    if (start != pixels) levels.clear();
  }

  Index runs() const { return ceil_div(queries, run); }
  Index blocks() const { return batch * heads * runs(); }
  double multiply_adds() const { return 4.0 * batch * heads * queries * taps * std::max<Index>(depth, 8); }

  // A head's pixels lie far apart in the value, and crowd a few of the cache's sets. That is worth a copy if they are
  // read this often, unless a sample's value fits in L1.
  bool crowded() const { return heads > 1 && queries * taps >= 2 * pixels && heads * pixels * depth > 8192; }
};

template <class T>
class Block {
 public:
  explicit Block(const Problem& problem)
      : problem(problem),
        capacity(round_up(problem.run * problem.taps, kLanes<T>)),
        storage_(7 * capacity + problem.run * problem.depth),
        taps_(capacity) {
    for (const Level& level : problem.levels) {
      fill(heights_, level, level.height);
      fill(widths_, level, level.width);
      fill(bottoms_, level, level.height);
    }
  }

  // From now on, taps reach only this one of the bands of each level's rows.
  void cut(Index bands, Index band) {
    if (bands == bands_ && band == band_) return;
    bands_ = bands;
    band_ = band;
    for (const Level& level : problem.levels) {
      fill(tops_, level, rows(level).begin);
      fill(bottoms_, level, rows(level).end);
    }
  }
  Range rows(const Level& level) const { return piece(level.height, bands_, band_); }

  // Reads the block's taps, and queues the next block's.
  void select(Index index, const Tensor& per_query) {
    queries = next_piece(index, problem.queries, problem.run);
    head = peel(index, problem.heads);
    n = index;
    count = queries.size() * problem.taps;
    const Tensor& pairs = problem.locations;
    const Index width = 2 * problem.taps;
    lookahead.restart(queries.size());
    if (pairs.strides[4] == 1 && (pairs.strides[3] == 2 || problem.taps == 1)) {
      pairs.read(tile(pairs, width, 1), locations, width);
      lookahead.add(pairs, next(tile(pairs, width, 1)));
    } else {
      for (Index i = 0; i < queries.size(); ++i) {
        const Tile one{pairs.at(n, queries.begin + i, head), problem.taps, pairs.strides[3], 2, pairs.strides[4]};
        pairs.read(one, locations + i * width, 2);
      }
    }
    const Tile shares = tile(problem.weights, problem.taps, problem.weights.strides[3]);
    problem.weights.read(shares, weights, problem.taps);
    lookahead.add(problem.weights, next(shares));
    lookahead.add(per_query, next(features_in(per_query)));
  }

  // The block's part of a tensor (N, Q, M, ...), and of one (N, Q, M * D).
  Tile tile(const Tensor& tensor, Index columns, Index stride) const {
    return {tensor.at(n, queries.begin, head), queries.size(), tensor.strides[1], columns, stride};
  }
  Tile features_in(const Tensor& tensor) const {
    const Index origin = tensor.at(n, queries.begin, head * problem.depth);
    return {origin, queries.size(), tensor.strides[1], problem.depth, tensor.strides[2]};
  }

  // The head's share of a map from `by_head`: whole, as one column; and on each level.
  template <class U>
  Map<U> column(const Tensor& map) const {
    return {static_cast<U*>(map.data) + map.at(n, head), map.strides[2], map.strides[2], {0, problem.pixels}, {0, 1}};
  }
  template <class U>
  void set_maps(const Tensor& map, std::vector<Map<U>>& maps) const {
    const Index stride = map.strides[2];
    maps.clear();
    maps.reserve(problem.levels.size());
    for (const Level& level : problem.levels) {
      maps.emplace_back(column<U>(map).data + level.start * stride, level.width * stride, stride, rows(level),
                        Range{0, level.width});
    }
  }

  bilinear::Taps<T> taps() const { return taps_.view(); }

  // Calls body(tap, ys, xs, heights, widths) for each vector of taps. `ys.first` counts pixels, not rows.
  template <class F>
  ACCELOPS_INLINE void locate(F body) const {
    const T *pairs = locations, *heights = heights_, *widths = widths_, *tops = tops_, *bottoms = bottoms_;
    for (Index tap = 0, end = count; tap < end; tap += kLanes<T>) {
      const auto xy = unzip(load(pairs + 2 * tap), load(pairs + 2 * tap + kLanes<T>));
      const Vec<T> height = load(heights + tap), width = load(widths + tap), zero{};
      const bilinear::Window<T> y_window(load(tops + tap), load(bottoms + tap)), x_window(zero, width);
      Cells<T> ys = y_window.locate(zero, opaque(xy[1] * height) - T(0.5));
      ys.first *= __builtin_convertvector(width, IntVec<T>);
      body(tap, ys, x_window.locate(zero, opaque(xy[0] * width) - T(0.5)), height, width);
    }
  }

  // `Marked` also notes which corners each tap reads.
  template <bool Marked, class U>
  ACCELOPS_NOINLINE void weigh(const Map<U> column) {
    const bilinear::Taps<T> placed = taps();
    const T* shares = weights;
    locate([&](Index tap, const Cells<T>& ys, const Cells<T>& xs, auto...) ACCELOPS_LAMBDA {
      placed.place(tap, ys, xs, column);
      placed.weigh(tap, ys, xs, load(shares + tap));
      if (Marked) placed.mark(tap, ys, xs);
    });
  }

  // Calls body(width, channel, each_level, the features) for each query and run of channels. each_level(body) calls
  // body(map, taps).
  template <class U, class F>
  ACCELOPS_INLINE void each_unit(const std::vector<Map<U>>& maps, F body) {
    const Index depth = problem.depth, taps = problem.taps, levels = maps.size();
    const Level* level = problem.levels.data();
    const Map<U>* map = maps.data();
    each_width<bilinear::Channels, T, 4>(depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      T* unit = features + channel;
      for (Index first = 0; first < count; first += taps) {
        lookahead.step();
        const auto each_level = [&](auto visit) ACCELOPS_LAMBDA {
          for (Index i = 0; i < levels; ++i)
            visit(map[i], Range{first + level[i].taps.begin, first + level[i].taps.end});
        };
        body(width, channel, each_level, unit);
        unit += depth;
      }
    });
  }

  bool finite() const { return all_finite(features, queries.size() * problem.depth); }

  const Problem& problem;
  const Index capacity;

 private:
  Buffer<T> storage_;  // One allocation holds all the arrays, since each costs a tiny call dearly.

 public:
  T *const locations = storage_, *const weights = storage_ + 2 * capacity, *const features = storage_ + 7 * capacity;
  Lookahead lookahead;
  Range queries{};
  Index n = 0, head = 0, count = 0;  // the block's sample, head and number of taps

 private:
  // Sets the value of each of a level's taps.
  void fill(T* values, const Level& level, T value) const {
    for (Index first = level.taps.begin; first < capacity; first += problem.taps)
      std::fill_n(values + first, std::min(level.taps.size(), capacity - first), value);
  }

  static Tile next(Tile tile) {
    tile.origin += tile.rows * tile.row_stride;
    return tile;
  }

  bilinear::TapBuffer<T> taps_;
  T *const heights_ = storage_ + 3 * capacity, *const widths_ = storage_ + 4 * capacity;  // of each tap's level
  T *const tops_ = storage_ + 5 * capacity, *const bottoms_ = storage_ + 6 * capacity;    // of its band
  Index bands_ = 1, band_ = 0;
};

}  // namespace accelops::ms_deform_attn
