// Correlation with a window of one pixel, as flow networks use it: the output and both gradients.
//
// A task owns a strip of columns in a band of the fixed map's rows, taken one displacement step apart. It sweeps the
// displaced map's rows down past a ring that holds the fixed rows in reach. One displaced row meets every row of the
// ring, in small matrix products (`correlation_block.h`) with pixels in the lanes:
//
//   output     volume[p][q] = sum over c of ring[p][c] * row[c][x + shift(q)]
//   gradient   ring[p][c]  += sum over q of volume[p][q] * row[c][x + shift(q)]
//
// The volume goes straight between the registers and its tensor, unless it needs converting.
#pragma once

#include <memory>
#include <optional>

#include "correlation.h"
#include "correlation_block.h"

namespace accelops::correlation {

// Processors with AVX-512 have twice the L2 of a small one, and twice the path to it.
constexpr Index kScale = ACCELOPS_VECTOR_BYTES == 64 ? 2 : 1;
constexpr Index kRingBytes = kScale * 256 << 10;  // half of L2
constexpr Index kChannelChunk = kScale * 64;      // the displaced row of this depth stays in L1
constexpr Index kMostTileBytes = 3 << 20;         // a thread's tiles together; past it the general kernel runs

// How the problem is cut into tasks.
template <class T>
struct Split {
  Index chunk, strip, band;  // a task's channels, columns and rows
  Index phases, rows;        // the classes of rows one step apart, and the longest one

