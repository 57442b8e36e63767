// Correlation with a window of one pixel, as flow networks use it: the output and both gradients.
//
// A task owns a strip of columns in a band of the fixed map's rows, taken one displacement step apart. It sweeps the
// displaced map's rows down past a ring that holds the fixed rows in reach. One displaced row meets every row of the
// ring, so each step is a small matrix product (`products.h`) with pixels in the lanes:
//
//   output     volume[p][q] = sum over c of ring[p][c] * row[c][x + shift(q)]
//   gradient   ring[p][c]  += sum over q of volume[p][q] * row[c][x + shift(q)]
#pragma once

#include <optional>

#include "correlation.h"
#include "lookahead.h"
#include "products.h"

namespace accelops::correlation {

constexpr Index kRingBytes = 256 << 10;    // half of a small L2
constexpr Index kMostTileBytes = 2 << 20;  // a thread's tiles together; past it the general kernel runs
constexpr Index kChannelChunk = 64;        // three ring rows and the displaced row of this depth stay in L1

// How the problem is cut into tasks.
template <class T>
struct Split {
  Index chunk, strip, band;  // a task's channels, columns and rows
  Index phases, rows;        // the classes of rows one step apart, and the longest one

  Split(const Problem& problem, const Launch& launch)
      : phases(std::min(problem.y.step, problem.y.size)), rows(ceil_div(problem.y.size, problem.y.step)) {
    constexpr Index kLine = kCacheLine / sizeof(T);
    const Index channels = problem.channels, width = problem.x.size;
    chunk = problem.role == Role::kOutput ? channels : ceil_div(channels, ceil_div(channels, kChannelChunk));
    band = rows;
    const Index fitting = std::clamp<Index>(kRingBytes / (slots(problem) * chunk * kCacheLine), 1, 16) * kLine;
    strip = round_up(ceil_div(width, ceil_div(width, fitting)), kLanes<T>);
    if (bytes(problem) > kMostTileBytes) band = std::min<Index>(band, kProductRows);

    // Thin bands and strips read their halos again, so each is cut only as far as the threads need.
    const auto cut = [&](Index& size, Index whole, Index least, Index unit, auto enough) {
      while (size > least && !enough(tasks(problem))) {
        size = std::min(size - unit, round_up(ceil_div(whole, ceil_div(whole, size) + 1), unit));
      }
    };
    const auto balanced = [&](Index tasks) { return launch.balanced(tasks); };
    const auto busy = [&](Index tasks) { return tasks >= launch.threads(); };
    cut(band, rows, 2 * kProductRows, 1, balanced);
    cut(strip, width, 2 * kLine, kLanes<T>, balanced);
    cut(band, rows, kProductRows, 1, busy);
    cut(strip, width, kLine, kLanes<T>, busy);
    cut(band, rows, 1, 1, busy);
  }

  Index slots(const Problem& problem) const { return std::min(problem.y.patch, band); }
  Index pitch() const { return pitch_for<T>(strip); }

  // The displacements that can reach the map at all, which bound the displaced row's halo.
  Range live(const Problem& problem) const { return problem.x.reaching({0, problem.x.size}); }
  Index row_pitch(const Problem& problem) const {
    return pitch_for<T>(strip + (live(problem).size() - 1) * problem.x.step);
  }
  double bytes(const Problem& problem) const {
    const double ring = double(slots(problem)) * chunk, volume = double(kProductRows) * live(problem).size();
    return ((ring + volume) * pitch() + double(chunk) * row_pitch(problem)) * sizeof(T);
  }
  Index tasks(const Problem& problem) const {
    const Index per_phase = ceil_div(problem.channels, chunk) * ceil_div(problem.x.size, strip) * ceil_div(rows, band);
    return problem.batch * phases * per_phase;
  }
};

template <class T>
class Sweep {
 public:
  Sweep(const Problem& problem, const Split<T>& split)
      : problem_(problem),
        split_(split),
        y_(problem.y),
        x_(problem.x),
        live_(split.live(problem)),
        slots_(split.slots(problem)),
        pitch_(split.pitch()),
        row_pitch_(split.row_pitch(problem)),
        ring_(slots_ * split.chunk * pitch_),
        row_(split.chunk * row_pitch_),
        volume_(kProductRows * live_.size() * pitch_),
        reach_(split.strip / kLanes<T>) {}

