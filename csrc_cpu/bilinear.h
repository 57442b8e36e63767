// Bilinear taps on a channels-last map: placing them, with taps in the lanes, and then reading or adding to their
// corners, with channels in the lanes.
//
// A tap's 2 by 2 cell is slid until it lies inside the map, and the corners that the tap does not read get a weight of
// zero. So a tap is one address and four weights, and the inner loops have no branch. Zero times a NaN would spread
// that NaN, so where one turns up the caller runs the block as `Guarded`, which skips those corners.
#pragma once

#include "launch.h"

namespace accelops::bilinear {

// A vector of taps along one axis.
template <class T>
struct Cells {
  IntVec<T> first;    // the lower of the cell's two pixels
  IntVec<T> read[2];  // whether the tap reads each pixel
  Vec<T> weight[2];
  Vec<T> slope[2];  // of each weight, by the position
};

// Places taps at anchor + distance, and keeps the pixels of `window`, which lies in 0..side.
template <class T>
ACCELOPS_INLINE Cells<T> locate(IntVec<T> anchor, Vec<T> distance, Range window) {
  using I = IntVec<T>;
  const I near = (distance < T(1 << 30)) & (distance > T(-(1 << 30)));
  distance = keep(near, distance);
  I cell = __builtin_convertvector(distance, I);
  cell += __builtin_convertvector(cell, Vec<T>) > distance;  // true is -1: this rounds down
  const Vec<T> floor = __builtin_convertvector(cell, Vec<T>);
  const I whole = floor == distance;
  const Vec<T> one = Vec<T>{} + 1, lower = whole ? one : (floor + 1) - distance, upper = distance - floor;
  cell += anchor;
  const I counts = near & (cell + whole > -2);  // past -1; the window settles the other end

  const I begin = I{} + Int<T>(window.begin), last = I{} + Int<T>(std::max(window.begin, window.end - 2));
  const I two_wide = I{} - Int<T>(window.size() > 1);
  Cells<T> cells;
  cells.first = cell < begin ? begin : cell;
  cells.first = cells.first > last ? last : cells.first;
  const I slid = cells.first - cell;
  const I same = counts & (slid == 0), up = counts & (slid == 1), down = counts & two_wide & (slid == -1);
  const I both = same & two_wide;
  cells.read[0] = same | up, cells.read[1] = both | down;
  cells.weight[0] = keep(cells.read[0], up ? upper : lower),
  cells.weight[1] = keep(cells.read[1], down ? lower : upper);
  cells.slope[0] = keep(up, one) - keep(same, one), cells.slope[1] = keep(both, one) - keep(down, one);
  return cells;
}

// A block of placed taps. Corner 2 * j + i is the cell's row j and column i. Loops take a copy of this, whose pointers
// the compiler can then keep in registers across their stores.
template <class T>
struct Taps {
  Int<T>*y, *x;
  Int<T>* reads;  // a bit for each corner
  T* weights[4];

  ACCELOPS_INLINE void place(Index tap, const Cells<T>& ys, const Cells<T>& xs) const {
    store(y + tap, ys.first), store(x + tap, xs.first);
  }

  ACCELOPS_INLINE void weigh(Index tap, const Cells<T>& ys, const Cells<T>& xs, Vec<T> mask) const {
    const Vec<T> rows[2] = {ys.weight[0] * mask, ys.weight[1] * mask};
    IntVec<T> bits{};
    unroll<4>([&](int corner) ACCELOPS_LAMBDA {
      const IntVec<T> read = ys.read[corner / 2] & xs.read[corner % 2];
      store(weights[corner] + tap, keep(read, rows[corner / 2] * xs.weight[corner % 2]));
      bits |= read & (1 << corner);
    });
    store(reads + tap, bits);
  }
};

template <class T>
class TapBuffer {
 public:
  explicit TapBuffer(Index count) : pitch_(pitch_for<T>(count)), places_(3 * pitch_), weights_(4 * pitch_) {}

  Taps<T> view() const {
    T* w = weights_;
    return {places_, places_ + pitch_, places_ + 2 * pitch_, {w, w + pitch_, w + 2 * pitch_, w + 3 * pitch_}};
  }

 private:
  const Index pitch_;
  Buffer<Int<T>> places_;
  Buffer<T> weights_;
};

// One sample's map, or the part of it in a window.
template <class T>
struct Map {
  Map(T* data, Index row_stride, Index pixel_stride, Range rows, Range columns)
      : data(data),
        row_stride(row_stride),
        pixel_stride(pixel_stride),
        down(rows.size() > 1 ? row_stride : 0),
        right(columns.size() > 1 ? pixel_stride : 0) {}

  ACCELOPS_INLINE T* cell(Index y, Index x) const { return data + y * row_stride + x * pixel_stride; }
  ACCELOPS_INLINE Index corner(int corner) const { return corner / 2 * down + corner % 2 * right; }

  T* data;
  Index row_stride, pixel_stride, down, right;
};

// `Count` vectors of `Lanes` adjacent channels.
template <class T, int Lanes, int Count>
struct Channels {
  using V = Vec<T, Lanes>;
  static constexpr int kWidth = Lanes * Count;

  template <bool Guarded, class F>
  static ACCELOPS_INLINE void each_corner(const Taps<T>& taps, Index tap, F body) {
    unroll<4>([&](int corner) ACCELOPS_LAMBDA {
      if (!Guarded || taps.reads[tap] >> corner & 1) body(corner);
    });
  }

