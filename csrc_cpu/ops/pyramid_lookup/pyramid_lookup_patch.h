// Where a tile of pixels reads a level, and the bilinear blend between its cells and its samples.
//
// A tile has one pixel in each lane. A pixel of a level is a cell here, and a window is the square of cells that one
// pixel's samples read. A patch holds a vector for each cell of a rectangle, in which each lane has its window at an
// offset of its own. Where the flow is smooth, that rectangle is a piece of the level, and the lanes share its cells.
// Otherwise every offset is zero, and each lane has cells of its own.
//
// The blend masks each lane to its window, so a NaN goes to no other.
#pragma once

#include "launch.h"
#include "tensor.h"

namespace accelops::pyramid_lookup {

template <class T>
constexpr int kTileWidth = kLanes<T> >= 8 ? 4 : 2;
template <class T>
constexpr int kTileHeight = kLanes<T> / kTileWidth<T>;

// One sample's level, with adjacent channels.
template <class T>
struct Level {
  T* data;
  Index height, width, y_stride, x_stride;
  T shrink;  // This takes `coords` to its cells.
};

// The channels of a cell or of a pixel. In the patch, their element is at the sum of the two places.
template <class T>
struct Feature {
  T* channels;
  Index place;
};

template <class T>
struct Features {
  const Feature<T>* first;
  Index count;

  // A block that passes the end gets the last one again, and so writes the same result twice.
  const Feature<T>& operator[](Index i) const { return first[lesser(i, count - 1)]; }
  Features from(Index i) const { return {&(*this)[i], count - lesser(i, count - 1)}; }
};

// The lanes' windows along one axis.
template <class T>
struct Axis {
  IntVec<T> start, offset;  // in the level, and in the patch
  Vec<T> weights[2];        // of the cell before each sample, and of the one after it
  Index origin, extent;     // of the patch
};

template <class T>
class Patch {
 public:
  explicit Patch(Index radius)
      : radius_(radius),
        samples_(2 * radius + 1),
        side_(samples_ + 1),
        most_(side_ + kMostOffset),
        values_(most_ * most_ * kN, {}),
        halfway_(most_ * samples_ * kN, {}),
        cells_(most_ * most_, {}),
        readers_(2 * (most_ + 1), {}) {}

  // Places the windows on these rows of the level, and says whether any lies there. `coords` has the vectors x and y.
  bool place(const Level<T>& level, Range rows, const T* coords, bool may_share) {
    level_ = level;
    rows_ = rows;
    const Vec<T> x = load(coords) * level.shrink, y = load(coords + kN) * level.shrink;
    live_ = reaches(x, {0, level.width}) & reaches(y, rows);
    if (!any(live_)) return false;
    locate(x_, keep(live_, x));
    locate(y_, keep(live_, y));
    shared_ = may_share && greater(x_.extent, y_.extent) <= most_ && list_shared_cells();
    if (!shared_) {
      x_.offset = y_.offset = IntVec<T>{};
      x_.extent = y_.extent = side_;
    }
    return true;
  }

  T* values() const { return values_; }
  IntVec<T> live() const { return live_; }
  void clear() { std::fill_n(values(), y_.extent * x_.extent * kN, T{}); }

  // Calls together(cells) once, or else alone(lane, cells) for each lane that reads the level.
  template <class Together, class Alone>
  void each_list(Together together, Alone alone) {
    if (shared_) return together(Features<T>{cells_, count_});
    for (int lane = 0; lane < kN; ++lane) {
      if (!live_[lane]) continue;
      const Index top = y_.start[lane], left = x_.start[lane];
      list(top, left, [](Index, Index) { return true; });
      alone(lane, Features<T>{cells_, count_});
    }
  }

  // The samples of the patch, times `scale`, column by column. With a `slope` of 0 or 1, their derivatives by x or y.
  void blend(T* samples, T scale, int slope = -1) {
    const Vec<T> slopes[] = {Vec<T>{} - level_.shrink, Vec<T>{} + level_.shrink};
    const Index pitch = x_.extent;
    const Lines rows{halfway_, samples_, pitch, 1}, columns{halfway_, pitch, 1, pitch};
    filter(y_, slope == 1 ? slopes : y_.weights, 1, 1, {values_, y_.extent, pitch, 1}, rows, pitch);
    filter(x_, slope == 0 ? slopes : x_.weights, scale, 1, columns, {samples, samples_, samples_, 1}, samples_);
  }

  // The transpose of `blend`: it fills the patch from the samples' gradients.
  void spread(T* samples, T scale) {
    const Index pitch = x_.extent;
    const Lines rows{halfway_, samples_, pitch, 1}, columns{halfway_, pitch, 1, pitch};
    filter(x_, x_.weights, scale, -1, {samples, samples_, samples_, 1}, columns, samples_);
    filter(y_, y_.weights, 1, -1, rows, {values_, y_.extent, pitch, 1}, pitch);
  }

 private:
  static constexpr int kN = kLanes<T>;
  static constexpr Index kMostOffset = 32;  // Lanes on both sides of a moving object's edge can still share.
  // A lane on its own waits for the cache, so each of its multiply-adds takes as long as this many shared ones.
  static constexpr Index kCostAlone = std::max(2, ACCELOPS_VECTOR_BYTES / 16);

  struct Lines {  // of vectors
    T* first;
    Index count, apart, step;
  };