  void operator()(Index task) {
    select_columns(next_piece(task, x_.size, split_.strip));
    channels_ = next_piece(task, problem_.channels, split_.chunk);
    Range band = next_piece(task, split_.rows, split_.band);
    phase_ = peel(task, split_.phases);
    n_ = task;
    rows_ = ceil_div(y_.size - phase_, y_.step);
    band.end = std::min(band.end, rows_);
    if (!band.size()) return;

    const Index above = y_.centre, below = y_.patch - 1 - y_.centre;
    const Index last = std::min(band.end + below, rows_) - 1;
    Index entered = band.begin, left = band.begin;
    for (Index displaced = std::max<Index>(band.begin - above, 0); displaced <= last; ++displaced) {
      for (; entered < std::min(displaced + above + 1, band.end); ++entered) enter(entered);
      read_row(displaced);
      for (Index fixed = left; fixed < entered;) {
        const Index count = next_block(entered - fixed, kProductRows);
        look_ahead(fixed, count, displaced, fixed == left, entered);
        forward() ? correlate(fixed, count, displaced) : accumulate(fixed, count, displaced);
        fixed += count;
      }
      for (; left < entered && (left + below <= displaced || displaced == last); ++left) leave(left);
    }
  }

 private:
  bool forward() const { return problem_.role == Role::kOutput; }
  Index pixel_row(Index row) const { return phase_ + row * y_.step; }
  T* slot(Index row) const { return ring_ + row % slots_ * split_.chunk * pitch_; }
  T* plane(Index i) const { return volume_ + i * live_.size() * pitch_; }

  // What lies outside the map is never written in `row_` or `volume_`, so it is zeroed once for each strip.
  void select_columns(Range columns) {
    if (columns.begin == columns_.begin) return;
    if (columns_.size()) {
      std::fill_n(&row_[0], split_.chunk * row_pitch_, 0);
      std::fill_n(&volume_[0], kProductRows * live_.size() * pitch_, 0);
    }
    columns_ = columns;
    for (Index x = 0; x < columns.size(); x += kLanes<T>) {
      const Range qs = x_.reaching({columns.begin + x, std::min(columns.begin + x + kLanes<T>, columns.end)});
      reach_[x / kLanes<T>] = {qs.begin - live_.begin, qs.end - live_.begin};
    }
  }

  void enter(Index row) {
    if (!forward()) {
      std::fill_n(slot(row), channels_.size() * pitch_, 0);
      return;
    }
    problem_.fixed.read(fixed_tile(row), slot(row), pitch_);
    const Range inside = steps_within(rows_, row - y_.centre, 1, y_.patch);
    for (Index p = 0; p < y_.patch; ++p) {
      const auto clear = [&](Range qs) {
        if (qs.size()) problem_.volume.clear(problem_.volume_tile(n_, p, qs, pixel_row(row), columns_));
      };
      const bool computed = p >= inside.begin && p < inside.end;
      clear({0, computed ? live_.begin : x_.patch});
      if (computed) clear({live_.end, x_.patch});
    }
  }

  void leave(Index row) {
    if (forward()) return;
    problem_.fixed.write(fixed_tile(row), slot(row), pitch_);
  }

  Tile fixed_tile(Index row) const { return map_tile(problem_.fixed, n_, channels_, pixel_row(row), columns_); }

  // The strip and its halo, as far as they lie in the map.
  Tile displaced_tile(Index row) const {
    const Range halo{columns_.begin + x_.shift(live_.begin), columns_.end + x_.shift(live_.end - 1)};
    const Range inside{std::max<Index>(halo.begin, 0), std::min(halo.end, x_.size)};
    return map_tile(problem_.displaced, n_, channels_, pixel_row(row), inside);
  }

  void read_row(Index row) {
    const Index outside = std::max<Index>(-(columns_.begin + x_.shift(live_.begin)), 0);
    problem_.displaced.read(displaced_tile(row), row_ + outside, row_pitch_);
  }

  // What the same step reads and writes one row further on. A row's first step takes the maps too.
  void look_ahead(Index fixed, Index count, Index displaced, bool first, Index entering) {
    const Index chunks = forward() ? ceil_div(channels_.size(), kChannelChunk) : 1;
    lookahead_.restart(chunks * ceil_div(columns_.size(), kLanes<T>));
    for (Index row = fixed; row < fixed + count; ++row) {
      const Index next = pixel_row((problem_.flipped() ? displaced : row) + 1);
      lookahead_.add(problem_.volume, problem_.volume_tile(n_, displaced - row + y_.centre, live_, next, columns_));
    }
    if (!first) return;
    lookahead_.add(problem_.displaced, displaced_tile(displaced + 1));
    lookahead_.add(problem_.fixed, fixed_tile(forward() ? entering : fixed + 1));
  }

