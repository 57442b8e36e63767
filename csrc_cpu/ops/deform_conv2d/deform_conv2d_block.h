// A block and the taps of one of its groups of offsets. The pixels lie in the lanes while the taps are placed
// (`bilinear.h`), and then each tap is walked across a chunk's channels.
#pragma once

#include "deform_conv2d_maps.h"
#include "deform_conv2d_product.h"
#include "lookahead.h"

namespace accelops::deform_conv2d {

using bilinear::Cells;
using bilinear::Channels;
using bilinear::Corners;
using bilinear::Map;

constexpr Index kReach = 6;  // Learned offsets seldom reach further than this.

enum class Whose { kThisBlock, kNextBlock };

// The taps of one group of offsets at one block.
struct Target {
  Place at;
  Index offset_group;
};

// In a block's arrays, a tap has a row of `pitch_` pixels. Its offsets have two rows, for dy and dx.
template <class T>
class Block {
 public:
  explicit Block(const Problem<T>& problem)
      : problem_(problem),
        pitch_(pitch_for<T>(problem.capacity())),
        storage_((2 + 3 * problem.taps) * pitch_),
        placed_(problem.taps * pitch_) {
    if (!problem.mask) std::fill_n(masks_, problem.taps * pitch_, 1);
  }

  const Place& select(Index index) {
    at_ = problem_.place(index);
    next_ = problem_.place(index + 1);
    offset_group_ = -1;
    Index pixel = 0;
    for (Index row = at_.rows.begin; row < at_.rows.end; ++row) {
      for (Index column = at_.columns.begin; column < at_.columns.end; ++column, ++pixel) {
        tops_[pixel] = T(problem_.y.pixel(row, 0));
        lefts_[pixel] = T(problem_.x.pixel(column, 0));
      }
    }
    return at_;
  }

  // These move the block's pixels of an output or of its gradient, with a row of `outputs` for each pixel.
  void read_outputs(const Tensor& tensor, Range outputs, Matrix<T> to) const {
    each_row(tensor, outputs, at_,
             [&](const Tile& tile, Index pixel) { tensor.read(transposed(tile), to.row(pixel), to.pitch); });
  }
  void write_outputs(const Tensor& tensor, Range outputs, Matrix<T> from) const {
    each_row(tensor, outputs, at_,
             [&](const Tile& tile, Index pixel) { tensor.write(transposed(tile), from.row(pixel), from.pitch); });
  }

  // The `queue` functions list what `step` prefetches, over so many of its calls.
  void queue_outputs(const Tensor& tensor, Whose whose, Index steps) {
    of_outputs_.restart(steps);
    each_row(tensor, {0, tensor.shape[1]}, whose == Whose::kNextBlock ? next_ : at_,
             [&](const Tile& tile, Index) { of_outputs_.add(tensor, tile); });
  }

  // Queues the taps that follow the chunk's among these groups, and returns which they are.
  Target queue_taps(const Chunk& chunk, Range offset_groups, Index steps) {
    const bool last = chunk.offset_group + 1 == offset_groups.end;
    const Target next = last ? Target{next_, offset_groups.begin} : Target{at_, chunk.offset_group + 1};
    of_taps_.restart(steps);
    queue_planes(problem_.offset, problem_.mask, next);
    return next;
  }

  Target target(const Chunk& chunk) const { return {at_, chunk.offset_group}; }

  void queue_planes(const Tensor& offset, const Tensor& mask, const Target& target) {
    each_row(offset, planes(target.offset_group, 2), target.at,
             [&](const Tile& tile, Index) { of_taps_.add(offset, tile); });
    each_row(mask, planes(target.offset_group, 1), target.at,
             [&](const Tile& tile, Index) { of_taps_.add(mask, tile); });
  }

  // Queues the rows that the block above the target has not read.
  void queue_map(const Maps<T>& maps, const Target& target) {
    const Place& at = target.at;
    const Index top = problem_.y.anchor(at.rows.begin) + kReach, left = problem_.x.anchor(at.columns.begin);
    const Range ys{top, top + at.rows.size()}, xs{left - kReach, left + at.columns.size() + kReach};
    if (maps) of_taps_.add_abreast(maps.memory(), maps.tile(at.n, target.offset_group, ys, xs));
  }

  void step() {
    of_taps_.step();
    of_outputs_.step();
  }

  // Fills the chunk's columns.
  void sample(const Maps<T>& maps, const Chunk& chunk, Matrix<T> columns) {
    const Map<const T> map = maps.template of<const T>(at_.n, chunk.offset_group, problem_.y.whole());
    place<false>(chunk, map, problem_.y.whole());
    if (gather<false>(map, chunk, columns)) return;
    place<true>(chunk, map, problem_.y.whole());
    gather<true>(map, chunk, columns);
  }

