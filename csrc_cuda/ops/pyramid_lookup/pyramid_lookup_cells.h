// Which cells of a level a tile of pixels reads.
//
// A pixel of a level is a cell here, and a window is the square of cells that one pixel's samples read. A block has 4
// by 4 pixels, and four threads for each. It lists the union of their windows, so that it loads a cell once however
// many of them read it, and never one that none reads. A window of more than 9 by 9 samples is cut into panes.
#pragma once

#include "ops/pyramid_lookup/pyramid.h"
#include "point.h"

namespace accelops::pyramid_lookup {

constexpr int kTile = 4, kPixels = kTile * kTile;  // Their 8 channels each fill half of a thread's registers.
constexpr int kTeam = kNarrowestWarp, kTeams = 2, kBlockThreads = kTeams * kTeam;
constexpr int kParts = kBlockThreads / kPixels;
constexpr int kPane = 9, kPaneCells = kPane + 1;  // RAFT's radius of 4 takes one.

// A thread's pixel of the tile, and its place among that pixel's threads.
DEVICE int own_pixel() { return threadIdx.x % kTeam / 2; }
DEVICE int own_part() { return threadIdx.x / kTeam * 2 + threadIdx.x % 2; }

DEVICE Point pixel_of(Point corner, int pixel) { return {corner.y + pixel / kTile, corner.x + pixel % kTile}; }
DEVICE bool within(Point point, Point size) {
  return accelops::within(point.y, size.y) && accelops::within(point.x, size.x);
}

struct Pane {
  int level;
  Point first, samples;

  DEVICE Point cells() const { return {samples.y + 1, samples.x + 1}; }
};

template <class S>
struct Window {
  static constexpr int kNowhere = -(1 << 28);
  Point start;       // its first cell
  Array<S, 2> y, x;  // the weights of the cells before and after each sample

  DEVICE bool reads() const { return start.y != kNowhere; }
  DEVICE Point start_of(const Pane& pane) const { return {start.y + pane.first.y, start.x + pane.first.x}; }
};

template <class S>
struct Levels {
  S *fine, *coarse;
};

template <class S>
struct Problem {
  S *queries, *coords;
  Point size, fine_size;
  Index coarse_pixels;
  int channels, levels, radius;
  S scale;

  explicit Problem(const Inputs& inputs)
      : queries(static_cast<S*>(inputs.queries.data)),
        coords(static_cast<S*>(inputs.coords.data)),
        size{int(inputs.queries.shape[1]), int(inputs.queries.shape[2])},
        fine_size{int(inputs.fine.shape[1]), int(inputs.fine.shape[2])},
        coarse_pixels(pixels_before(int(inputs.num_levels), fine_size.y, fine_size.x)),
        channels(int(inputs.queries.shape[3])),
        levels(int(inputs.num_levels)),
        radius(int(inputs.radius)),
        scale(S(inputs.scale)) {
    check_dtypes<S>(inputs);
    if (inputs.queries.shape[3] > kMostSide) throw Failure{"the maps have more than 2^30 channels; split them"};
  }

  ANYWHERE int side() const { return 2 * radius + 1; }
  ANYWHERE int panes_across() const { return (side() + kPane - 1) / kPane; }
  ANYWHERE Point size_of(int level) const { return {fine_size.y >> level, fine_size.x >> level}; }
  DEVICE Index area() const { return Index(size.y) * size.x; }
  DEVICE Index place(Point pixel) const { return Index(pixel.y) * size.x + pixel.x; }
  DEVICE Index query(Index n, Point pixel) const { return (n * area() + place(pixel)) * channels; }

  DEVICE Pane pane(int level, int row, int column) const {
    const Point first{row * kPane, column * kPane};
    return {level, first, {lesser(kPane, side() - first.y), lesser(kPane, side() - first.x)}};
  }

  template <class Body>
  DEVICE void each_pane(int level, Body body) const {
#pragma unroll 1
    for (int row = 0; row * kPane < side(); ++row) {
#pragma unroll 1
      for (int column = 0; column * kPane < side(); ++column) body(pane(level, row, column));
    }
  }

