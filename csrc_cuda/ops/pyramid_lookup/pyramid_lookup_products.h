// The output, and the gradient of `coords`: both blend the products of each pixel with the cells of its window.
//
// Each of a block's two teams has the tile's queries in its registers, with the channels spread over its lanes. The
// teams take the listed cells in turn, straight from global memory. Shuffles leave each pixel's product with the lanes
// of that pixel, which keep it in shared memory if the cell is in its window. So a NaN goes to no other.
#pragma once

#include "pyramid_lookup_cells.h"

namespace accelops::pyramid_lookup {

template <class V>
struct Products {
  using S = typename V::Sum;
  using Channels = Slice<V, V::kWidth == 1 ? 16 / sizeof(S) : 2, kTeam>;
  static constexpr int kThreads = kBlockThreads, kBlocks = 4;

  struct Shared {
    Panes<S> panes;
    Entries<256> list;
  };

  Problem<S> problem;
  Levels<S> levels;
  Tiles tiles;

  static DEVICE Shared& memory() { return *shared<Shared>(); }

  // A lane has pixel `own_pixel() ^ i` as its i'th. The sums that it gives away and those that it keeps are then in the
  // same registers in every lane.
  template <int N>
  static DEVICE S own_total(const Array<S, N>& sums) {
    if constexpr (N == 1) {
      return sums[0] + shuffle_xor(sums[0], 1);
    } else {
      Array<S, N / 2> kept;
      UNROLLED(i, N / 2) kept[i] = sums[i] + shuffle_xor(sums[i + N / 2], N);
      return own_total(kept);
    }
  }

  // Fills the panes in shared memory. Cells outside the level are zero.
  DEVICE void multiply(Index n, Point corner, const Pane& pane, Point start) const {
    Shared& tile = memory();
#pragma unroll 1
    for (int cell = own_part(); cell < kPaneCells * kPaneCells; cell += kParts) tile.panes.own({0, cell}) = 0;
    S* const level = (pane.level ? levels.coarse : levels.fine) + problem.level_start(n, pane.level);
#pragma unroll 1
    for (int slab = 0; slab < problem.channels; slab += Channels::kSlab) {
      const Channels slice = Channels::of(slab, problem.channels);
      const bool fills_slab = slab + Channels::kSlab / 2 < problem.channels;
      Array<typename Channels::Values, kPixels> queries;
      S* const first = problem.queries + problem.query(n, corner) + slice.first;
      UNROLLED(i, kPixels) {
        const Point step = pixel_of({0, 0}, afresh(own_pixel()) ^ i);
        const bool inside = within({corner.y + step.y, corner.x + step.x}, problem.size);
        queries[i] = slice.load_if(first + Index(step.y * problem.size.x + step.x) * problem.channels, inside);
      }
      each_stretch(tile.list, start, pane.cells(), problem.size_of(pane.level), problem.channels, [&](int count) {
        each_entry(tile.list, count, threadIdx.x / kTeam, kTeams, slice, level, [&](int entry, const auto& channels) {
          constexpr int kHalf = Channels::kCount / 2;
          Array<S, kPixels> sums{};
          const auto add_half = [&](int from) {
            UNROLLED(k, kHalf)
              UNROLLED(i, kPixels) add_product(sums[i], queries[i][from + k], channels[from + k]);
          };
          add_half(0);
          if (fills_slab) add_half(kHalf);
          const S product = own_total(sums);
          const Point cell = tile.list.cells[lesser(entry, count - 1)];
          const Point own{cell.y - start.y, cell.x - start.x};
          if (entry < count && threadIdx.x % 2 == 0 && within(own, pane.cells())) tile.panes.own(own) += product;
        });
      });
    }
  }

  // Calls body(element of the output, sample) for the thread's columns of its pixel's pane.
  template <class Body>
  DEVICE void blend(Index n, Point pixel, const Pane& pane, Array<S, 2> y, Array<S, 2> x, Body body) const {
    Panes<S>& panes = memory().panes;
    const S left = x[0] * problem.scale, right = x[1] * problem.scale;
#pragma unroll 1
    for (int column = own_part(); column < pane.samples.x; column += kParts) {
      const auto along = [&](int row) {
        S sum = left * panes.own({row, column});
        add_product(sum, right, panes.own({row, column + 1}));
        return sum;
      };
      Index element = problem.plane(n, pane.level, {pane.first.y, pane.first.x + column}) + problem.place(pixel);
      S above = along(0);
#pragma unroll 3
      for (int row = 0; row < pane.samples.y; ++row) {
        S sample = y[0] * above;
        above = along(row + 1);
        add_product(sample, y[1], above);
        body(element, sample);
        element += problem.area();
      }
    }
  }
};

// A block has one pane of one level.
template <class V>
struct LookUp : Products<V> {
  using S = typename V::Sum;
  Count level_count, panes_across;
  S* output;

  DEVICE void operator()(Index task) const {
    const int level = int(level_count.peel(task));
    const int column = int(panes_across.peel(task));
    const Pane pane = this->problem.pane(level, int(panes_across.peel(task)), column);
    const Point corner = this->tiles.peel(task);
    const Point pixel = pixel_of(corner, own_pixel());
    const Index n = task;
    const bool inside = within(pixel, this->problem.size);
    const Window<S> window = this->problem.window(n, this->problem.place(pixel), inside, level);
    this->multiply(n, corner, pane, window.start_of(pane));
    if (!inside) return;
    const LookUp& kernel = reread(*this);
    kernel.blend(n, pixel, pane, window.y, window.x, [&](Index element, S sample) { kernel.output[element] = sample; });
  }
};

// A block sums over all levels and panes.
template <class V>
struct CoordsGradient : Products<V> {
  using S = typename V::Sum;
  S *grad, *grad_coords;

  DEVICE void operator()(Index task) const {
    const Point corner = this->tiles.peel(task);
    const Point pixel = pixel_of(corner, own_pixel());
    const Index n = task;
    const bool inside = within(pixel, this->problem.size);
    Array<S, 2> sums{};
#pragma unroll 1
    for (int level = 0; level < this->problem.levels; ++level) {
      this->problem.each_pane(level, [&](const Pane& pane) {
        const CoordsGradient& before = reread(*this);
        const Window<S> window = before.problem.window(n, before.problem.place(pixel), inside, level);
        before.multiply(n, corner, pane, window.start_of(pane));
        const CoordsGradient& after = reread(*this);
        const S shrink = S(1) / S(1 << level);
        const Array<S, 2> slopes{-shrink, shrink};
        UNROLLED(axis, 2) {
          const auto add = [&](Index element, S slope) {
            add_product(sums[axis], read_only(after.grad + element), slope);
          };
          if (window.reads()) after.blend(n, pixel, pane, axis ? slopes : window.y, axis ? window.x : slopes, add);
        }
        __syncthreads();  // The next pane starts by clearing these.
      });
    }
    reread(*this).store(n, pixel, inside, sums);
  }

  DEVICE void store(Index n, Point pixel, bool inside, Array<S, 2> sums) const {
    Panes<S>& scratch = this->memory().panes;
    UNROLLED(axis, 2) scratch.own({axis, own_part()}) = sums[axis];
    __syncthreads();
    if (const int axis = own_part(); axis < 2 && inside) {
      S total = 0;
      UNROLLED(part, kParts) total += scratch.own({axis, part});
      grad_coords[(2 * n + axis) * this->problem.area() + this->problem.place(pixel)] = total;
    }
  }
};

}  // namespace accelops::pyramid_lookup
