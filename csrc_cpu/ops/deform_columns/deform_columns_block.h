// The block that each pass works on: some taps of one group, for a few neighbouring outputs of one row. The outputs
// lie in the lanes while the taps are placed (`bilinear.h`), and then each tap is walked across its channels.
#pragma once

#include "bilinear.h"
#include "lookahead.h"
#include "ops/deform_columns/arguments.h"
#include "window.h"

namespace accelops::deform_columns {

using bilinear::Cells;
using bilinear::Map;

// A block's arrays then leave half of L1 to the map, and their rows spread over all of its sets.
constexpr Index kBlockPixels = 80, kBlockTaps = 9;
constexpr Index kCapacity = kBlockPixels * kBlockTaps;
constexpr Index kFewestPixels = 16;      // the widest vector's
constexpr Index kStripBytes = 16 << 10;  // of one row of the map: the rows that taps reach then stay in L2
constexpr Index kRowsAhead = 7;          // learned offsets seldom reach further than this
constexpr Index kStepPixels = 4;         // between two steps of the prefetching

// Where a block lies. One past the output's right edge has no pixels.
struct Place {
  Index n, group, row;
  Range pixels, taps;
};

struct Problem {
  Tensor input, offset, mask;
  Tensor columns;  // or their gradient
  WindowAxis<Index> y, x;
  Index maps, groups, depth, taps;  // a map is one group of one sample
  bool open_border;
  Index block_taps, block_pixels;
  Index runs, strips;  // blocks across a strip, and strips across the output

  Problem(const Inputs& arguments, const TensorArgument& columns)
      : input(arguments.input),
        offset(arguments.offset),
        mask(arguments.mask),
        columns(columns),
        y(axis(arguments, 0)),
        x(axis(arguments, 1)),
        maps(input.shape[0] * input.shape[1]),
        groups(input.shape[1]),
        depth(input.shape[4]),
        taps(y.kernel * x.kernel),
        open_border(arguments.open_border),
        block_taps(even_size(taps, kBlockTaps)) {
    const Index strip = std::max(kStripBytes / (depth * input.element_bytes()), kFewestPixels);
    block_pixels = round_up(even_size(x.outputs, std::min(strip, kBlockPixels)), kFewestPixels);
    runs = even_size(ceil_div(x.outputs, block_pixels), strip / block_pixels);
    strips = ceil_div(x.outputs, runs * block_pixels);
  }

  Index blocks_per_map() const { return strips * y.outputs * runs * ceil_div(taps, block_taps); }
  double multiply_adds() const { return 4.0 * maps * y.outputs * x.outputs * taps * std::max<Index>(depth, 8); }

  // The blocks go along a strip of columns, down its rows, on to the next strip, and then to the next map.
  Place place(Index index) const {
    const Range some = next_piece(index, taps, block_taps);
    const Index run = peel(index, runs);
    const Index row = peel(index, y.outputs);
    const Index first = std::min((peel(index, strips) * runs + run) * block_pixels, x.outputs);
    return {index / groups, index % groups, row, {first, std::min(first + block_pixels, x.outputs)}, some};
  }

  // The block's part of a tensor that has so many values for each tap.
  Tile tile(const Tensor& tensor, Index values, const Place& at) const {
    const Index origin = tensor.at(at.n, (at.group * taps + at.taps.begin) * values, at.row, at.pixels.begin);
    return {origin, at.taps.size() * values, tensor.strides[1], at.pixels.size(), tensor.strides[3]};
  }

  Tile column_tile(const Place& at) const {
    const Index origin = columns.at(at.n, at.row * x.outputs + at.pixels.begin, at.group, at.taps.begin);
    return {origin, at.pixels.size(), columns.strides[1], at.taps.size() * depth, 1};
  }

 private:
  static WindowAxis<Index> axis(const Inputs& arguments, int i) {
    return {arguments.input.shape[2 + i], arguments.offset.shape[2 + i], arguments.kernel_size[i],
            -arguments.origin[i],         arguments.stride[i],           arguments.dilation[i]};
  }
};

// In a block's arrays, a tap has a row of `kBlockPixels`. Its offsets have two, for dy and dx.
template <class T>
class Block {
 public:
  explicit Block(const Problem& problem) : problem(problem) {
    if (!problem.mask) std::fill_n(&masks[0], kCapacity, 1);
  }

  // Reads the block's offsets and masks, and queues those of the next. It is false if the block is empty.
  bool select(Index index) {
    at_ = problem.place(index);
    next_ = problem.place(index + 1);
    if (!at_.pixels.size()) return false;
    problem.offset.read(problem.tile(problem.offset, 2, at_), &offsets[0], kBlockPixels);
    if (problem.mask) problem.mask.read(problem.tile(problem.mask, 1, at_), &masks[0], kBlockPixels);
    lookahead_.restart(ceil_div(at_.pixels.size(), kStepPixels));
    look_ahead(problem.offset, problem.mask);
    // The columns of a single group are one stream, which the hardware follows.
    if (problem.groups > 1) lookahead_.add(problem.columns, problem.column_tile(next_));
    return true;
  }

