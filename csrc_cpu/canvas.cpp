#include "canvas.h"

#include "formats.h"

namespace accelops {
namespace {

// The part of a patch that lies inside the map, in elements of the tensor.
struct Box {
  Index origin, rows, row_stride, columns, column_stride, channels, channel_stride;

  Box(const Tensor& tensor, const Patch& patch, Range ys, Range xs)
      : origin(tensor.at(patch.n, patch.channel, ys.begin, xs.begin)),
        rows(ys.size()),
        row_stride(tensor.strides[2]),
        columns(xs.size()),
        column_stride(columns > 1 ? tensor.strides[3] : 1),
        channels(patch.channels),
        channel_stride(tensor.strides[1] * patch.channel_step) {}

  bool rows_adjoin() const { return rows == 1 || row_stride == columns * column_stride; }
};

// Moves vectors and elements between a tensor in `Format` and a canvas, in the direction of `Reading`.
template <class Format, class T, bool Reading>
struct Mover {
  static constexpr int kN = kLanes<T>;
  using Stored = typename Format::Stored;
  static constexpr Index kSize = sizeof(Stored);

  static ACCELOPS_INLINE Vec<T> get(const char* from) { return Format::widen(load_as<Vec<Stored, kN>>(from)); }

  static ACCELOPS_INLINE void vector(char* stored, T* pixel) {
    if constexpr (Reading) {
      store(pixel, get(stored));
    } else {
      store(stored, Format::narrow(load(pixel)));
    }
  }

  // Up to a vector of channels that are not side by side.
  static ACCELOPS_INLINE void lanes(char* stored, Index stride, Index count, T* pixel) {
    if constexpr (Reading) {
      Vec<Stored, kN> values{};
      unroll<kN>([&](int i) ACCELOPS_LAMBDA { values[i] = load_as<Stored>(stored + (i < count ? i : 0) * stride); });
      store(pixel, Format::widen(values));
    } else {
      const auto values = Format::narrow(load(pixel));
      for (Index i = 0; i < count; ++i) store(stored + i * stride, Stored{values[i]});
    }
  }

  // `count` >= kN adjacent pixels of up to kN planes, which fill rows of `columns` on the canvas.
  static ACCELOPS_NOINLINE void planes(char* stored, Index stride, Index channels, Index count, Index columns, T* pixel,
                                       Index pitch) {
    // Lanes past the last channel use its plane too; they are written first, and it then overwrites them.
    char* plane[kN];
    unroll<kN>([&](Index i) ACCELOPS_LAMBDA { plane[i] = stored + std::min(i, channels - 1) * stride; });
    const Index gap = pitch - columns * kN;
    Index left = columns;  // in this row
    const auto square = [&](Index at) ACCELOPS_LAMBDA {
      Vec<T> square[kN];
      if constexpr (Reading) {
        unroll<kN>([&](int i) ACCELOPS_LAMBDA { square[i] = get(plane[i] + at * kSize); });
        transpose<T>(square);
      }
      const auto move = [&](int i, T* place) ACCELOPS_LAMBDA {
        if constexpr (Reading) {
          store(place, square[i]);
        } else {
          square[i] = load(place);
        }
      };
      if (left > kN) {
        unroll<kN>([&](int i) ACCELOPS_LAMBDA { move(i, pixel + i * kN); });
        pixel += kN * kN;
        left -= kN;
      } else {
        unroll<kN>([&](int i) ACCELOPS_LAMBDA {
          move(i, pixel);
          pixel += kN;
          if (!--left) {
            left = columns;
            pixel += gap;
          }
        });
      }
      if constexpr (!Reading) {
        transpose<T>(square);
        unroll<kN>([&](int i)
                       ACCELOPS_LAMBDA { store(plane[kN - 1 - i] + at * kSize, Format::narrow(square[kN - 1 - i])); });
      }
    };
    for (Index at = 0; at < count; at += kN) {
      for (; at > count - kN; --at) {  // the last square overlaps its neighbour
        if (left == columns) {
          left = 0;
          pixel -= gap;
        }
        ++left;
        pixel -= kN;
      }
      square(at);
    }
  }