  // Adds the products of the taps' corners with their columns' gradient to `dots`, which has 4 for each tap.
  ACCELOPS_NOINLINE void dot(const Maps<T>& maps, const Chunk& chunk, Matrix<T> grads, T* dots) {
    const Map<const T> map = maps.template of<const T>(at_.n, chunk.offset_group, problem_.y.whole());
    place<false>(chunk, map, problem_.y.whole());
    const bilinear::Taps<T> taps = placed_.view();
    each_width<Channels, T, 4>(chunk.channels.size(), [&](auto width, Index channel) ACCELOPS_LAMBDA {
      const Index in_map = first_channel(chunk) + channel;
      each_tap(chunk, channel, grads, [&](Index tap, const T* grad) ACCELOPS_LAMBDA {
        width.dot(map, in_map, taps, {tap, tap + 1}, grad, dots);
      });
    });
  }

  Index count_dots() const { return 4 * problem_.taps * pitch_; }

  // Writes the taps' gradients, which take the place of their offsets and masks, and clears `dots`.
  ACCELOPS_NOINLINE void differentiate(T* dots, const Tensor& grad_offset, const Tensor& grad_mask) {
    T* const masks = masks_;
    const Index pitch = pitch_;
    const bool for_masks = bool(grad_mask);  // Otherwise they may be the ones that stand for no mask.
    locate(problem_.y.whole(), [&](Index tap, T* dy, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      const auto grads = bilinear::tap_gradients<T>(dots + 4 * tap, ys, xs, load(masks + tap));
      unroll<4>([&](int i) ACCELOPS_LAMBDA { store(dots + 4 * tap + i * kLanes<T>, Vec<T>{}); });
      store(dy, grads.y);
      store(dy + pitch, grads.x);
      if (for_masks) store(masks + tap, grads.mask);
    });
    each_row(grad_offset, planes(offset_group_, 2), at_,
             [&](const Tile& tile, Index pixel) { grad_offset.write(tile, offsets_ + pixel, pitch_); });
    each_row(grad_mask, planes(offset_group_, 1), at_,
             [&](const Tile& tile, Index pixel) { grad_mask.write(tile, masks_ + pixel, pitch_); });
  }

  // Adds the gradient of the chunk's columns to the taps' corners that lie in `rows`.
  void scatter(const Maps<T>& sums, Range rows, const Chunk& chunk, Matrix<T> grads) {
    const Map<T> map = sums.template of<T>(at_.n, chunk.offset_group, rows);
    // Most of the taps miss a band, and only the guarded loop skips them.
    if (rows == problem_.y.whole()) {
      place<false>(chunk, map, rows);
      if (is_finite(chunk, grads)) return add<false>(map, chunk, grads);
    }
    place<true>(chunk, map, rows);
    if (placement_.reaches) add<true>(map, chunk, grads);
  }

 private:
  // What the taps were last placed for.
  struct Placement {
    Index row_stride, pixel_stride;
    bool marked, reaches;
  };

  // Places the taps of the chunk's group on a map cut to `rows`, unless they are placed so. `Marked` also notes which
  // corners each tap reads. A block keeps to the same rows.
  template <bool Marked, class U>
  void place(const Chunk& chunk, const Map<U>& map, Range rows) {
    if (std::exchange(offset_group_, chunk.offset_group) != chunk.offset_group) {
      const Tensor &offset = problem_.offset, &mask = problem_.mask;
      each_row(offset, planes(offset_group_, 2), at_,
               [&](const Tile& tile, Index pixel) { offset.read(tile, offsets_ + pixel, pitch_); });
      each_row(mask, planes(offset_group_, 1), at_,
               [&](const Tile& tile, Index pixel) { mask.read(tile, masks_ + pixel, pitch_); });
    } else if (placement_.row_stride == map.row_stride && placement_.pixel_stride == map.pixel_stride) {
      if (placement_.marked || !Marked) return;
    }
    placement_ = {map.row_stride, map.pixel_stride, Marked, weigh<Marked>(map, rows)};
  }

  // Returns whether any tap reads the rows, if they are `Marked`.
  template <bool Marked, class U>
  ACCELOPS_NOINLINE bool weigh(const Map<U> map, Range rows) {
    const bilinear::Taps<T> taps = placed_.view();
    const T* masks = masks_;
    IntVec<T> reached{};
    locate(rows, [&](Index tap, T*, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      taps.place(tap, ys, xs, map);
      taps.weigh(tap, ys, xs, load(masks + tap));
      if (Marked) taps.mark(tap, ys, xs);
      if (Marked) reached |= ys.read[0] | ys.read[1];
    });
    bool any = false;
    unroll<kLanes<T>>([&](int i) ACCELOPS_LAMBDA { any |= reached[i] != 0; });
    return any;
  }

  // Whether zero times any of these is zero, so that `add` need not be `Guarded`.
  bool is_finite(const Chunk& chunk, Matrix<T> grads) const {
    bool finite = all_finite(masks_ + chunk.taps.begin * pitch_, chunk.taps.size() * pitch_);
    for (Index pixel = 0; pixel < at_.pixels(); ++pixel) finite &= all_finite(grads.row(pixel), chunk.terms());
    return finite;
  }

