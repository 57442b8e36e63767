// Splatting, a tile of targets at a time.
//
// A task adds the runs that reach its tile to a canvas in its cache. It takes them in the order of the map, so no
// result depends on the tiles or the threads. A run reaches at most four tiles for each pixel, so time is linear.
#pragma once

#include "softsplat_sources.h"

namespace accelops::softsplat {

// Each sample's targets, in tiles whose sides are powers of two.
struct Tiling {
  Index height, width, down, across;

  // The largest that have at most `area` pixels, and of which a sample has `wanted` if they need not be tiny for that.
  // They are about square, so that few runs are split between them.
  Tiling(Index map_height, Index map_width, Index area, Index wanted)
      : height(power_of_two(map_height, int(area))), width(power_of_two(map_width, int(area))) {
    constexpr Index kLeastArea = 8 * kRun;
    for (;;) {
      down = ceil_div(map_height, height);
      across = ceil_div(map_width, width);
      if (height * width <= (count() < wanted ? kLeastArea : area)) break;
      (width > greater(2 * height, kRun) ? width : height) /= 2;
    }
  }

  Index count() const { return down * across; }
};

// The runs that reach each tile.
//
// A sample's runs are cut into parts, and each part has a list for each tile. A run has a link in each list that holds
// it. There is room for four a pixel, of which a smooth flow touches very few.
template <class T>
class Bins {
  static constexpr Index kCanvasBytes = 512 * 1024;

 public:
  // For canvases of this depth, and `slabs` tasks to a tile.
  Bins(const Launch& launch, const Problem<T>& problem, Index depth, Index slabs)
      : problem(problem),
        tiling(problem.height, problem.width, kCanvasBytes / sizeof(T) / greater(depth, 4),
               ceil_div(4 * (launch.threads() - 1), problem.batch * slabs)),
        run_links_(lesser(4 * lesser(kRun, problem.width), tiling.count())),
        part_runs_(even_size(problem.runs, lesser(ceil_div(problem.batch * problem.runs, 4 * launch.threads()),
                                                  INT32_MAX / run_links_))),
        parts_(ceil_div(problem.runs, part_runs_)),
        part_words_(tiling.count() + part_runs_ * run_links_) {}

  const Problem<T>& problem;
  const Tiling tiling;

  Index tiles() const { return problem.batch * tiling.count(); }
  Index words() const { return problem.batch * parts_ * part_words_; }

  void fill(Launch& launch, int32_t* workspace) {
    words_ = workspace;
    launch.parallel(problem.batch * parts_, [&] { return [&](Index part) { fill_part(part); }; });
  }

  // Calls body(run) for each that reaches this tile of the batch.
  template <class F>
  ACCELOPS_INLINE void each_run(Index tile, F body) const {
    const Index n = tile / tiling.count();
    for (Index part = 0; part < parts_; ++part) {
      const int32_t *const heads = words_ + (n * parts_ + part) * part_words_, *const next = heads + tiling.count();
      for (int32_t link = heads[tile - n * tiling.count()]; link != kEnd; link = next[link]) {
        body(problem.run(n * problem.runs + part * part_runs_ + link % part_runs_));
      }
    }
  }

 private:
  // Any other link is its run's place in the part, plus `part_runs_` for each link that the run had before.
  static constexpr int32_t kEnd = -1;

  // It goes backwards, since a run joins a list at its head.
  void fill_part(Index part) const {
    int32_t *const heads = words_ + part * part_words_, *const next = heads + tiling.count();
    std::fill(heads, next, kEnd);
    const Range runs = next_piece(part, problem.runs, part_runs_);
    const Index first_run = part * problem.runs + runs.begin;
    for (Index place = runs.size() - 1; place >= 0; --place) {
      const Run run = problem.run(first_run + place);
      run.shifted(-1).prefetch(problem.flow, {0, 2});
      Index link = place;
      each_tile(run, [&](Index tile) {
        if (heads[tile] != kEnd && heads[tile] % part_runs_ == place) return;
        next[link] = std::exchange(heads[tile], int32_t(link));
        link += part_runs_;
      });
    }
  }

