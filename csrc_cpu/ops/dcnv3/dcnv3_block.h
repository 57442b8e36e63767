// The block that each of DCNv3's passes works on: a few neighbouring outputs of one row, for some of the groups. A
// block's taps are placed a vector at a time (`bilinear.h`), and then walked across the channels.
#pragma once

#include "bilinear.h"
#include "dcnv3.h"
#include "lookahead.h"

namespace accelops::dcnv3 {

using bilinear::Cells;
using bilinear::Map;

constexpr Index kBlockTaps = 288;       // a block's arrays then leave most of L1 to the map
constexpr Index kBlockFeatures = 4096;  // the same, for deep groups
constexpr Index kStripBytes = 8 << 10;  // of one row of the map: the rows that taps reach then stay in L2
constexpr Index kReach = 8;             // learned offsets seldom reach further than this
constexpr double kCachedWork = 1e6;     // multiply-adds; a smaller call gains nothing from prefetching

// The largest divisor of `whole` up to `most`, or 1.
inline Index divisor(Index whole, Index most) {
  for (Index size = std::min(whole, most); size > 1; --size) {
    if (whole % size == 0) return size;
  }
  return 1;
}

// The shape of the blocks, and their order: along a strip of columns, down its rows, and then on to the next strip.
struct Blocking {
  Index groups, pixels;  // in a block
  Index chunks;          // blocks across the groups
  Index runs, strips;    // blocks across a strip, and strips across the output

  Blocking(const Problem& problem, Index most_groups)
      : groups(divisor(problem.groups, std::min(most_groups, kBlockTaps / problem.taps))),
        chunks(problem.groups / groups) {
    const Index fitting = std::min(kBlockTaps / (groups * problem.taps), kBlockFeatures / (groups * problem.depth));
    const Index pixel_bytes = groups * problem.depth * problem.x.stride * sizeof(float);
    const bool whole_rows = problem.x.outputs * pixel_bytes <= 2 * kStripBytes;  // which have no margins to fetch twice
    strips = whole_rows ? 1 : ceil_div(problem.x.outputs, std::max<Index>(kStripBytes / pixel_bytes, 16));
    const Index width = ceil_div(problem.x.outputs, strips);
    runs = ceil_div(width, std::max<Index>(fitting, 1));
    pixels = ceil_div(width, runs);
  }

  Index per_chunk(const Problem& problem) const { return strips * problem.y.outputs * runs; }
  Index count(const Problem& problem) const { return problem.batch * chunks * per_chunk(problem); }
};

// Walks a block's groups in a packed tensor of T, for a 3 by 3 kernel. Tiles of any shape cost a tenth of a pass.
template <class T>
struct Packed {
  static constexpr int kTaps = 9;
  static constexpr Index kLead = 5 * kTaps;  // so that a tap has left the store queue when it is read

  T* group = nullptr;
  Index groups = 0, padding = 0, left = groups;  // in a pixel, after it, and still to come in it
  Index done = 0;                                // taps

  ACCELOPS_INLINE void unpack(Index end, T* offsets, T* masks) {
    for (; done < end; next()) {
      copy<2 * kTaps>(offsets + 2 * done, group);
      copy<kTaps>(masks + done, group + 2 * kTaps);
    }
  }
  ACCELOPS_INLINE void pack(Index end, const T* offsets, const T* masks) {
    for (; done < end; next()) {
      copy<2 * kTaps>(group, offsets + 2 * done);
      copy<kTaps>(group + 2 * kTaps, masks + done);
    }
  }

  ACCELOPS_INLINE void next() {
    done += kTaps;
    group += 3 * kTaps;
    if (!--left) {
      left = groups;
      group += padding;
    }
  }

  template <int Count>
  static ACCELOPS_INLINE void copy(T* to, const T* from) {
    constexpr int kRun = std::min(kLanes<T>, 8);
    unroll<ceil_div(Count, kRun)>([&](int i) ACCELOPS_LAMBDA {
      const int at = std::min(i * kRun, Count - kRun);
      store(to + at, load_as<Vec<T, kRun>>(from + at));
    });
  }
};

template <class T>
class Block {
 public:
  Block(const Problem& problem, const Blocking& blocking)
      : problem(problem),
        blocking(blocking),
        capacity(round_up(blocking.pixels * blocking.groups * problem.taps, kLanes<T>)),
        storage_(6 * capacity + blocking.pixels * blocking.groups * problem.depth),
        taps_(capacity),
        prefetches_(problem.multiply_adds() > kCachedWork) {
    const Axis &y = problem.y, &x = problem.x;
    Index tap = 0;
    for (Index i = 0; i < x.kernel; ++i) {
      for (Index j = 0; j < y.kernel; ++j) {
        if (problem.remove_center && i == x.kernel / 2 && j == y.kernel / 2) continue;
        steps_[tap] = T(y.from_anchor(j));
        steps_[capacity + tap] = T(x.from_anchor(i));
        ++tap;
      }
    }
    for (; tap < capacity; ++tap) {
      steps_[tap] = steps_[tap - problem.taps];
      steps_[capacity + tap] = steps_[capacity + tap - problem.taps];
    }
    const Index per_pixel = blocking.groups * problem.taps;
    for (Index i = 0; i < blocking.pixels; ++i) std::fill_n(columns_ + i * per_pixel, per_pixel, T(i * x.stride));
  }

