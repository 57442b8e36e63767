// The gradients of the queries and of the pyramid.
//
// A block has 4 by 4 pixels or cells, and a slab of channels that is spread over its threads, so every sum stays in one
// thread's registers. It walks a list of the cells or pixels that meet its own, with 16 weights for each in shared
// memory. A pair that does not meet is skipped rather than multiplied by zero, which would let a NaN through.
#pragma once

#include "pyramid_lookup_cells.h"

namespace accelops::pyramid_lookup {

// Such a pair has the weight -0, and adding +0 keeps that from every other.
template <class S>
DEVICE S weight_if(bool meets, S weight) {
  return meets ? weight + S(0) : -S(0);
}
DEVICE bool meets(float weight) { return __float_as_uint(weight) != 0x80000000u; }
DEVICE bool meets(double weight) { return weight != 0 || __double2hiint(weight) == 0; }

template <class V>
using Slab = Slice<V, 16 / V::kBytes, kBlockThreads>;

template <class S>
struct WeightedList {
  S weights[kBlockThreads][kPixels];
  Entries<kBlockThreads> entries;

  // Calls body(i, weight) for each of the block's own that meets the entry.
  template <class Body>
  DEVICE void each_meeting(int entry, Body body) const {
    UNROLLED(span, kPixels / kSpan<S>) {
      const auto some = load_tile<kSpan<S>>(weights[entry] + span * kSpan<S>);
      UNROLLED(i, kSpan<S>) {
        if (meets(some[i])) body(span * kSpan<S> + i, some[i]);
      }
    }
  }
};

// The transpose of the blend: the gradients of `Rows` cells in a column of a window, from its row `first.y` down. Only
// the samples of the pane count.
template <int Rows, class S>
DEVICE Array<S, Rows> spread(const Problem<S>& problem, S* grad, const Window<S>& window, const Pane& pane,
                             Point first) {
  const auto column = [&](int x) {
    const Vectors<S, 1> top{grad + problem.plane(0, pane.level, {pane.first.y + first.y - 1, pane.first.x + x})};
    const int end = window.reads() && accelops::within(x, pane.samples.x) ? pane.samples.y - first.y + 1 : 0;
    return load_rows<Rows + 1>(top, problem.area(), 1 - first.y, afresh(end));
  };
  const auto left = column(first.x - 1), right = column(first.x);
  const auto along = [&](int row) {
    S sum = window.x[1] * left[row][0];
    add_product(sum, window.x[0], right[row][0]);
    return sum * problem.scale;
  };
  Array<S, Rows> cells;
  UNROLLED(row, Rows) {
    cells[row] = window.y[1] * along(row);
    add_product(cells[row], window.y[0], along(row + 1));
  }
  return cells;
}

// Writes the sums of the tile at `corner` to a map of this size.
template <class Slice>
DEVICE void store_sums(typename Slice::S* map, Point size, Point corner, Slice slice,
                       const Array<typename Slice::Values, kPixels>& sums) {
  UNROLLED(i, kPixels) {
    const Point own = pixel_of(corner, i);
    if (within(own, size)) slice.store(map + slice.first + (Index(own.y) * size.x + own.x) * slice.channels, sums[i]);
  }
}

// A block owns a tile of the queries' gradient. It adds to each listed cell's gradient once, atomically.
template <class V>
struct TileGradients {
  using S = typename V::Sum;
  using Channels = Slab<V>;
  using Tile = Array<typename Channels::Values, kPixels>;
  static constexpr int kThreads = kBlockThreads, kBlocks = 4;

  struct Shared {
    Panes<S> panes;
    WeightedList<S> list;
  };

  Problem<S> problem;
  Levels<S> levels, grad_levels;
  Tiles tiles;
  Count slabs;
  S *grad, *grad_queries;

  DEVICE void operator()(Index task) const {
    const Channels slice = Channels::of(int(slabs.peel(task)) * Channels::kSlab, problem.channels);
    const Point corner = tiles.peel(task);
    const Index n = task;
    Tile queries, sums{};
    UNROLLED(i, kPixels) {
      const Point pixel = pixel_of({afresh(corner.y), afresh(corner.x)}, i);
      queries[i] = slice.load_if(problem.queries + problem.query(n, pixel) + slice.first, within(pixel, problem.size));
    }
#pragma unroll 1
    for (int level = 0; level < problem.levels; ++level) {
      problem.each_pane(level, [&](const Pane& pane) {
        const Point start = reread(*this).spread_pane(n, pixel_of(corner, own_pixel()), pane);
        reread(*this).walk(n, pane, start, slice, queries, sums);
      });
    }
    const TileGradients& kernel = reread(*this);
    if (!kernel.grad_queries) return;
    store_sums(kernel.grad_queries + kernel.problem.query(n, {0, 0}), kernel.problem.size, corner, slice, sums);
  }

