// A rectangle of an (N, C, H, W) tensor, held with pixels in the lanes: each channel is a sheet of its own.
//
// It is the counterpart of `Canvas`, for kernels that take either. A channels-last tensor is transposed in registers on
// its way in and out.
#pragma once

#include "canvas.h"

namespace accelops {

template <class T>
class Planes {
 public:
  // A kernel may write each row up to a multiple of `kSpill` elements, and read that far past any of its pixels.
  static constexpr Index kSpill = 4 * kLanes<T>;

  Planes(Index rows, Index columns, Index channels)
      : pitch(pitch_for<T>(round_up(columns, kSpill))),
        sheet_(pitch_for<T>(rows * pitch)),
        data_(channels * sheet_ + kSpill),
        channels_(channels) {}

  T* sheet(Index channel) const { return data_ + channel * sheet_; }

  // Pixels outside the map are zero.
  void read(const Tensor& tensor, const Patch& patch) {
    const Patch inside = patch_within(tensor, patch);
    const Range rows{inside.ys.begin - patch.ys.begin, inside.ys.end - patch.ys.begin};
    const Range columns{inside.xs.begin - patch.xs.begin, inside.xs.end - patch.xs.begin};
    clear_outside(rows, columns);
    if (!rows.size() || !columns.size()) return;
    T* const corner = data_ + rows.begin * pitch + columns.begin;
    each_tile(tensor, inside, [&](const Tile& tile, Index at, Index apart) { tensor.read(tile, corner + at, apart); });
  }

  void write(const Tensor& tensor, const Patch& patch) const {
    each_tile(tensor, patch, [&](const Tile& tile, Index at, Index apart) { tensor.write(tile, data_ + at, apart); });
  }

  // Adds to the pixels of one channel that the last `read` found inside the map.
  void add(Index channel, T value) {
    const Index whole = xs_.size() / kLanes<T> * kLanes<T>;
    Vec<T> last{};
    for (Index i = whole; i < xs_.size(); ++i) last[i - whole] = value;
    for (Index y = ys_.begin; y < ys_.end; ++y) {
      T* const row = sheet(channel) + y * pitch + xs_.begin;
      for (Index i = 0; i < whole; i += kLanes<T>) store(row + i, load(row + i) + value);
      store(row + whole, load(row + whole) + last);
    }
  }

  const Index pitch;

 private:
  static Patch patch_within(const Tensor& tensor, Patch patch) {
    patch.ys = patch.ys.within({0, tensor.shape[2]});
    patch.xs = patch.xs.within({0, tensor.shape[3]});
    return patch;
  }

  // Calls move(tile, its place in the first sheet, the pitch of its rows) for tiles that run along the tensor's memory.
  template <class F>
  void each_tile(const Tensor& tensor, const Patch& patch, F move) const {
    const auto strides = tensor.strides;
    const Index origin = tensor.at(patch.n, patch.channel, patch.ys.begin, patch.xs.begin);
    if (strides[1] == 1 && patch.channels > 1) {
      for (Index y = 0; y < patch.ys.size(); ++y) {
        move({origin + y * strides[2], patch.channels, 1, patch.xs.size(), strides[3]}, y * pitch, sheet_);
      }
    } else {
      for (Index c = 0; c < patch.channels; ++c) {
        move({origin + c * strides[1], patch.ys.size(), strides[2], patch.xs.size(), strides[3]}, c * sheet_, pitch);
      }
    }
  }

  // Clears what the last patch has left and the next one does not cover.
  void clear_outside(Range rows, Range columns) {
    if (!rows.size() || !columns.size()) rows = columns = {};
    if (rows == ys_ && columns == xs_) return;
    for (Index c = 0; c < channels_; ++c) {
      for (Index y = ys_.begin; y < ys_.end; ++y) {
        const auto clear = [&](Range part) { std::fill_n(sheet(c) + y * pitch + part.begin, part.size(), 0); };
        if (y < rows.begin || y >= rows.end) {
          clear(xs_);
        } else if (!(columns == xs_)) {
          clear(xs_.within({0, columns.begin}));
          clear(xs_.within({columns.end, pitch}));
        }
      }
    }
    ys_ = rows;
    xs_ = columns;
  }

  const Index sheet_;
  Buffer<T> data_;
  const Index channels_;
  Range ys_{}, xs_{};  // outside these, the sheets are known to be zero
};

}  // namespace accelops
