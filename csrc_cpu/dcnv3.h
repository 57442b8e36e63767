// DCNv3's geometry, and the block that each of its passes works on: a few neighbouring outputs of one row, for some
// of the groups. A block's taps are placed a vector at a time (`bilinear.h`), and then walked across the channels.
#pragma once

#include "bilinear.h"
#include "lookahead.h"

namespace accelops::dcnv3 {

using bilinear::Cells;
using bilinear::Map;

constexpr Index kBlockTaps = 288;        // a block's arrays then leave most of L1 to the map
constexpr Index kBlockFeatures = 4096;   // the same, for deep groups
constexpr Index kStripBytes = 16 << 10;  // of one row of the map: the rows that taps reach then stay in L2
constexpr Index kRowsAhead = 7;          // learned offsets seldom reach further than this

struct Axis {
  Index size, outputs, kernel, stride, padding, dilation;

  Range whole() const { return {0, size}; }
  Index centre() const { return dilation * (kernel - 1) / 2; }
  Index anchor(Index output) const { return output * stride - padding + centre(); }
};

struct Problem {
  Tensor input, offset, mask;
  Axis y, x;
  Index batch, groups, depth, taps;
  bool remove_center;
  double scale;

  // The operands are the call's tensors from `first` on.
  Problem(const accelops_call& call, int first)
      : input(call, first),
        offset(call, first + 1),
        mask(call, first + 2),
        y(axis(call, 0)),
        x(axis(call, 1)),
        batch(input.shape[0]),
        groups(call.integers[8]),
        depth(input.shape[3] / groups),
        taps(mask.shape[3] / groups),
        remove_center(call.integers[9]),
        scale(call.reals[0]) {}

  Index channels() const { return groups * depth; }
  double multiply_adds() const {
    return 4.0 * batch * y.outputs * x.outputs * groups * taps * std::max<Index>(depth, 8);
  }

 private:
  Axis axis(const accelops_call& call, int i) const {
    const int64_t* option = call.integers + i;
    return {input.shape[1 + i], offset.shape[1 + i], option[0], option[2], option[4], option[6]};
  }
};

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
    strips = ceil_div(problem.x.outputs, std::max<Index>(kStripBytes / pixel_bytes, 16));
    const Index width = ceil_div(problem.x.outputs, strips);
    runs = ceil_div(width, std::max<Index>(fitting, 1));
    pixels = ceil_div(width, runs);
  }

  Index per_chunk(const Problem& problem) const { return strips * problem.y.outputs * runs; }
  Index count(const Problem& problem) const { return problem.batch * chunks * per_chunk(problem); }
};

template <class T>
class Block {
 public:
  Block(const Problem& problem, const Blocking& blocking)
      : problem(problem),
        blocking(blocking),
        capacity(round_up(blocking.pixels * blocking.groups * problem.taps, kLanes<T>)),
        offset_buffer(2 * capacity),
        mask_buffer(capacity),
        feature_buffer(blocking.pixels * blocking.groups * problem.depth),
        taps_(capacity),
        steps_(2 * capacity),
        columns_(capacity) {
    const Axis &y = problem.y, &x = problem.x;
    Index tap = 0;
    for (Index i = 0; i < x.kernel; ++i) {
      for (Index j = 0; j < y.kernel; ++j) {
        if (problem.remove_center && i == x.kernel / 2 && j == y.kernel / 2) continue;
        steps_[tap] = T(j * y.dilation - y.centre()), steps_[capacity + tap++] = T(i * x.dilation - x.centre());
      }
    }
    for (; tap < capacity; ++tap) {
      steps_[tap] = steps_[tap - problem.taps], steps_[capacity + tap] = steps_[capacity + tap - problem.taps];
    }
    const Index per_pixel = blocking.groups * problem.taps;
    for (Index i = 0; i < blocking.pixels; ++i) std::fill_n(columns_ + i * per_pixel, per_pixel, T(i * x.stride));
  }

  // False if the block lies past the output's right edge.
  bool select(Index index) {
    const Index run = peel(index, blocking.runs);
    row = peel(index, problem.y.outputs);
    column_ = (peel(index, blocking.strips) * blocking.runs + run) * blocking.pixels;
    group_ = peel(index, blocking.chunks) * blocking.groups;
    n = index;
    pixels_ = std::min(blocking.pixels, problem.x.outputs - column_);
    count = pixels_ * blocking.groups * problem.taps;
    return pixels_ > 0;
  }