  // `sweeps` like this one share the threads.
  Split(const Problem& problem, const Launch& launch, Index sweeps)
      : phases(std::min(problem.y.step, problem.y.size)), rows(ceil_div(problem.y.size, problem.y.step)) {
    const Index channels = problem.channels, width = problem.x.size;
    chunk = problem.role == Role::kOutput ? channels : ceil_div(channels, ceil_div(channels, kChannelChunk));
    band = rows;
    const Index fitting = std::clamp<Index>(kRingBytes / (slots(problem) * chunk * kCacheLine), 1, 16) * kLine<T>;
    strip = round_up(ceil_div(width, ceil_div(width, fitting)), kLanes<T>);
    if (bytes(problem) > kMostTileBytes) band = std::min<Index>(band, kBlockRows);

    // Thin bands and strips read their halos again, so each is cut only as far as the threads need.
    const auto cut = [&](Index& size, Index whole, Index least, Index unit, auto enough) {
      while (size > least && !enough(sweeps * tasks(problem))) {
        size = std::min(size - unit, round_up(ceil_div(whole, ceil_div(whole, size) + 1), unit));
      }
    };
    const auto balanced = [&](Index tasks) { return launch.balanced(tasks); };
    const auto busy = [&](Index tasks) { return tasks >= launch.threads(); };
    cut(band, rows, 2 * kBlockRows, 1, balanced);
    cut(strip, width, 2 * kLine<T>, kLanes<T>, balanced);
    cut(band, rows, kBlockRows, 1, busy);
    cut(strip, width, kLine<T>, kLanes<T>, busy);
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
    const double ring = double(slots(problem)) * chunk;
    const double volume = (kBlockRows + 1.0) * live(problem).size();  // with the masks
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
        in_place_(volume_in_place(problem)),
        ring_(slots_ * split.chunk * pitch_),
        row_(split.chunk * row_pitch_),
        planes_(in_place_ ? 0 : kBlockRows * live_.size() * pitch_),
        reach_(split.strip / kLanes<T>),
        inside_(split.strip / kLanes<T> * live_.size()) {}

  void operator()(Index n, Index task) {
    select_columns(next_piece(task, x_.size, split_.strip));
    channels_ = next_piece(task, problem_.channels, split_.chunk);
    Range band = next_piece(task, split_.rows, split_.band);
    phase_ = task;
    n_ = n;
    rows_ = ceil_div(y_.size - phase_, y_.step);
    band.end = std::min(band.end, rows_);
    if (!band.size()) return;
    paired_ = kHasPairs<T> && forward() && problem_.fixed.dtype == ACCELOPS_BFLOAT16 && pairs_pay();
    if (sweep(band)) return;
    paired_ = false;
    sweep(band);
  }

 private:
  // Without masks, vectors must not pass the end of a row. A flipped one may: it is then displaced towards planes that
  // the volume has too.
  static bool volume_in_place(const Problem& problem) {
    const Tensor& volume = problem.volume;
    const bool whole_vectors = problem.x.size % kLanes<T> == 0 && volume.strides[2] >= problem.x.size;
    return volume.holds<T>() && volume.strides[4] == 1 && (whole_vectors || !Inside<T>::kTouchesOthers);
  }

  bool forward() const { return problem_.role == Role::kOutput; }
  Index pixel_row(Index row) const { return phase_ + row * y_.step; }
  T* slot(Index row) const { return ring_ + row % slots_ * split_.chunk * pitch_; }
  T* plane(Index i) const { return planes_ + i * live_.size() * pitch_; }

  // False if it gave up, at a value that is too small for a pair.
  bool sweep(Range band) {
    const Index above = y_.centre, below = y_.patch - 1 - y_.centre;
    const Index last = std::min(band.end + below, rows_) - 1;
    Index entered = band.begin, left = band.begin;
    for (Index displaced = std::max<Index>(band.begin - above, 0); displaced <= last; ++displaced) {
      for (; entered < std::min(displaced + above + 1, band.end); ++entered) {
        enter(entered);
        if (paired_ && !pair_channels(slot(entered), pitch_)) return false;
      }
      read(problem_.displaced, displaced_tile(displaced), row_ + outside(), row_pitch_);
      if (paired_ && !pair_channels(row_, row_pitch_)) return false;
      look_ahead({left, entered}, displaced + 1, band);
      for (Index fixed = left; fixed < entered;) {
        const Index count = next_block(entered - fixed, kBlockRows);
        multiply_rows(fixed, count, displaced);
        fixed += count;
      }
      for (; left < entered && (left + below <= displaced || displaced == last); ++left) leave(left);
    }
    return true;
  }

  // What lies outside the map is never written in `row_` or `ring_`, so it is zeroed once for each strip.
  void select_columns(Range columns) {
    if (columns.begin == columns_.begin) return;
    if (columns_.size()) std::fill_n(&row_[0], split_.chunk * row_pitch_, 0);
    if (columns.size() < columns_.size()) std::fill_n(&ring_[0], slots_ * split_.chunk * pitch_, 0);
    columns_ = columns;
    Index vector = 0;
    blocks_ = 0;
    each_piece(columns, kLanes<T>, [&](Range pixels) {
      const Range qs = x_.reaching(pixels);
      blocks_ += count_blocks(qs.size(), kBlockWidth<T>);
      reach_[vector] = {qs.begin - live_.begin, qs.end - live_.begin};
      for (Index q = live_.begin; q < live_.end; ++q) {
        const Range lanes = moved(problem_.flipped() ? x_.staying(pixels, q) : pixels, -pixels.begin);
        inside_[vector * live_.size() + q - live_.begin] = Inside<T>::of(lanes);
      }
      ++vector;
    });
  }

  void enter(Index row) {
    if (!forward()) {
      std::fill_n(slot(row), channels_.size() * pitch_, 0);
      return;
    }
    read(problem_.fixed, fixed_tile(row), slot(row), pitch_);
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

  // Masks copy a short row in fewer and aligned stores. They also zero the rest of its first and last vectors.
  static void read(const Tensor& map, const Tile& tile, T* to, Index pitch) {
    const Index skip = reinterpret_cast<uintptr_t>(to) / sizeof(T) % kLanes<T>, end = skip + tile.columns;
    if (Inside<T>::kTouchesOthers || !map.holds<T>() || tile.column_stride != 1 || end <= kLanes<T>) {
      return map.read(tile, to, pitch);
    }
    const Index last = round_up(end, kLanes<T>) - kLanes<T>, stride = tile.row_stride;
    const Inside<T> head = Inside<T>::of({skip, kLanes<T>}), tail = Inside<T>::of({0, end - last});
    const T* from = static_cast<const T*>(map.data) + tile.origin - skip;
    to -= skip;
    for (Index rows = tile.rows; rows > 0; --rows, from += stride, to += pitch) {
      store(to, head.read(from));
      for (Index x = kLanes<T>; x < last; x += kLanes<T>) store(to + x, opaque(load(from + x)));
      store(to + last, tail.read(from + last));
    }
  }

  // Packs the channels of a tile in twos, into its first half.
  bool pair_channels(T* tile, Index pitch) const {
    PairPacker packer;
    if constexpr (kHasPairs<T>) {
      for (Index c = 0, channels = channels_.size(); c < channels; c += 2) {
        for (Index x = 0; x < pitch; x += kLanes<T>) {
          const Vec<T> second = c + 1 < channels ? load(tile + (c + 1) * pitch + x) : Vec<T>{};
          store(tile + c / 2 * pitch + x, packer.pack(load(tile + c * pitch + x), second));
        }
      }
    }
    return packer.exact();
  }

  // The strip and its halo, as far as they lie in the map; and the halo's columns to the left of the map.
  Range halo() const {
    return Range{columns_.begin + x_.shift(live_.begin), columns_.end + x_.shift(live_.end - 1)}.within({0, x_.size});
  }
  Index outside() const { return halo().begin - columns_.begin - x_.shift(live_.begin); }

  Tile fixed_tile(Index row) const { return map_tile(problem_.fixed, n_, channels_, pixel_row(row), columns_); }
  Tile displaced_tile(Index row) const { return map_tile(problem_.displaced, n_, channels_, pixel_row(row), halo()); }
  Tile volume_tile(Index fixed, Index displaced) const {
    const bool flipped = problem_.flipped();
    return problem_.volume_tile(n_, displaced - fixed + y_.centre, live_, pixel_row(flipped ? displaced : fixed),
                                flipped ? halo() : columns_);
  }

  Index depth() const { return paired_ ? ceil_div(channels_.size(), 2) : channels_.size(); }  // of the tiles

  // What the next displaced row needs is prefetched while this one meets the `fixed` rows.
  void look_ahead(Range fixed, Index next, Range band) {
    lines_.restart();
    if (forward() && problem_.fixed.bytes() <= kFreshBytes) return;
    const Index below = y_.patch - 1 - y_.centre;
    const Range rows = band.within({next - below, next + y_.centre + 1});
    if (next < rows_ && rows.size()) {
      lines_.add(problem_.displaced, displaced_tile(next));
      if (forward() && fixed.end < band.end) lines_.add(problem_.fixed, fixed_tile(fixed.end));
      for (Index row = rows.begin; row < rows.end; ++row) lines_.add(problem_.volume, volume_tile(row, next));
      if (!forward() && next >= band.begin + below) lines_.add(problem_.fixed, fixed_tile(next - below));
    }
    lines_.divide(count_blocks(fixed.size(), kBlockRows) * blocks_ * ceil_div(depth(), kChannelChunk));
  }

  // The products of the displaced row with `count` fixed rows from `fixed` on.
  void multiply_rows(Index fixed, Index count, Index displaced) {
    const Tensor& volume = problem_.volume;
    Operands<T> operands{{}, {}, row_, pitch_, row_pitch_, x_.step, pitch_};
    for (Index i = 0; i < count; ++i) {
      operands.fixed[i] = slot(fixed + i);
      if (!in_place_) {
        operands.volume[i] = plane(i);
        continue;
      }
      const Tile tile = volume_tile(fixed + i, displaced);
      operands.volume[i] = static_cast<T*>(volume.data) + tile.origin - (problem_.flipped() ? outside() : 0);
      operands.volume_q = tile.row_stride + (problem_.flipped() ? x_.step : 0);
    }
    if (!forward() && !in_place_) read_planes(fixed, count, displaced);
    each_piece({0, depth()}, kChannelChunk, [&](Range channels) {
      for (Index vector = 0; vector * kLanes<T> < columns_.size(); ++vector) {
        multiply_vector(operands, count, vector, channels);
      }
    });
    for (Index i = 0; i < count && forward() && !in_place_; ++i) {
      volume.write(volume_tile(fixed + i, displaced), plane(i), pitch_);
    }
  }

  void read_planes(Index fixed, Index count, Index displaced) const {
    const Tensor& volume = problem_.volume;
    if (!problem_.flipped()) {
      for (Index i = 0; i < count; ++i) volume.read(volume_tile(fixed + i, displaced), plane(i), pitch_);
      return;
    }
    const Index p = displaced - fixed + y_.centre;
    for (Index q = live_.begin; q < live_.end; ++q) {
      const Range columns = x_.staying(columns_, q);
      if (!columns.size()) continue;
      const Index origin = problem_.volume_at(n_, p, q, pixel_row(displaced), columns.begin + x_.shift(q));
      T* first = plane(0) + (q - live_.begin) * pitch_ + (columns.begin - columns_.begin);
      volume.read({origin, count, volume.strides[1], columns.size(), volume.strides[4]}, first, live_.size() * pitch_);
    }
  }

  void multiply_vector(const Operands<T>& operands, Index count, Index vector, Range channels) {
    const Index x = vector * kLanes<T>;
    const Range qs = reach_[vector];
    const Inside<T>* inside = inside_ + vector * live_.size();
    if (!forward()) return multiply<Form::kAccumulate>(operands, count, x, qs, channels, inside, lines_);
    for (const Range beyond : {Range{0, qs.begin}, Range{qs.end, live_.size()}}) {
      for (Index q = beyond.begin; q < beyond.end && !channels.begin; ++q) {
        for (Index i = 0; i < count; ++i) inside[q].write(operands.volume[i] + x + q * operands.volume_q, Vec<T>{});
      }
    }
    if constexpr (kHasPairs<T>) {
      if (paired_) return multiply<Form::kCorrelatePairs>(operands, count, x, qs, channels, inside, lines_);
    }
    multiply<Form::kCorrelate>(operands, count, x, qs, channels, inside, lines_);
  }

  const Problem& problem_;
  const Split<T>& split_;
  const PatchAxis y_, x_;
  const Range live_;
  const Index slots_, pitch_, row_pitch_;
  const bool in_place_;  // whether the volume needs no copy in `planes_`
  Buffer<T> ring_, row_, planes_;
  Buffer<Range> reach_;       // for each vector of the strip, the displacements that reach the map, from `live_.begin`
  Buffer<Inside<T>> inside_;  // for each vector and displacement
  LineList lines_;
  Index blocks_ = 0;  // along the strip
  Index n_ = 0, phase_ = 0, rows_ = 0;
  Range channels_{}, columns_{-1, -1};
  bool paired_ = false;  // whether the tiles hold pairs of bfloat16 channels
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

// Whether the sweep took the problems: the output, or one or both gradients. The two take turns at each image, so the
// second finds its volume in the cache.
template <class T>
bool sweep(Launch& launch, const std::vector<Problem>& wholes) {
  std::vector<Problem> problems;
  std::vector<Split<T>> splits;
  Index per_image = 0;
  for (const Problem& whole : wholes) {
    const std::optional<Problem> problem = pointwise(whole);
    if (!problem) return false;
    const Split<T> split(*problem, launch, wholes.size());
    if (split.bytes(*problem) > kMostTileBytes) return false;
    problems.push_back(*problem);
    splits.push_back(split);
    per_image += split.tasks(*problem) / whole.batch;
  }
  for (const Problem& whole : wholes) {
    if (whole.role == Role::kOutput || whole.y.stride * whole.x.stride == 1) continue;
    const Index width = whole.x.size;  // the skipped pixels' gradient is zero
    launch.parallel_runs(whole.batch * whole.channels * whole.y.size,
                         [&] { return [&](Index row) { whole.fixed.clear({row * width, 1, 0, width, 1}); }; });
  }
  const Index firsts = splits[0].tasks(problems[0]) / problems[0].batch;
  launch.parallel(problems[0].batch * per_image, [&] {
    return [&, workers = std::array<std::unique_ptr<Sweep<T>>, 2>()](Index task) mutable {
      const Index place = peel(task, per_image), which = place >= firsts;
      if (!workers[which]) workers[which] = std::make_unique<Sweep<T>>(problems[which], splits[which]);
      (*workers[which])(task, place - which * firsts);
    };
  });
  return true;
}

}  // namespace accelops::correlation