  // Fills the panes in shared memory with their cells' gradients, and gives the start of the pixel's own.
  DEVICE Point spread_pane(Index n, Point pixel, const Pane& pane) const {
    constexpr int kRows = kPaneCells / 2;
    const Window<S> window = problem.window(n, problem.place(pixel), within(pixel, problem.size), pane.level);
    S* const own = grad + problem.plane(n, 0, {0, 0}) + problem.place(pixel);
#pragma unroll 1
    for (int piece = own_part(); piece < 2 * kPaneCells; piece += kParts) {
      const Point first{piece / kPaneCells * kRows, piece % kPaneCells};
      const auto cells = spread<kRows>(problem, own, window, pane, first);
      UNROLLED(row, kRows) shared<Shared>()->panes.own({first.y + row, first.x}) = cells[row];
    }
    return window.start_of(pane);
  }

  DEVICE void walk(Index n, const Pane& pane, Point start, Channels slice, const Tile& queries, Tile& sums) const {
    Shared& tile = *shared<Shared>();
    auto& entries = tile.list.entries;
    const Index level_start = problem.level_start(n, pane.level);
    S* const level = (pane.level ? levels.coarse : levels.fine) + level_start;
    S* const grad_level = pane.level ? grad_levels.coarse : grad_levels.fine;
    each_stretch(entries, start, pane.cells(), problem.size_of(pane.level), problem.channels, [&](int count) {
#pragma unroll 1
      for (int entry = own_part(); entry < count; entry += kParts) {
        const Point cell = entries.cells[entry], own{cell.y - start.y, cell.x - start.x};
        const bool reads = within(own, pane.cells());
        tile.list.weights[entry][own_pixel()] = weight_if(reads, reads ? tile.panes.own(own) : 0);
      }
      __syncthreads();
      each_entry(entries, count, 0, 1, slice, level, [&](int entry, const auto& channels) {
        typename Channels::Values of_cell{};
        tile.list.each_meeting(entry, [&](int pixel, S weight) {
          UNROLLED(k, Channels::kCount) add_product(sums[pixel][k], weight, channels[k]);
          UNROLLED(k, Channels::kCount) add_product(of_cell[k], weight, queries[pixel][k]);
        });
        if (grad_level) slice.add_to(grad_level + (level_start + slice.first) + entries.elements[entry], of_cell);
      });
    });
  }
};

// One level's gradient with the same bits on every run. A block owns a tile of its cells, looks through all the
// sample's pixels in order, and lists those whose windows reach it.
template <class V>
struct GatherLevel {
  using S = typename V::Sum;
  using Channels = Slab<V>;
  static constexpr int kThreads = kBlockThreads, kBlocks = hardware::kTakesMoreRegisters ? 6 : 8;
  using Shared = WeightedList<S>;

  Problem<S> problem;
  Tiles tiles;
  Count slabs;
  int level;
  S *grad, *grad_level;

  DEVICE void operator()(Index task) const {
    const Channels slice = Channels::of(int(slabs.peel(task)) * Channels::kSlab, problem.channels);
    const Point corner = tiles.peel(task);
    const Index n = task;
    Shared& list = *shared<Shared>();
    Array<typename Channels::Values, kPixels> sums{};
#pragma unroll 1
    for (Index first = 0; first < problem.area(); first += kThreads) {
      const int count = reread(*this).list_readers(n, first + threadIdx.x, corner);
      if (!count) continue;
      each_entry(list.entries, count, 0, 1, slice, problem.queries, [&](int entry, const auto& query) {
        list.each_meeting(entry, [&](int cell, S weight) {
          UNROLLED(k, Channels::kCount) add_product(sums[cell][k], weight, query[k]);
        });
      });
    }
    const GatherLevel& kernel = reread(*this);
    S* const map = kernel.grad_level + kernel.problem.level_start(n, level);
    store_sums(map, kernel.problem.size_of(level), corner, slice, sums);
  }

  // Each thread lists one pixel, if it reads the tile. The result is their number.
  DEVICE int list_readers(Index n, Index place, Point corner) const {
    const Window<S> window = problem.window(n, place, place < problem.area(), level);
    const Pane whole{level, {0, 0}, {problem.side(), problem.side()}};
    const Point own{corner.y - window.start.y, corner.x - window.start.x}, cells = whole.cells();
    const bool reads = within({own.y + kTile - 1, own.x + kTile - 1}, {cells.y + kTile - 1, cells.x + kTile - 1});
    if (!__syncthreads_or(reads)) return 0;
    Shared& list = *shared<Shared>();
    const Rank rank = list.entries.rank(reads);
    if (reads) {
      list.entries.elements[rank.before] = (n * problem.area() + place) * problem.channels;
      S* const of_pixel = grad + problem.plane(n, 0, {0, 0}) + place;
#pragma unroll 1
      for (int x = 0; x < kTile; ++x) {
        const auto column = spread<kTile>(problem, of_pixel, window, whole, {own.y, own.x + x});
        UNROLLED(y, kTile) {
          list.weights[rank.before][y * kTile + x] = weight_if(within({own.y + y, own.x + x}, cells), column[y]);
        }
      }
    }
    __syncthreads();
    return rank.total;
  }
};

}  // namespace accelops::pyramid_lookup