  // Calls body(tile) at least once for each of its sample's that the run reaches.
  template <class F>
  ACCELOPS_INLINE void each_tile(const Run& run, F body) const {
    const int y_bits = __builtin_ctzll(tiling.height), x_bits = __builtin_ctzll(tiling.width);
    const Int<T> across = tiling.across;
    // A cell's first tile, and a bit each for whether it reaches the one below and the one beside that; or -1.
    Int<T> keys[kRun];
    each_vector<false>(problem, run, [&](Index first, const Placed<T>& placed) ACCELOPS_LAMBDA {
      const IntVec<T> row = placed.ys.first >> y_bits, column = placed.xs.first >> x_bits;
      const IntVec<T> below = ((placed.ys.first + 1) >> y_bits != row) & placed.ys.read[1];
      const IntVec<T> beside = ((placed.xs.first + 1) >> x_bits != column) & placed.xs.read[1];
      store(keys + first, (row * across + column) << 2 | (below & 2) | (beside & 1) | ~placed.lands());
    });
    Int<T> key = -1;
    for (Index i = 0; i < run.xs.size(); ++i) {
      if (std::exchange(key, keys[i]) == keys[i] || keys[i] < 0) continue;
      for (int corner = 0; corner < 4; ++corner) {
        if ((key & corner) == corner) body((key >> 2) + corner / 2 * across + corner % 2);
      }
    }
  }

  const Index run_links_, part_runs_, parts_, part_words_;
  int32_t* words_ = nullptr;
};

// The values of a pixel on a canvas: one, or whole vectors of at least 16 bytes.
template <class T>
Index depth_for(Index channels) {
  return channels == 1 ? 1 : round_up(channels, std::max<Index>(power_of_two(channels, kLanes<T>), 16 / sizeof(T)));
}

// A thread's sums and totals for one tile. What a cell has outside the tile falls on a margin of one pixel.
template <class T>
class Canvases {
 public:
  Canvases(const Bins<T>& bins, Index most_depth)
      : bins_(bins),
        pitch_(bins.tiling.width + 2),
        sums_((bins.tiling.height + 2) * pitch_ * most_depth, Uncleared{}),
        totals_((bins.tiling.height + 2) * pitch_ + kLanes<T>),
        values_(kRun * most_depth) {}

  // Splats these channels of the input, if any, and the totals. With `dots`, which has four for each source, a corner's
  // share of a total is times its dot.
  void splat(Index tile, Range channels, const T* dots = nullptr) {
    n_ = tile;
    xs_ = next_piece(n_, bins_.problem.width, bins_.tiling.width);
    ys_ = next_piece(n_, bins_.problem.height, bins_.tiling.height);
    channels_ = channels;
    depth_ = depth_for<T>(channels.size());
    std::fill_n<T*>(sums_, (ys_.size() + 2) * pitch_ * depth_, 0);
    std::fill_n<T*>(totals_, (ys_.size() + 2) * pitch_, 0);
    bins_.each_run(tile, [&](const Run& run) { add(run, dots); });
  }

  // Calls body(place in a dense plane of the batch, total) for each target.
  template <class F>
  void each_total(F body) const {
    for (Index y = ys_.begin; y < ys_.end; ++y) {
      const Index first = bins_.problem.place({n_, y, xs_}), count = xs_.size();
      const T* const totals = totals_ + place_of(y, xs_.begin);
      for (Index i = 0; i < count; ++i) body(first + i, totals[i]);
    }
  }

  void write(const Tensor& output) {
    for (Index y = ys_.begin; y < ys_.end; ++y) {
      each_piece(xs_, kRun, [&](Range xs) {
        const Run run{n_, y, xs};
        const Index first = place_of(y, xs.begin);
        if (y + 1 < ys_.end) run.shifted(1).prefetch(output, channels_);
        if (bins_.problem.weighting.divides) divide(first, xs.size());
        run.write(output, channels_, sums_ + first * depth_, depth_);
      });
    }
  }

 private:
  Index place_of(Index y, Index x) const { return (y - ys_.begin + 1) * pitch_ + x - xs_.begin + 1; }

  Map<T> map_of(T* canvas, Index depth) const {
    return {canvas, pitch_ * depth, depth, {0, ys_.size() + 2}, {0, xs_.size() + 2}};
  }

  // Moves cells to the canvas. One that does not touch the tile then reads nothing.
  static ACCELOPS_INLINE void enter(bilinear::Cells<T>& cells, Range tile) {
    const IntVec<T> first = cells.first - Int<T>(tile.begin - 1);
    const IntVec<T> touches = (first >= 0) & (first <= Int<T>(tile.size()));
    cells.first = first & touches;
    for (IntVec<T>& read : cells.read) read &= touches;
  }