  template <bool Guarded>
  ACCELOPS_NOINLINE void add(const Map<T> map, const Chunk& chunk, Matrix<T> grads) const {
    const bilinear::Taps<T> taps = placed_.view();
    each_width<Channels, T, Guarded ? 2 : 4>(chunk.channels.size(), [&](auto width, Index channel) ACCELOPS_LAMBDA {
      const Corners<T> corners(map, first_channel(chunk) + channel);
      each_tap(chunk, channel, grads, [&](Index tap, const T* grad) ACCELOPS_LAMBDA {
        if (!Guarded || taps.reads[tap]) width.template scatter<Guarded>(corners, 0, taps, tap, grad);
      });
    });
  }

  Index first_channel(const Chunk& chunk) const { return chunk.channels.begin - chunk.offset_group * problem_.depth; }

  // A group's channels in a tensor that has so many values for each tap.
  Range planes(Index offset_group, Index values) const {
    return {offset_group * problem_.taps * values, (offset_group + 1) * problem_.taps * values};
  }

  // Calls body(tile, its first pixel) for a block of a tensor (N, channels, Ho, Wo), with a row for each channel.
  template <class F>
  static void each_row(const Tensor& tensor, Range channels, const Place& at, F body) {
    if (!tensor) return;
    const Index width = at.columns.size();
    const Index rows_at_once = tensor.strides[2] == width * tensor.strides[3] ? at.rows.size() : 1;
    for (Index i = 0; i < at.rows.size(); i += rows_at_once) {
      const Index origin = tensor.at(at.n, channels.begin, at.rows.begin + i, at.columns.begin);
      body(Tile{origin, channels.size(), tensor.strides[1], rows_at_once * width, tensor.strides[3]}, i * width);
    }
  }

  // Calls body(tap, its dy, ys, xs) for each vector of taps, on a map cut to `rows`.
  template <class F>
  ACCELOPS_INLINE void locate(Range rows, F body) const {
    const WindowAxis<Index> y = problem_.y, x = problem_.x;
    const bilinear::Window<T> y_window(rows, problem_.open_border), x_window(x.whole(), problem_.open_border);
    const Index pixels = at_.pixels(), pitch = pitch_;
    const T *tops = tops_, *lefts = lefts_;
    T* dy = offsets_;
    Index first = 0;
    for (Index i = 0; i < y.kernel; ++i) {
      for (Index j = 0; j < x.kernel; ++j) {
        const T down = T(i * y.dilation), right = T(j * x.dilation);
        for (Index pixel = 0; pixel < pixels; pixel += kLanes<T>) {
          body(first + pixel, dy + pixel, y_window.locate(load(tops + pixel) + down, load(dy + pixel)),
               x_window.locate(load(lefts + pixel) + right, load(dy + pitch + pixel)));
        }
        first += pitch;
        dy += 2 * pitch;
      }
    }
  }

  // Calls body(tap, its column from the chunk's `channel` on) for each of the chunk's taps.
  template <class F>
  ACCELOPS_INLINE void each_tap(const Chunk& chunk, Index channel, Matrix<T> columns, F body) const {
    const Index pixels = at_.pixels(), pitch = pitch_, step = chunk.channels.size();
    const Index first = chunk.taps.begin * pitch, end = chunk.taps.end * pitch;
    T* top = columns.data + channel;
    for (Index row = first; row < end; row += pitch) {
      T* column = top;
      for (Index tap = row; tap < row + pixels; ++tap) {
        body(tap, column);
        column += columns.pitch;
      }
      top += step;
    }
  }

  // Returns whether all that it has stored is finite. A sum of it shows that; if it overflows, work is only done twice.
  template <bool Guarded>
  ACCELOPS_NOINLINE bool gather(const Map<const T> map, const Chunk& chunk, Matrix<T> columns) const {
    const bilinear::Taps<T> taps = placed_.view();
    bool finite = true;
    each_width<Channels, T, Guarded ? 1 : 4>(chunk.channels.size(), [&](auto width, Index channel) ACCELOPS_LAMBDA {
      const Corners<const T> corners(map, first_channel(chunk) + channel);
      typename decltype(width)::V total{};
      each_tap(chunk, channel, columns, [&](Index tap, T* column) ACCELOPS_LAMBDA {
        total += width.template sample<Guarded>(corners, taps, tap, column);
      });
      T lanes[sizeof total / sizeof(T)];
      store(lanes, total);
      finite &= Guarded || all_finite(lanes, std::size(lanes));
    });
    return finite;
  }

  const Problem<T>& problem_;
  const Index pitch_;
  Buffer<T> storage_;
  T *const tops_ = storage_, *const lefts_ = tops_ + pitch_;  // Each pixel's first tap lies there, before its offset.
  T *const offsets_ = lefts_ + pitch_, *const masks_ = offsets_ + 2 * problem_.taps * pitch_;
  bilinear::TapBuffer<T> placed_;
  Place at_{}, next_{};
  Index offset_group_ = -1;  // The arrays hold this one's offsets and masks.
  Placement placement_{};
  Lookahead of_taps_, of_outputs_;
};

}  // namespace accelops::deform_conv2d
