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

// The pixels along one axis that taps may read: all of the map's, or a band of them.
template <class T>
class Window {
 public:
  explicit Window(Range pixels)
      : begin_(I{} + Int<T>(pixels.begin)),
        last_(I{} + Int<T>(std::max(pixels.begin, pixels.end - 2))),
        two_wide_(I{} - Int<T>(pixels.size() > 1)) {}

  // Places taps at anchor + distance.
  ACCELOPS_INLINE Cells<T> locate(IntVec<T> anchor, Vec<T> distance) const {
    const Vec<T> far = Vec<T>{} + T(1 << 30), one = Vec<T>{} + 1;
    distance = lesser(greater(distance, -far), far);  // NaN and infinity land outside every map
    const Vec<T> floor = round_down(distance);
    const I whole = floor == distance, cell = __builtin_convertvector(floor, I) + anchor;
    const Vec<T> lower = whole ? one : (floor + 1) - distance, upper = distance - floor;

    Cells<T> cells;
    const I begin = begin_, last = last_, raised = cell < begin ? begin : cell;
    cells.first = raised > last ? last : raised;
    const I slid = cells.first - cell;
    // A tap at exactly -1 does not count.
    const I same = slid == 0, up = (slid == 1) & ~(whole & (cell == -1)), down = two_wide_ & (slid == -1);
    const I both = same & two_wide_;
    cells.read[0] = same | up, cells.read[1] = both | down;
    cells.weight[0] = same ? lower : keep(up, upper), cells.weight[1] = both ? upper : keep(down, lower);
    cells.slope[0] = keep(up, one) - keep(same, one), cells.slope[1] = keep(both, one) - keep(down, one);
    return cells;
  }

 private:
  using I = IntVec<T>;
  I begin_, last_, two_wide_;
};

// One sample's map, cut to a window.
template <class T>
struct Map {
  Map(T* data, Index row_stride, Index pixel_stride, Range rows, Range columns)
      : data(data),
        row_stride(row_stride),
        pixel_stride(pixel_stride),
        down(rows.size() > 1 ? row_stride : 0),
        right(columns.size() > 1 ? pixel_stride : 0),
        small(rows.end * row_stride + columns.end * pixel_stride <= INT32_MAX) {}

  T* data;
  Index row_stride, pixel_stride;
  Index down, right;  // from a cell's first pixel to its others
  bool small;         // whether 32 bits hold every distance from `data`
};

// A block of placed taps. Corner 2 * j + i is the cell's row j and column i. Loops take a copy of this, whose pointers
// the compiler can then keep in registers across their stores.
template <class T>
struct Taps {
  Index* cells;   // from the map's data
  Int<T>* reads;  // a bit for each corner
  T* weights;     // of corner 0, and each further corner `pitch` on
  Index pitch;

  template <class U>
  ACCELOPS_INLINE void place(Index tap, const Cells<T>& ys, const Cells<T>& xs, const Map<U>& map) const {
    using Wide = Vec<Index, kLanes<T>>;
    if (__builtin_expect(map.small, true)) {
      const IntVec<T> distance = ys.first * Int<T>(map.row_stride) + xs.first * Int<T>(map.pixel_stride);
      store(cells + tap, __builtin_convertvector(distance, Wide));
    } else {
      const Wide y = __builtin_convertvector(ys.first, Wide), x = __builtin_convertvector(xs.first, Wide);
      store(cells + tap, y * map.row_stride + x * map.pixel_stride);
    }
  }

  ACCELOPS_INLINE void weigh(Index tap, const Cells<T>& ys, const Cells<T>& xs, Vec<T> mask) const {
    const Vec<T> rows[2] = {ys.weight[0] * mask, ys.weight[1] * mask};
    IntVec<T> bits{};
    unroll<4>([&](int corner) ACCELOPS_LAMBDA {
      const IntVec<T> read = ys.read[corner / 2] & xs.read[corner % 2];
      store(weights + corner * pitch + tap, keep(read, rows[corner / 2] * xs.weight[corner % 2]));
      bits |= read & (1 << corner);
    });
    store(reads + tap, bits);
  }

