// The block that each pass works on: some taps of one group, for the outputs in one row of a strip. Neighbouring
// outputs lie in the lanes while the taps are placed (`bilinear.h`), and then each tap is walked across its channels.
#pragma once

#include "bilinear.h"
#include "lookahead.h"
#include "ops/deform_columns/arguments.h"
#include "window.h"

namespace accelops::deform_columns {

using bilinear::Cells;
using bilinear::Map;

constexpr Index kBlockPixels = 64, kBlockTaps = 9;  // a block's arrays then leave half of L1 to the map
constexpr Index kCapacity = kBlockPixels * kBlockTaps;
constexpr Index kStripBytes = 16 << 10;  // of one row of the map: the rows that taps reach then stay in L2
constexpr Index kRowsAhead = 7;          // learned offsets seldom reach further than this
constexpr Index kStepPixels = 4;         // between two steps of the prefetching

struct Problem {
  Tensor input, offset, mask;
  Tensor columns;  // or their gradient
  WindowAxis<Index> y, x;
  Index maps, groups, depth, taps;  // a map is one group of one sample
  bool open_border;
  Index strip, run;  // the most outputs and taps in a block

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
        strip(std::clamp<Index>(kStripBytes / (depth * input.element_bytes()), 16, kBlockPixels)),
        run(even_size(taps, kBlockTaps)) {}

  Index blocks_per_map() const { return ceil_div(x.outputs, strip) * y.outputs * ceil_div(taps, run); }
  double multiply_adds() const { return 4.0 * maps * y.outputs * x.outputs * taps * std::max<Index>(depth, 8); }

  // One of the maps of the input or of its gradient, cut to `rows`.
  template <class T>
  Map<T> map_of(const Tensor& tensor, Index map, Range rows) const {
    T* const data = static_cast<T*>(tensor.data) + tensor.at(map / groups, map % groups);
    return {data, tensor.strides[2], tensor.strides[3], rows, x.whole()};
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

  // The blocks go down the rows of a strip, then on to the next strip, and then to the next map.
  void select(Index index) {
    taps_ = next_piece(index, problem.taps, problem.run);
    row_ = peel(index, problem.y.outputs);
    pixels_ = next_piece(index, problem.x.outputs, problem.strip);
    map = index;
    group_ = peel(index, problem.groups);
    n_ = index;
    problem.offset.read(tile(problem.offset, 2, row_), &offsets[0], kBlockPixels);
    if (problem.mask) problem.mask.read(tile(problem.mask, 1, row_), &masks[0], kBlockPixels);
  }

  // Writes the gradients that have taken the place of the offsets and the masks.
  void write_taps(const Tensor& grad_offset, const Tensor& grad_mask) const {
    if (grad_offset) grad_offset.write(tile(grad_offset, 2, row_), &offsets[0], kBlockPixels);
    if (grad_mask) grad_mask.write(tile(grad_mask, 1, row_), &masks[0], kBlockPixels);
  }

  // Queues what the block below this one will need: its taps, its columns, and a map's row further down.
  void look_ahead(const Tensor& maps) {
    lookahead_.restart(ceil_div(pixels_.size(), kStepPixels));
    const Index first = maps.at(n_, group_, problem.y.anchor(row_) + kRowsAhead, problem.x.anchor(pixels_.begin));
    lookahead_.add(maps, {first, pixels_.size(), maps.strides[3], problem.depth, 1});
    look_ahead(problem.offset, 2);
    look_ahead(problem.mask, 1);
    const Tensor& columns = problem.columns;
    lookahead_.add(columns,
                   {first_column(row_ + 1), pixels_.size(), columns.strides[1], taps_.size() * problem.depth, 1});
  }
  void look_ahead(const Tensor& per_tap, Index values) {
    if (per_tap) lookahead_.add(per_tap, tile(per_tap, values, row_ + 1));
  }

  // Calls body(tap, its dy, ys, xs) for each vector of taps, on a map cut to `rows`. Its dx is a row after its dy.
  template <class F>
  ACCELOPS_INLINE void locate(Range rows, F body) const {
    const WindowAxis<Index>&y = problem.y, &x = problem.x;
    const bilinear::Window<T> y_window(rows, problem.open_border), x_window(x.whole(), problem.open_border);
    Vec<T> lanes;
    unroll<kLanes<T>>([&](int i) ACCELOPS_LAMBDA { lanes[i] = T(i); });
    const Index count = pixels_.size();
    const Vec<T> last = Vec<T>{} + T(count - 1);
    const T stride = T(x.stride);
    Index i = taps_.begin / x.kernel, j = taps_.begin % x.kernel;
    for (Index k = 0; k < taps_.size(); ++k) {
      const T top = T(y.pixel(row_, i)), left = T(x.pixel(pixels_.begin, j));
      for (Index pixel = 0; pixel < count; pixel += kLanes<T>) {
        T* const dy = offsets + 2 * k * kBlockPixels + pixel;
        const Vec<T> anchors = lesser(lanes + T(pixel), last) * stride + left;
        body(k * kBlockPixels + pixel, dy, y_window.locate(Vec<T>{} + top, load(dy)),
             x_window.locate(anchors, load(dy + kBlockPixels)));
      }
      if (++j < x.kernel) continue;
      j = 0;
      ++i;
    }
  }

  // `Marked` also notes which corners each tap reads.
  template <bool Marked, class U>
  ACCELOPS_NOINLINE void weigh(const Map<U> on, Range rows) {
    const bilinear::Taps<T> taps = placed.view();
    const T* mask = masks;
    locate(rows, [&](Index tap, T*, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      taps.place(tap, ys, xs, on);
      taps.weigh(tap, ys, xs, load(mask + tap));
      if (Marked) taps.mark(tap, ys, xs);
    });
  }

  // Calls body(tap, its column from `channel` on) for each tap.
  template <class F>
  ACCELOPS_INLINE void each_tap(Index channel, F body) {
    const Index depth = problem.depth, pitch = problem.columns.strides[1], end = taps_.size() * kBlockPixels;
    T* first = static_cast<T*>(problem.columns.data) + first_column(row_) + channel;
    for (Index pixel = 0, count = pixels_.size(); pixel < count; ++pixel) {
      if (pixel % kStepPixels == 0) lookahead_.step();
      T* column = first;
      for (Index tap = pixel; tap < end; tap += kBlockPixels) {
        body(tap, column);
        column += depth;
      }
      first += pitch;
    }
  }

  const Problem& problem;
  Buffer<T> offsets{2 * kCapacity}, masks{kCapacity};
  bilinear::TapBuffer<T> placed{kCapacity};
  Index map = 0;

 private:
  // The block's part of a tensor that has so many values for each tap.
  Tile tile(const Tensor& tensor, Index values, Index row) const {
    const Index origin = tensor.at(n_, (group_ * problem.taps + taps_.begin) * values, row, pixels_.begin);
    return {origin, taps_.size() * values, tensor.strides[1], pixels_.size(), tensor.strides[3]};
  }

  Index first_column(Index row) const {
    return problem.columns.at(n_, row * problem.x.outputs + pixels_.begin, group_, taps_.begin);
  }

  Lookahead lookahead_;
  Range taps_{}, pixels_{};
  Index n_ = 0, group_ = 0, row_ = 0;
};

}  // namespace accelops::deform_columns