  // False if the block lies past the output's right edge.
  bool select(Index index) {
    run_ = peel(index, blocking.runs);
    row = peel(index, problem.y.outputs);
    column_ = (peel(index, blocking.strips) * blocking.runs + run_) * blocking.pixels;
    group_ = peel(index, blocking.chunks) * blocking.groups;
    n = index;
    pixels_ = std::min(blocking.pixels, problem.x.outputs - column_);
    count = pixels_ * blocking.groups * problem.taps;
    return pixels_ > 0;
  }

  // These reach the block's share of a part: in place if it is one run of whole vectors of T, or else through the
  // buffer.
  T* target(const Part& part, T* buffer) const {
    const bool run = part.strides[3] == 1 && (pixels_ == 1 || part.strides[2] == blocking.groups * part.count);
    if (!part || !run || part.pitch != part.count || count % kLanes<T> || !part.holds<T>()) return buffer;
    return static_cast<T*>(part.data) + tile(part, row).origin;
  }
  const T* read(const Part& part, T* buffer) const {
    const T* values = target(part, buffer);
    if (values == buffer)
      each_tile(part, [&](const Tile& tile, Index at, Index pitch) { part.read(tile, buffer + at, pitch); });
    return values;
  }
  void write(const Part& part, const T* target) const {
    if (!part || target == part.address(tile(part, row).origin)) return;
    each_tile(part, [&](const Tile& tile, Index at, Index pitch) { part.write(tile, target + at, pitch); });
  }
  // The next `locate` unpacks a packed tensor as it goes, where its arithmetic hides the loads.
  void read_taps() {
    unread_ = packed(problem.offset);
    offsets = unread_.group ? offset_buffer : read(problem.offset, offset_buffer);
    masks = unread_.group ? mask_buffer : read(problem.mask, mask_buffer);
  }
  void write_taps(const TapValues& grads, const T* offsets, const T* masks) const {
    if (Packed<T> target = packed(grads.offset); target.group) {
      target.pack(count, offsets, masks);
    } else {
      write(grads.offset, offsets);
      write(grads.mask, masks);
    }
    clear_padding(grads.offset);
  }

  // Clears what follows the last group in a packed gradient.
  void clear_padding(const Part& part) const {
    const Index used = problem.groups * part.pitch;
    if (!part || group_ || used == part.shape[3]) return;
    const Tile tail{part.at(n, row, column_, used), pixels_, part.strides[2], part.shape[3] - used, 1};
    if (!part.holds<T>()) return part.clear(tail);
    for (Index column = 0; column < tail.columns; ++column) {  // a few values, which are not worth a memset each
      for (Index i = 0; i < tail.rows; ++i) static_cast<T*>(part.data)[tail.origin + i * tail.row_stride + column] = 0;
    }
  }

  // Queues what the block below this one will read: its offsets, masks and features, and the map further down.
  void look_ahead(const Tensor& map, const Part& per_output) {
    lookahead.restart(pixels_);
    if (!prefetches_) return;
    // The blocks at a strip's edges also fetch its margins, where each miss would otherwise stall on its own.
    const Index top = problem.y.anchor(row) + kReach, anchor = problem.x.anchor(column_);
    const Index end = anchor + pixels_ * std::min<Index>(problem.x.stride, 2) + (run_ == blocking.runs - 1) * kReach;
    const Range columns = Range{anchor - (run_ == 0) * kReach, end}.within(problem.x.whole());
    const Index channels = blocking.groups * problem.depth;
    for (Index y = top; y < top + std::min<Index>(problem.y.stride, 2); ++y) {
      const Index origin = map.at(n, y, columns.begin, group_ * problem.depth);
      lookahead.add(map, {origin, columns.size(), map.strides[2], channels, 1});
    }
    look_ahead(problem.offset);
    look_ahead(problem.mask);
    look_ahead(per_output);
  }
  void look_ahead(const Part& part) {
    if (prefetches_ && part && part.strides[3] == 1 && !part.first) lookahead.add(part, tile(part, row + 1));
  }

  bilinear::Taps<T> taps() const { return taps_.view(); }