  // The lanes whose samples read the cells at one shift.
  struct Tap {
    IntVec<T> lanes;
    Vec<T> weight;
    Index shift;
  };

  static bool any(IntVec<T> mask) {
    const IntVec<T> none{};
    return std::memcmp(&mask, &none, sizeof mask);
  }

  IntVec<T> reaches(Vec<T> centre, Range cells) const {
    return (centre >= T(cells.begin - radius_ - 1)) & (centre < T(cells.end + radius_));
  }

  void locate(Axis<T>& axis, Vec<T> centre) const {
    const Vec<T> cell = round_down(centre);
    axis.weights[0] = (cell + 1) - centre;
    axis.weights[1] = centre - cell;
    axis.start = __builtin_convertvector(cell, IntVec<T>) - Int<T>(radius_);
    Int<T> least = INT32_MAX, most = INT32_MIN;
    for (int lane = 0; lane < kN; ++lane) {
      least = live_[lane] ? lesser(least, axis.start[lane]) : least;
      most = live_[lane] ? greater(most, axis.start[lane]) : most;
    }
    axis.offset = axis.start - least;
    axis.origin = least;
    axis.extent = most - least + side_;
  }

  // Each line of `to` is a sum over the taps of the lines of `from` that lie their shift further in this `direction`.
  ACCELOPS_NOINLINE void filter(const Axis<T>& axis, const Vec<T>* weights, T scale, int direction, Lines from,
                                Lines to, Index length) const {
    Tap taps[2 * kN];
    Tap* end = taps;
    for (Int<T> shift = 0; shift <= axis.extent - samples_; ++shift) {
      const IntVec<T> before = axis.offset == shift, after = axis.offset == shift - 1;
      const IntVec<T> lanes = live_ & (before | after);
      if (any(lanes)) *end++ = {lanes, (before ? weights[0] : weights[1]) * scale, shift * direction};
    }
    constexpr int kRun = 5;  // Two of these cover RAFT's samples.
    for (Index first = 0; first < length; first += kRun) {
      Index places[kRun];
      unroll<kRun>([&](int i) ACCELOPS_LAMBDA { places[i] = lesser(first + i, length - 1) * kN; });
      for (Index line = 0; line < to.count; ++line) {
        Vec<T> sums[kRun] = {};
        for (const Tap* tap = taps; tap < end; ++tap) {
          if (!within(line + tap->shift, from.count)) continue;
          const T* const terms = from.first + (line + tap->shift) * from.apart * kN;
          unroll<kRun>([&](int i) ACCELOPS_LAMBDA {
            sums[i] += tap->weight * keep(tap->lanes, load(terms + places[i] * from.step));
          });
        }
        T* const results = to.first + line * to.apart * kN;
        unroll<kRun>([&](int i) ACCELOPS_LAMBDA { store(results + places[i] * to.step, sums[i]); });
      }
    }
  }

  // A bit for each lane whose window has a row, or a column, of the patch.
  void find_readers(const Axis<T>& axis, uint32_t* readers) const {
    std::fill_n(readers, axis.extent + 1, 0);
    for (int lane = 0; lane < kN; ++lane) {
      if (!live_[lane]) continue;
      readers[axis.offset[lane]] ^= 1u << lane;
      readers[axis.offset[lane] + side_] ^= 1u << lane;
    }
    for (Index i = 1; i < axis.extent; ++i) readers[i] ^= readers[i - 1];
  }

  // Whether sharing them is the faster way.
  bool list_shared_cells() {
    uint32_t *const of_row = readers_, *const of_column = readers_ + most_ + 1;
    find_readers(y_, of_row);
    find_readers(x_, of_column);
    list(y_.origin, x_.origin, [&](Index row, Index column) { return of_row[row] & of_column[column]; });
    Index reads = 0;
    for (int lane = 0; lane < kN; ++lane) {
      const Range rows{y_.start[lane], y_.start[lane] + side_}, columns{x_.start[lane], x_.start[lane] + side_};
      if (live_[lane]) reads += rows.within(rows_).size() * columns.within({0, level_.width}).size();
    }
    return count_ * kN <= kCostAlone * reads;
  }

  // Lists the patch's cells that lie in the level and are read, if its first is at (top, left).
  template <class IsRead>
  void list(Index top, Index left, IsRead is_read) {
    const Range rows = rows_.within({top, top + y_.extent});
    const Range columns = Range{0, level_.width}.within({left, left + x_.extent});
    const Level<T> level = level_;
    const Index pitch = x_.extent;
    Feature<T>* next = cells_;
    for (Index y = rows.begin; y < rows.end; ++y) {
      for (Index x = columns.begin; x < columns.end; ++x) {
        *next = {level.data + y * level.y_stride + x * level.x_stride, ((y - top) * pitch + x - left) * kN};
        next += bool(is_read(y - top, x - left));
      }
    }
    count_ = next - cells_;
  }

  const Index radius_, samples_, side_, most_;  // The last three are the sides of the samples, a window and a patch.
  const Buffer<T> values_, halfway_;
  const Buffer<Feature<T>> cells_;
  const Buffer<uint32_t> readers_;
  Level<T> level_;
  Range rows_;
  Axis<T> x_, y_;
  IntVec<T> live_;
  bool shared_;
  Index count_;
};

}  // namespace accelops::pyramid_lookup