  // Calls body(corner, its first channel) on the map whose channels start at `channels`.
  template <bool Guarded, class U, class F>
  ACCELOPS_INLINE void each_corner(Index tap, const Map<U>& map, U* channels, F body) const {
    U* const top = opaque(channels + cells[tap]);
    U* const corners[4] = {top, opaque(top + map.right), opaque(top + map.down),
                           opaque(opaque(top + map.right) + map.down)};
    unroll<4>([&](int corner) ACCELOPS_LAMBDA {
      if (!Guarded || reads[tap] >> corner & 1) body(corner, corners[corner]);
    });
  }
};

template <class T>
class TapBuffer {
 public:
  explicit TapBuffer(Index count) : pitch_(pitch_for<T>(count)), cells_(pitch_), reads_(pitch_), weights_(4 * pitch_) {}
  Taps<T> view() const { return {cells_, reads_, weights_, pitch_}; }

 private:
  const Index pitch_;
  Buffer<Index> cells_;
  Buffer<Int<T>> reads_;
  Buffer<T> weights_;
};

// `Count` vectors of `Lanes` adjacent channels, from `channel` on.
template <class T, int Lanes, int Count>
struct Channels {
  using V = Vec<T, Lanes>;

  // output = the weighted sum of the corners of the taps in `range`.
  template <bool Guarded>
  static ACCELOPS_INLINE void gather(const Map<const T>& map, Index channel, const Taps<T>& taps, Range range,
                                     T* output) {
    constexpr int kChains = Count > 1 ? 2 : 4;  // of sums, which hide the latency of a multiply-add
    V sums[kChains][Count] = {};
    for (Index tap = range.begin; tap < range.end; ++tap) {
      const T* weights = opaque(taps.weights + tap);
      taps.template each_corner<Guarded>(tap, map, map.data + channel, [&](int corner, const T* pixel) ACCELOPS_LAMBDA {
        const T weight = weights[corner * taps.pitch];
        unroll<Count>([&](int v)
                          ACCELOPS_LAMBDA { sums[corner % kChains][v] += weight * load_as<V>(pixel + v * Lanes); });
      });
    }
    unroll<Count>([&](int v) ACCELOPS_LAMBDA {
      V sum = sums[0][v] + sums[1][v];
      if constexpr (kChains == 4) sum += sums[2][v] + sums[3][v];
      store(output + v * Lanes, sum);
    });
  }

  // dots[4 * tap + corner] += the corner's channels times `grad`, whether the tap reads that corner or not.
  static ACCELOPS_INLINE void dot(const Map<const T>& map, Index channel, const Taps<T>& taps, Range range,
                                  const T* grad, T* dots) {
    V grads[Count];
    unroll<Count>([&](int v) ACCELOPS_LAMBDA { grads[v] = load_as<V>(grad + v * Lanes); });
    for (Index tap = range.begin; tap < range.end; ++tap) {
      V sums[4];
      taps.template each_corner<false>(tap, map, map.data + channel, [&](int corner, const T* pixel) ACCELOPS_LAMBDA {
        unroll<Count>([&](int v) ACCELOPS_LAMBDA {
          const V product = grads[v] * load_as<V>(pixel + v * Lanes);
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
    unroll<Count>([&](int v) ACCELOPS_LAMBDA { grads[v] = load_as<V>(grad + v * Lanes); });
    const T* weights = opaque(taps.weights + tap);
    taps.template each_corner<Guarded>(tap, map, map.data + channel, [&](int corner, T* pixel) ACCELOPS_LAMBDA {
      const T weight = weights[corner * taps.pitch];
      unroll<Count>(
          [&](int v) ACCELOPS_LAMBDA { store(pixel + v * Lanes, load_as<V>(pixel + v * Lanes) + weight * grads[v]); });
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