  // Calls body(tap, ys, xs) for each vector of taps, on a map cut to `rows`.
  template <class F>
  ACCELOPS_INLINE void locate(Range rows, F body) {
    const T scale = T(problem.scale), *pairs = offsets, *y_steps = steps_, *x_steps = steps_ + capacity;
    const T *columns = columns_, top = problem.y.anchor(row), left = problem.x.anchor(column_);
    const bilinear::Window<T> y_window(rows), x_window(problem.x.whole());
    Packed<T> unread = std::exchange(unread_, {});
    T *to_offsets = offset_buffer, *to_masks = mask_buffer;
    for (Index tap = 0, end = count; tap < end; tap += kLanes<T>) {
      if (unread.group) unread.unpack(std::min(end, tap + unread.kLead), to_offsets, to_masks);
      const auto xy = unzip(load(pairs + 2 * tap), load(pairs + 2 * tap + kLanes<T>));
      const Vec<T> dy = opaque((load(y_steps + tap) + xy[1]) * scale);
      const Vec<T> dx = opaque((load(x_steps + tap) + xy[0]) * scale);
      body(tap, y_window.locate(Vec<T>{} + top, dy), x_window.locate(load(columns + tap) + left, dx));
    }
  }

  // `Marked` also notes which corners each tap reads.
  template <bool Marked, class U>
  ACCELOPS_NOINLINE void weigh(const Map<U> map, Range rows) {
    const bilinear::Taps<T> placed = taps();
    const T* mask = masks;
    locate(rows, [&](Index tap, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      placed.place(tap, ys, xs, map);
      placed.weigh(tap, ys, xs, load(mask + tap));
      if (Marked) placed.mark(tap, ys, xs);
    });
  }

  // Calls body(width, the map's channel, the taps, the features) for each pixel, group and run of channels.
  template <class U, class F>
  ACCELOPS_INLINE void each_unit(U* features, F body) {
    const Index depth = problem.depth, taps = problem.taps, first = group_ * depth,
                last = first + blocking.groups * depth;
    each_width<bilinear::Channels, T, 4>(depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      U* unit = features + channel;
      for (Index tap = 0; tap < count;) {
        lookahead.step();
        for (Index at = first + channel; at < last; at += depth) {
          body(width, at, Range{tap, tap + taps}, unit);
          tap += taps;
          unit += depth;
        }
      }
    });
  }

  bool finite(const T* features) const { return all_finite(features, pixels_ * blocking.groups * problem.depth); }

  const Problem& problem;
  const Blocking& blocking;
  const Index capacity;

 private:
  Buffer<T> storage_;  // One allocation holds all the arrays, since each costs a tiny call dearly.

 public:
  T *const offset_buffer = storage_, *const mask_buffer = storage_ + 2 * capacity;
  T* const feature_buffer = storage_ + 6 * capacity;
  const T *offsets = nullptr, *masks = nullptr;
  Lookahead lookahead;
  Index n = 0, row = 0, count = 0;  // the block's sample, output row and number of taps

 private:
  Packed<T> packed(const Part& part) const {
    constexpr Index kPitch = 3 * Packed<T>::kTaps;
    if (!part || part.pitch != kPitch || part.count == kPitch || part.strides[3] != 1 || !part.holds<T>()) return {};
    return {static_cast<T*>(part.data) + tile(part, row).origin, blocking.groups,
            part.strides[2] - kPitch * blocking.groups};
  }

  // With whatever lies between the part's groups.
  Tile tile(const Part& part, Index row) const {
    const Index origin = part.at(n, row, column_, part.first + group_ * part.pitch);
    return {origin, pixels_, part.strides[2], blocking.groups * part.pitch, part.strides[3]};
  }

  // Calls body(tile, its place in a buffer, the buffer's pitch) for the fewest tiles that hold just the part.
  template <class F>
  void each_tile(const Part& part, F body) const {
    const Tile whole = tile(part, row);
    const Index groups = blocking.groups, step = part.pitch * whole.column_stride;
    if (part.pitch == part.count) return body(whole, 0, whole.columns);
    const auto rows = [&](Index origin, Index count, Index stride) {
      return Tile{whole.origin + origin, count, stride, part.count, whole.column_stride};
    };
    if (whole.row_stride == groups * step) return body(rows(0, pixels_ * groups, step), 0, part.count);
    for (Index i = 0; i < std::min(pixels_, groups); ++i) {
      pixels_ < groups ? body(rows(i * whole.row_stride, groups, step), i * groups * part.count, part.count)
                       : body(rows(i * step, pixels_, whole.row_stride), i * part.count, groups * part.count);
    }
  }

  bilinear::TapBuffer<T> taps_;
  T* const steps_ = storage_ + 3 * capacity;    // each tap's y from the centre, then each one's x
  T* const columns_ = storage_ + 5 * capacity;  // each tap's anchor, from the block's first
  const bool prefetches_;
  Packed<T> unread_;
  Index run_ = 0, column_ = 0, group_ = 0, pixels_ = 0;
};

}  // namespace accelops::dcnv3