  // output = the weighted sum of the corners of `count` taps.
  template <bool Guarded>
  static ACCELOPS_INLINE void gather(const Map<const T>& map, Index channel, const Taps<T>& taps, Index first,
                                     Index count, T* output) {
    constexpr int kChains = Count > 2 ? 2 : 4;  // eight sums in flight hide the latency of a multiply-add
    V sums[kChains][Count] = {};
    for (Index tap = first; tap < first + count; ++tap) {
      const T* cell = map.cell(taps.y[tap], taps.x[tap]) + channel;
      each_corner<Guarded>(taps, tap, [&](int corner) ACCELOPS_LAMBDA {
        const T weight = taps.weights[corner][tap];
        unroll<Count>([&](int v) ACCELOPS_LAMBDA {
          sums[corner % kChains][v] += weight * load_as<V>(cell + map.corner(corner) + v * Lanes);
        });
      });
    }
    unroll<Count>([&](int v) ACCELOPS_LAMBDA {
      V sum = sums[0][v] + sums[1][v];
      if constexpr (kChains == 4) sum += sums[2][v] + sums[3][v];
      store(output + v * Lanes, sum);
    });
  }

  // dots[4 * tap + corner] += the corner's channels times `grad`, whether the tap reads that corner or not.
  static ACCELOPS_INLINE void dot(const Map<const T>& map, Index channel, const Taps<T>& taps, Index first, Index count,
                                  const T* grad, T* dots) {
    V grads[Count];
    unroll<Count>([&](int v) ACCELOPS_LAMBDA { grads[v] = load_as<V>(grad + v * Lanes); });
    for (Index tap = first; tap < first + count; ++tap) {
      const T* cell = map.cell(taps.y[tap], taps.x[tap]) + channel;
      V sums[4];
      unroll<4>([&](int corner) ACCELOPS_LAMBDA {
        unroll<Count>([&](int v) ACCELOPS_LAMBDA {
          const V product = grads[v] * load_as<V>(cell + map.corner(corner) + v * Lanes);
          sums[corner] = v ? sums[corner] + product : product;
        });
      });
      add_totals<T, Lanes>(dots + 4 * tap, sums);
    }
  }

  // The tap's corners += their weights times `grad`.
  template <bool Guarded>
  static ACCELOPS_INLINE void scatter(const Map<T>& map, Index channel, const Taps<T>& taps, Index tap, const T* grad) {
    V grads[Count];
    T weights[4];
    unroll<Count>([&](int v) ACCELOPS_LAMBDA { grads[v] = load_as<V>(grad + v * Lanes); });
    unroll<4>([&](int corner) ACCELOPS_LAMBDA { weights[corner] = taps.weights[corner][tap]; });
    T* cell = map.cell(taps.y[tap], taps.x[tap]) + channel;
    each_corner<Guarded>(taps, tap, [&](int corner) ACCELOPS_LAMBDA {
      unroll<Count>([&](int v) ACCELOPS_LAMBDA {
        T* place = cell + map.corner(corner) + v * Lanes;
        store(place, load_as<V>(place) + weights[corner] * grads[v]);
      });
    });
  }
};

// Covers `depth` channels with the widest Channels that fit: body(Channels{}, first channel).
template <class T, int Lanes = kLanes<T>, int Count = 4, class F>
ACCELOPS_INLINE void each_width(Index depth, F body, Index channel = 0) {
  for (; channel + Lanes * Count <= depth; channel += Lanes * Count) body(Channels<T, Lanes, Count>{}, channel);
  if constexpr (Count > 1) {
    each_width<T, Lanes, Count / 2>(depth, body, channel);
  } else if constexpr (Lanes > 1) {
    each_width<T, Lanes * sizeof(T) == 16 ? 1 : Lanes / 2, 1>(depth, body, channel);
  }
}

template <class T>
struct TapGradients {
  Vec<T> y, x, mask;  // `y` and `x` are by the position
};

// The gradients of a vector of taps, from their corners' `dots`.
template <class T>
ACCELOPS_INLINE TapGradients<T> tap_gradients(const T* dots, const Cells<T>& ys, const Cells<T>& xs, Vec<T> mask) {
  Vec<T> rows[2], slopes[2], mixed[4];
  unroll<4>([&](int i) ACCELOPS_LAMBDA { mixed[i] = load(dots + i * kLanes<T>); });
  const Vec<T> lefts[2] = {shuffle<Unzip<0>>(mixed[0], mixed[1]), shuffle<Unzip<0>>(mixed[2], mixed[3])};
  const Vec<T> rights[2] = {shuffle<Unzip<1>>(mixed[0], mixed[1]), shuffle<Unzip<1>>(mixed[2], mixed[3])};
  unroll<2>([&](auto j) ACCELOPS_LAMBDA {
    const Vec<T> left = keep(ys.read[j] & xs.read[0], shuffle<Unzip<j>>(lefts[0], lefts[1]));
    const Vec<T> right = keep(ys.read[j] & xs.read[1], shuffle<Unzip<j>>(rights[0], rights[1]));
    rows[j] = xs.weight[0] * left + xs.weight[1] * right;
    slopes[j] = xs.slope[0] * left + xs.slope[1] * right;
  });
  mask = keep((ys.read[0] | ys.read[1]) & (xs.read[0] | xs.read[1]), mask);
  return {mask * (ys.slope[0] * rows[0] + ys.slope[1] * rows[1]),
          mask * (ys.weight[0] * slopes[0] + ys.weight[1] * slopes[1]),
          ys.weight[0] * rows[0] + ys.weight[1] * rows[1]};
}

}  // namespace accelops::bilinear