  // These reach the block's part of a tensor that has `per_group` values for each pixel and group: in place if it is
  // one run of whole vectors of T, or else through the buffer.
  T* target(const Tensor& tensor, Index per_group, T* buffer) const {
    const bool run = tensor.strides[3] == 1 && (pixels_ == 1 || tensor.strides[2] == blocking.groups * per_group);
    if (!tensor || !run || count % kLanes<T> || !tensor.holds<T>()) return buffer;
    return static_cast<T*>(tensor.data) + tile(tensor, per_group, row).origin;
  }
  const T* read(const Tensor& tensor, Index per_group, T* buffer) const {
    const T* values = target(tensor, per_group, buffer);
    if (values == buffer) tensor.read(tile(tensor, per_group, row), buffer, blocking.groups * per_group);
    return values;
  }
  void write(const Tensor& tensor, Index per_group, const T* target) const {
    if (!tensor) return;
    const Tile part = tile(tensor, per_group, row);
    if (target != tensor.address(part.origin)) tensor.write(part, target, part.columns);
  }
  void read_taps() {
    offsets = read(problem.offset, 2 * problem.taps, offset_buffer),
    masks = read(problem.mask, problem.taps, mask_buffer);
  }

  // Queues what the block below this one will read: its offsets, masks and features, and the map further down.
  void look_ahead(const Tensor& map, const Tensor& per_output) {
    lookahead.restart(pixels_);
    const Index top = problem.y.anchor(row) + kRowsAhead, left = problem.x.anchor(column_);
    for (Index y = top; y < top + std::min<Index>(problem.y.stride, 2); ++y) {
      const Index columns = pixels_ * std::min<Index>(problem.x.stride, 2), channels = blocking.groups * problem.depth;
      lookahead.add(map, {map.at(n, y, left, group_ * problem.depth), columns, map.strides[2], channels, 1});
    }
    look_ahead(problem.offset, 2 * problem.taps);
    look_ahead(problem.mask, problem.taps);
    look_ahead(per_output, problem.depth);
  }
  void look_ahead(const Tensor& tensor, Index per_group) {
    if (tensor && tensor.strides[3] == 1) lookahead.add(tensor, tile(tensor, per_group, row + 1));
  }

  bilinear::Taps<T> taps() const { return taps_.view(); }

  // Calls body(tap, ys, xs) for each vector of taps, on a map cut to `rows`.
  template <class F>
  ACCELOPS_INLINE void locate(Range rows, F body) const {
    const T scale = T(problem.scale), *pairs = offsets, *y_steps = steps_, *x_steps = steps_ + capacity;
    const T *columns = columns_, top = problem.y.anchor(row), left = problem.x.anchor(column_);
    const bilinear::Window<T> y_window(rows), x_window(problem.x.whole());
    for (Index tap = 0, end = count; tap < end; tap += kLanes<T>) {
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
        for (Index at = first + channel; at < last; at += depth, tap += taps, unit += depth) {
          body(width, at, Range{tap, tap + taps}, unit);
        }
      }
    });
  }

  bool finite(const T* features) const { return all_finite(features, pixels_ * blocking.groups * problem.depth); }

  const Problem& problem;
  const Blocking& blocking;
  const Index capacity;
  Buffer<T> offset_buffer, mask_buffer, feature_buffer;
  const T *offsets = nullptr, *masks = nullptr;
  Lookahead lookahead;
  Index n = 0, row = 0, count = 0;  // the block's sample, output row and number of taps

 private:
  Tile tile(const Tensor& tensor, Index per_group, Index row) const {
    const Index origin = tensor.at(n, row, column_, group_ * per_group);
    return {origin, pixels_, tensor.strides[2], blocking.groups * per_group, tensor.strides[3]};
  }

  bilinear::TapBuffer<T> taps_;
  Buffer<T> steps_;    // each tap's y from the centre, then each one's x
  Buffer<T> columns_;  // each tap's anchor, from the block's first
  Index column_ = 0, group_ = 0, pixels_ = 0;
};

}  // namespace accelops::dcnv3