  // Calls body(tap, guarded) for those that read anything.
  template <class F>
  static ACCELOPS_INLINE void each_tap(const Taps<T>& taps, Range range, F body) {
    for (Index tap = range.begin; tap < range.end; ++tap) {
      with_guard(taps, tap, [&](auto guarded) ACCELOPS_LAMBDA {
        if (!guarded || taps.reads[tap]) body(tap, guarded);
      });
    }
  }

  template <bool Guarded>
  static ACCELOPS_INLINE void add_to_totals(const Corners<T>& totals, const Taps<T>& taps, Index tap, const T* dots) {
    totals.template each<Guarded>(taps, tap, 0, [&](int corner, auto total) ACCELOPS_LAMBDA {
      *total(0) += taps.weights[corner * kRun + tap] * (dots ? dots[4 * tap + corner] : 1);
    });
  }

  ACCELOPS_NOINLINE void add(const Run& run, const T* dots) {
    const Problem<T>& problem = bins_.problem;
    const Map<T> sums = map_of(sums_, depth_), totals = map_of(totals_, 1);
    run.shifted(1).prefetch(problem.flow, {0, 2});
    run.shifted(1).prefetch(problem.metric, {0, 1});
    RunTaps<T> taps;
    each_vector(problem, run, [&](Index first, Placed<T> placed) ACCELOPS_LAMBDA {
      enter(placed.ys, ys_);
      enter(placed.xs, xs_);
      taps.set(first, placed, sums, totals);
    });
    const Range hits = taps.trimmed(run.xs.size());
    if (depth_) return add_channels(run, hits, taps);

    const Corners<T> corners(totals, 0);
    const Taps<T> in_plane = taps.in_plane();
    const T* const own_dots = dots ? dots + 4 * problem.place(run) : nullptr;
    each_tap(in_plane, hits, [&](Index tap, auto guarded) ACCELOPS_LAMBDA {
      if (!own_dots) return add_to_totals<guarded>(corners, in_plane, tap, nullptr);
      prefetch(reinterpret_cast<uintptr_t>(own_dots) + 4 * (problem.width + tap) * sizeof(T));
      add_to_totals<guarded>(corners, in_plane, tap, own_dots);
    });
  }

  ACCELOPS_INLINE void add_channels(const Run& run, Range hits, RunTaps<T>& taps) {
    const Problem<T>& problem = bins_.problem;
    const Index depth = depth_;
    T* const values = values_;
    const Run part{run.n, run.y, {run.xs.begin + hits.begin, run.xs.begin + hits.end}};
    if (!hits.size()) return;
    part.read(problem.input, channels_, values + hits.begin * depth, depth);

    Lookahead lookahead;
    lookahead.restart(ceil_div(hits.size(), kPrefetchTaps));
    lookahead.add(problem.input, part.shifted(1).pixels_of(problem.input, channels_));
    const Corners<T> sums(map_of(sums_, depth), 0), totals(map_of(totals_, 1), 0);
    const Taps<T> in_map = taps.in_map(), in_plane = taps.in_plane();
    each_width<Channels, T, 4>(depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      const bool has_totals = problem.weighting.divides && !channel;
      each_piece(hits, kPrefetchTaps, [&](Range some) ACCELOPS_LAMBDA {
        lookahead.step();
        each_tap(in_map, some, [&](Index tap, auto guarded) ACCELOPS_LAMBDA {
          if (has_totals) add_to_totals<guarded>(totals, in_plane, tap, nullptr);
          width.template scatter<guarded>(sums, channel, in_map, tap, values + tap * depth + channel);
        });
      });
    });
  }

  // A divisor may be too small to have a reciprocal.
  void divide(Index first, Index count) {
    const Weighting<T> weighting = bins_.problem.weighting;
    const Index depth = depth_;
    alignas(kCacheLine) T divisors[kRun];
    for (Index i = 0; i < count; i += kLanes<T>) store(divisors + i, weighting.divisor(load(totals_ + first + i)));
    each_width<Channels, T, 1>(depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      using V = typename decltype(width)::V;
      T* const sums = sums_ + first * depth + channel;
      for (Index i = 0; i < count; ++i) store(sums + i * depth, load_as<V>(sums + i * depth) / divisors[i]);
    });
  }

  const Bins<T>& bins_;
  const Index pitch_;
  Buffer<T> sums_, totals_, values_;
  Index n_ = 0, depth_ = 0;
  Range ys_{}, xs_{}, channels_{};
};

}  // namespace accelops::softsplat