  // Writes the gradients that have taken the place of the offsets and the masks.
  void write_taps(const Tensor& grad_offset, const Tensor& grad_mask) const {
    if (grad_offset) grad_offset.write(problem.tile(grad_offset, 2, at_), &offsets[0], kBlockPixels);
    if (grad_mask) grad_mask.write(problem.tile(grad_mask, 1, at_), &masks[0], kBlockPixels);
  }

  void look_ahead(const Tensor& offset, const Tensor& mask) {
    if (offset) lookahead_.add(offset, problem.tile(offset, 2, next_));
    if (mask) lookahead_.add(mask, problem.tile(mask, 1, next_));
  }

  // The block's map in the input or in its gradient, cut to `rows`. It queues a row further down.
  template <class U>
  Map<U> map_in(const Tensor& maps, Range rows) {
    const Index origin = maps.at(at_.n, at_.group);
    const Index ahead = maps.at(0, 0, problem.y.anchor(at_.row) + kRowsAhead, problem.x.anchor(at_.pixels.begin));
    const bool adjacent = maps.strides[3] == problem.depth;
    const Index step = kStepPixels * problem.depth;
    if (adjacent) lookahead_.add(maps, {origin + ahead, ceil_div(at_.pixels.size(), kStepPixels), step, step, 1});
    return {static_cast<U*>(maps.data) + origin, maps.strides[2], maps.strides[3], rows, problem.x.whole()};
  }

  // Calls body(tap, its dy, ys, xs) for each vector of taps, on a map cut to `rows`. Its dx is a row after its dy.
  template <class F>
  ACCELOPS_INLINE void locate(Range rows, F body) const {
    const WindowAxis<Index> y = problem.y, x = problem.x;
    const bilinear::Window<T> y_window(rows, problem.open_border), x_window(x.whole(), problem.open_border);
    Vec<T> lanes;
    unroll<kLanes<T>>([&](int i) ACCELOPS_LAMBDA { lanes[i] = T(i); });
    const Place at = at_;
    const Index count = at.pixels.size();
    const Vec<T> last = Vec<T>{} + T(count - 1);
    T* const pairs = offsets;
    Index i = at.taps.begin / x.kernel, j = at.taps.begin % x.kernel;
    for (Index k = 0; k < at.taps.size(); ++k) {
      const T top = T(y.pixel(at.row, i)), left = T(x.pixel(at.pixels.begin, j));
      for (Index pixel = 0; pixel < count; pixel += kLanes<T>) {
        T* const dy = pairs + 2 * k * kBlockPixels + pixel;
        const Vec<T> anchors = lesser(lanes + T(pixel), last) * T(x.stride) + left;
        body(k * kBlockPixels + pixel, dy, y_window.locate(Vec<T>{} + top, load(dy)),
             x_window.locate(anchors, load(dy + kBlockPixels)));
      }
      if (++j < x.kernel) continue;
      j = 0;
      ++i;
    }
  }

  // `Marked` also notes which corners each tap reads, and may then return false: no tap reads any.
  template <bool Marked, class U>
  ACCELOPS_NOINLINE bool weigh(const Map<U> map, Range rows) {
    const bilinear::Taps<T> taps = placed.view();
    const T* mask = masks;
    IntVec<T> reached{};
    locate(rows, [&](Index tap, T*, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      taps.place(tap, ys, xs, map);
      taps.weigh(tap, ys, xs, load(mask + tap));
      if (Marked) taps.mark(tap, ys, xs);
      if (Marked) reached |= ys.read[0] | ys.read[1];
    });
    bool any = !Marked;
    unroll<kLanes<T>>([&](int i) ACCELOPS_LAMBDA { any |= reached[i] != 0; });
    return any;
  }

  // Calls body(tap, its column from `channel` on) for each tap.
  template <class F>
  ACCELOPS_INLINE void each_tap(Index channel, F body) {
    const Tile tile = problem.column_tile(at_);
    const Index depth = problem.depth, end = at_.taps.size() * kBlockPixels;
    T* const first = static_cast<T*>(problem.columns.data) + tile.origin + channel;
    for (Index pixel = 0; pixel < tile.rows; ++pixel) {
      if (pixel % kStepPixels == 0) lookahead_.step();
      T* column = first + pixel * tile.row_stride;
      for (Index tap = pixel; tap < end; tap += kBlockPixels) {
        body(tap, column);
        column += depth;
      }
    }
  }

  const Problem& problem;
  Buffer<T> offsets{2 * kCapacity}, masks{kCapacity};
  bilinear::TapBuffer<T> placed{kCapacity};

 private:
  Lookahead lookahead_;
  Place at_{}, next_{};
};

}  // namespace accelops::deform_columns