  // Where a sample's level starts in `fine` or in `coarse`.
  DEVICE Index level_start(Index n, int level) const {
    if (level == 0) return n * fine_size.y * fine_size.x * channels;
    return (n * coarse_pixels + pixels_before(level, fine_size.y, fine_size.x)) * channels;
  }

  // Where the plane of one of a window's samples starts in the output. The shift along x is the slow index.
  DEVICE Index plane(Index n, int level, Point sample) const {
    return (n * (levels * side() * side()) + ((level * side() + sample.x) * side() + sample.y)) * area();
  }

  DEVICE Window<S> window(Index n, Index place, bool inside, int level) const {
    const Vectors<S, 1> centre{coords + (2 * n * area() + place)};
    const S shrink = S(1) / S(1 << level);
    const S x = centre.load_if(inside)[0] * shrink, y = (centre + area()).load_if(inside)[0] * shrink;
    const auto reaches = [&](S position, int cells) { return position >= -radius - 1 && position < cells + radius; };
    const Point cells = size_of(level);
    const bool along_y = reaches(y, cells.y), along_x = reaches(x, cells.x);
    if (!inside || !along_y || !along_x) return {{Window<S>::kNowhere, 0}, {}, {}};
    const S top = floor(y), left = floor(x);
    return {{int(top) - radius, int(left) - radius}, {(top + 1) - y, y - top}, {(left + 1) - x, x - left}};
  }
};

// Finds a block's tile in a map.
struct Tiles {
  Count across, down;

  explicit Tiles(Point size) : across(ceil_div(size.x, kTile)), down(ceil_div(size.y, kTile)) {}

  Index count() const { return across * down; }

  DEVICE Point peel(Index& task) const {
    const int x = int(across.peel(task)) * kTile;
    return {int(down.peel(task)) * kTile, x};
  }
};

// A thread's share of a slab of channels, which `Lanes` threads cover with `Loads` accesses of V each.
template <class V, int Loads, int Lanes>
struct Slice {
  using S = typename V::Sum;
  static constexpr int kLoads = Loads, kWidth = V::kWidth, kCount = Loads * kWidth, kStep = Lanes * kWidth;
  static constexpr int kSlab = Loads * kStep;
  using Values = Array<S, kCount>;

  int first, channels;

  static DEVICE Slice of(int slab, int channels) { return {slab + int(threadIdx.x % Lanes) * kWidth, channels}; }

  DEVICE bool has(int load) const { return first + load * kStep < channels; }

  // These take the address of the thread's `first` channel.
  DEVICE Values load_if(S* own, bool inside) const {
    Values values;
    UNROLLED(k, Loads) {
      const auto bits = V{own + k * kStep}.load_if(inside && has(k));
      UNROLLED(i, kWidth) values[k * kWidth + i] = bits[i];
    }
    return values;
  }

  DEVICE void store(S* own, const Values& values) const {
    each_part(values, [&](int offset, const auto& part) { V{own + offset}.store(part); });
  }

  DEVICE void add_to(S* own, const Values& values) const {
    each_part(values, [&](int offset, const auto& part) { add_atomically(own + offset, part.at); });
  }

  template <class Body>
  DEVICE void each_part(const Values& values, Body body) const {
    UNROLLED(k, Loads) {
      typename V::Values part;
      UNROLLED(i, kWidth) part[i] = values[k * kWidth + i];
      if (has(k)) body(k * kStep, part);
    }
  }
};

struct Rank {
  int before, total;
};

// In shared memory: a stretch of a list, with where each entry's channels start.
template <int Length>
struct Entries {
  static constexpr int kLength = Length;
  Index elements[Length];
  alignas(8) Point cells[Length];
  int totals[kTeams];