  static void move(void* data, const Box box, T* canvas, Index pitch, Index sheet) {
    char* const first = static_cast<char*>(data);
    const Index stride = box.channel_stride * kSize, whole = stride == kSize ? box.channels / kN : 0;
    const auto each_pixel = [&](auto body) ACCELOPS_LAMBDA {
      for (Index y = 0; y < box.rows; ++y) {
        char* stored = first + y * box.row_stride * kSize;
        for (T *pixel = canvas + y * pitch, *end = pixel + box.columns * kN; pixel < end; pixel += kN) {
          body(stored, pixel);
          stored += box.column_stride * kSize;
        }
      }
    };
    if (whole) {
      each_pixel([&](char* stored, T* pixel) ACCELOPS_LAMBDA {
        Index v = 0;
        const auto next = [&](int) ACCELOPS_LAMBDA {
          vector(stored + v * kN * kSize, pixel);
          pixel += sheet;
          ++v;
        };
        while (v + 4 <= whole) unroll<4>(next);
        while (v < whole) next(0);
      });
    }
    for (Index v = whole; v * kN < box.channels; ++v) {
      const Index channels = std::min<Index>(box.channels - v * kN, kN), rows = box.rows_adjoin() ? box.rows : 1;
      if (box.column_stride == 1 && rows * box.columns >= kN) {
        for (Index y = 0; y < box.rows; y += rows) {
          planes(first + v * kN * stride + y * box.row_stride * kSize, stride, channels, rows * box.columns,
                 box.columns, canvas + v * sheet + y * pitch, pitch);
        }
      } else {
        each_pixel([&](char* stored, T* pixel)
                       ACCELOPS_LAMBDA { lanes(stored + v * kN * stride, stride, channels, pixel + v * sheet); });
      }
    }
  }
};

template <class T, bool Reading>
void move(const Tensor& tensor, Box box, T* canvas, Index pitch, Index sheet, bool overlap) {
  if (const Index whole = box.channels / kLanes<T>; overlap && whole && box.channels % kLanes<T>) {
    Box last = box;
    last.origin += (box.channels - kLanes<T>)*box.channel_stride;
    last.channels = kLanes<T>;
    move<T, Reading>(tensor, last, canvas + whole * sheet, pitch, sheet, false);
    box.channels = whole * kLanes<T>;
  }
  with_format<T>(tensor.dtype, [&](auto format) {
    Mover<decltype(format), T, Reading>::move(tensor.address(box.origin), box, canvas, pitch, sheet);
  });
}

}  // namespace

template <class T>
void Canvas<T>::read(const Tensor& tensor, const Patch& patch) {
  if (std::exchange(last_, patch) == patch) return;
  const Range ys = patch.ys.within({0, tensor.shape[2]}), xs = patch.xs.within({0, tensor.shape[3]});
  const bool any = ys.size() && xs.size();
  const Range rows = any ? Range{ys.begin - patch.ys.begin, ys.end - patch.ys.begin} : Range{};
  const Range columns = any ? Range{xs.begin - patch.xs.begin, xs.end - patch.xs.begin} : Range{};
  if (!(rows == ys_ && columns == xs_)) {  // clear what the last patch left and this one does not cover
    for (Index v = 0; v < depth_; ++v) {
      for (Index y = ys_.begin; y < ys_.end; ++y) {
        if (y >= rows.begin && y < rows.end && columns == xs_) continue;
        std::fill_n(sheet(v) + y * pitch + xs_.begin * kLanes<T>, xs_.size() * kLanes<T>, 0);
      }
    }
    ys_ = rows;
    xs_ = columns;
  }
  if (!any) return;
  move<T, true>(tensor, {tensor, patch, ys, xs}, data_ + rows.begin * pitch + columns.begin * kLanes<T>, pitch, sheet_,
                overlap_);
}

template <class T>
void Canvas<T>::write(const Tensor& tensor, const Patch& patch) const {
  move<T, false>(tensor, {tensor, patch, patch.ys, patch.xs}, data_, pitch, sheet_, overlap_);
}

template class Canvas<float>;
template class Canvas<double>;

}  // namespace accelops