  // The volume between `count` fixed rows from `fixed` on and the displaced row.
  void correlate(Index fixed, Index count, Index displaced) {
    Product<T> product{{}, {}, row_, pitch_, pitch_, x_.step, row_pitch_};
    Tile tiles[kProductRows];
    for (Index i = 0; i < count; ++i) {
      product.sums[i] = plane(i);
      product.left[i] = slot(fixed + i);
      tiles[i] = problem_.volume_tile(n_, displaced - fixed - i + y_.centre, live_, pixel_row(fixed + i), columns_);
    }
    for (Index c = 0; c < channels_.end; c += kChannelChunk) {
      const Range chunk{c, std::min(c + kChannelChunk, channels_.end)};
      for (Index x = 0; x < columns_.size(); x += kLanes<T>) {
        lookahead_.step();
        multiply(product, count, x, reach_[x / kLanes<T>], chunk, c > 0);
      }
    }
    for (Index i = 0; i < count; ++i) problem_.volume.write(tiles[i], plane(i), pitch_);
  }

  // The displaced row's share of the gradient of `count` fixed rows from `fixed` on.
  void accumulate(Index fixed, Index count, Index displaced) {
    Product<T> product{{}, {}, row_, pitch_, pitch_, row_pitch_, x_.step};
    for (Index i = 0; i < count; ++i) {
      product.sums[i] = slot(fixed + i);
      product.left[i] = plane(i);
    }
    read_volume(fixed, count, displaced);
    for (Index x = 0; x < columns_.size(); x += kLanes<T>) {
      lookahead_.step();
      multiply(product, count, x, {0, channels_.size()}, reach_[x / kLanes<T>], true);
    }
  }

  void read_volume(Index fixed, Index count, Index displaced) {
    const Tensor& volume = problem_.volume;
    const Index p = displaced - fixed + y_.centre;
    if (!problem_.flipped()) {
      for (Index i = 0; i < count; ++i) {
        volume.read(problem_.volume_tile(n_, p - i, live_, pixel_row(fixed + i), columns_), plane(i), pitch_);
      }
      return;
    }
    for (Index q = live_.begin; q < live_.end; ++q) {
      const Range columns = x_.staying(columns_, q);
      if (!columns.size()) continue;
      const Index origin = problem_.volume_at(n_, p, q, pixel_row(displaced), columns.begin + x_.shift(q));
      T* first = plane(0) + (q - live_.begin) * pitch_ + (columns.begin - columns_.begin);
      volume.read({origin, count, volume.strides[1], columns.size(), volume.strides[4]}, first, plane(1) - plane(0));
    }
  }

  const Problem& problem_;
  const Split<T>& split_;
  const PatchAxis y_, x_;
  const Range live_;
  const Index slots_, pitch_, row_pitch_;
  Buffer<T> ring_, row_, volume_;
  Buffer<Range> reach_;  // for each vector of the strip, the displacements that reach the map, from `live_.begin`
  Lookahead lookahead_;
  Index n_ = 0, phase_ = 0, rows_ = 0;
  Range channels_{}, columns_{-1, -1};
};

// The problem as one of stride 1, if it is one: a stride that divides the step only skips pixels.
inline std::optional<Problem> pointwise(Problem problem) {
  for (int i = 0; i < 2; ++i) {
    PatchAxis& axis = i ? problem.x : problem.y;
    if (axis.kernel != 1 || axis.padding || axis.step % axis.stride) return std::nullopt;
    problem.fixed.strides[2 + i] *= axis.stride;
    problem.displaced.strides[2 + i] *= axis.stride;
    axis.size = axis.outputs;
    axis.step /= axis.stride;
    axis.stride = 1;
  }
  return problem;
}

// Whether the sweep took the problem.
template <class T>
bool sweep(Launch& launch, const Problem& whole) {
  const std::optional<Problem> problem = pointwise(whole);
  if (!problem) return false;
  const Split<T> split(*problem, launch);
  if (split.bytes(*problem) > kMostTileBytes) return false;
  if (whole.role != Role::kOutput && whole.y.stride * whole.x.stride > 1) {
    const Index width = whole.x.size;  // the skipped pixels' gradient is zero
    launch.parallel_runs(whole.batch * whole.channels * whole.y.size,
                         [&] { return [&](Index row) { whole.fixed.clear({row * width, 1, 0, width, 1}); }; });
  }
  launch.parallel(split.tasks(*problem), [&] { return Sweep<T>(*problem, split); });
  return true;
}

}  // namespace accelops::correlation