  // Sums the counts of the threads before this one, and of all. It starts with a barrier.
  DEVICE Rank rank(int count) {
    const int lane = threadIdx.x % kTeam, team = threadIdx.x / kTeam;
    int sum = count;
    UNROLLED(step, 5) {
      const int earlier = shuffle(sum, greater(lane - (1 << step), 0), kTeam);
      sum += lane >> step ? earlier : 0;
    }
    __syncthreads();
    if (lane == kTeam - 1) totals[team] = sum;
    __syncthreads();
    const int first = totals[0];
    return {sum - count + team * first, first + totals[1]};
  }
};

// A thread answers for three rows of its pixel's pane, with a bit for each cell.
struct Strip {
  static constexpr int kRows = 3;
  static_assert(kParts * kRows >= kPaneCells && kRows * kPaneCells < 32);
  Point start;

  static DEVICE unsigned run(int begin, int end, int most, int bits_each) {
    const auto below = [&](int edge) { return (1u << lesser(greater(edge, 0), most) * bits_each) - 1; };
    return below(end) - below(begin);
  }

  DEVICE unsigned cells_in(Point corner, Point size) const {
    constexpr unsigned kEachRow = 1 | 1 << kPaneCells | 1 << 2 * kPaneCells;
    const int top = corner.y - start.y, left = corner.x - start.x;
    return run(left, left + size.x, kPaneCells, 1) * kEachRow & run(top, top + size.y, kRows, kPaneCells);
  }
};

// Calls body(count) for each stretch of the list of cells that the tile's panes cover. A cell is listed by the first
// pixel that reads it. Every thread calls this, with the `start` of its own pixel's pane.
template <class List, class Body>
DEVICE void each_stretch(List& list, Point start, Point cells, Point level_size, int channels, Body body) {
  const Strip strip{{start.y + own_part() * Strip::kRows, start.x}};
  unsigned own = strip.cells_in(start, cells) & strip.cells_in({0, 0}, level_size);
#pragma unroll 1
  for (int pixel = 0; pixel < kPixels - 1; ++pixel) {
    const Point other{shuffle(start.y, 2 * pixel, kTeam), shuffle(start.x, 2 * pixel, kTeam)};
    if (pixel < own_pixel()) own &= ~strip.cells_in(other, cells);
  }
  const Rank rank = list.rank(__popc(own));
  int next = rank.before;
#pragma unroll 1
  for (int remaining = rank.total; remaining > 0; remaining -= List::kLength) {
#pragma unroll 1
    for (; own && next < List::kLength; own &= own - 1) {
      const unsigned bit = __ffs(own) - 1;
      const Point cell{strip.start.y + int(bit / kPaneCells), strip.start.x + int(bit % kPaneCells)};
      list.cells[next] = cell;
      list.elements[next++] = (Index(cell.y) * level_size.x + cell.x) * channels;
    }
    next -= List::kLength;
    __syncthreads();
    body(lesser(remaining, List::kLength));
    __syncthreads();  // The list, and whatever the body read, may now change.
  }
}

// Calls body(entry, channels) for the entries from `first` on, `step` apart, while the next two are being loaded. All
// threads take as many turns, so an entry may lie past the `count`; its channels are zero.
template <class Slice, class List, class Body>
DEVICE void each_entry(const List& list, int count, int first, int step, Slice slice, typename Slice::S* map,
                       Body body) {
  const auto load = [&](int entry) {
    return slice.load_if(map + slice.first + list.elements[lesser(entry, count - 1)], entry < count);
  };
  auto next = load(first), after_next = load(first + step);
#pragma unroll 3
  for (int turn = 0; turn < count; turn += step) {
    const auto channels = next;
    next = after_next;
    after_next = load(first + turn + 2 * step);
    body(first + turn, channels);
  }
}

// In shared memory: a value for each cell of each pixel's pane.
template <class S>
struct Panes {
  S values[kPaneCells * kPaneCells][kPixels];

  DEVICE S& own(Point cell) { return values[cell.y * kPaneCells + cell.x][own_pixel()]; }
};

}  // namespace accelops::pyramid_lookup
