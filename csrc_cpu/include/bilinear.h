// Bilinear taps on a channels-last map: placing them, with taps in the lanes, and then reading or adding to their
// corners, with channels in the lanes.
//
// A tap's 2 by 2 cell is slid until it lies inside the map, and the corners that the tap does not read get a weight of
// zero. So a tap is one address and four weights, and the inner loops have no branch. Zero times a NaN would spread
// that NaN, so where one turns up the caller runs the block as `Guarded`, which skips those corners.
#pragma once

#include <limits>

#include "launch.h"

namespace accelops::bilinear {

// A vector of taps along one axis. What a caller does not use is never computed.
template <class T>
struct Cells {
  IntVec<T> first;    // the lower of the cell's two pixels
  IntVec<T> read[2];  // whether the tap reads each pixel
  Vec<T> weight[2];
  Vec<T> slope[2];  // of each weight, by the position
};

// The pixels along one axis that taps may read: all of the map's, or a band of them. Sides are below 2^24, so whole
// positions are exact in float.
template <class T>
class Window {
 public:
  // On an open border, a tap at exactly -1 does not count. Otherwise it has the slope from the right.
  explicit Window(Range pixels, bool open_border = true)
      : Window(Vec<T>{} + T(pixels.begin), Vec<T>{} + T(pixels.end), open_border) {}

  // Each lane has its own. One with no pixel reads nothing.
  ACCELOPS_INLINE Window(Vec<T> begin, Vec<T> end, bool open_border = true)
      : begin_(begin),
        last_(greater(begin, end - 2)),
        span_(end - begin > 1 ? Vec<T>{} + 2 : Vec<T>{} - std::numeric_limits<T>::infinity()),
        closed_(begin > (open_border ? T(0) : T(-1))),
        filled_(end > begin) {}

  // Places taps at anchor + t. Each weight is a tent, whose sides are t's distances from the neighbouring pixels; the
  // anchor is left out of them, since adding it would round t. A NaN t ends up with no weight and reads nothing.
  ACCELOPS_INLINE Cells<T> locate(Vec<T> anchor, Vec<T> t) const {
    const Vec<T> zero{}, one = zero + 1;
    const Vec<T> cell = round_down(lesser(greater(t, begin_ - anchor), last_ - anchor));
    const Vec<T> before = cell - 1, next = cell + 1, after = cell + span_;
    Cells<T> cells;
    cells.first = __builtin_convertvector(cell + anchor, IntVec<T>);
    cells.weight[0] = greater(lesser(t - before, next - t), zero);
    cells.weight[1] = greater(lesser(t - cell, after - t), zero);
    cells.read[0] = ((t > before) | (closed_ & (t == before))) & (t < next) & filled_;
    cells.read[1] = (t >= cell) & (t < after);
    cells.slope[0] = t < cell ? one : -one;
    cells.slope[1] = t < next ? one : -one;
    return cells;
  }

 private:
  Vec<T> begin_, last_, span_;
  IntVec<T> closed_, filled_;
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
    if (sizeof(T) == 4 && __builtin_expect(map.small, true)) {
      const IntVec<T> distance = ys.first * Int<T>(map.row_stride) + xs.first * Int<T>(map.pixel_stride);
      store_zipped(cells + tap, distance, IntVec<T>{});  // which widens it
    } else {
      const IntVec<T> y = ys.first, x = xs.first;
      unroll<kLanes<T>>([&](int i)
                            ACCELOPS_LAMBDA { cells[tap + i] = y[i] * map.row_stride + x[i] * map.pixel_stride; });
    }
  }

  ACCELOPS_INLINE void weigh(Index tap, const Cells<T>& ys, const Cells<T>& xs, Vec<T> mask) const {
    const Vec<T> rows[2] = {ys.weight[0] * mask, ys.weight[1] * mask};
    unroll<4>([&](int i) ACCELOPS_LAMBDA { store(weights + i * pitch + tap, rows[i / 2] * xs.weight[i % 2]); });
  }

  ACCELOPS_INLINE void mark(Index tap, const Cells<T>& ys, const Cells<T>& xs) const {
    const IntVec<T> columns = (xs.read[0] & 0b0101) | (xs.read[1] & 0b1010);
    store(reads + tap, columns & ((ys.read[0] & 0b0011) | (ys.read[1] & 0b1100)));
  }
};

// The four corners of the cell at distance zero, for one run of channels.
template <class T>
struct Corners {
  ACCELOPS_INLINE Corners(const Map<T>& map, Index channel) {
    unroll<4>([&](int i)
                  ACCELOPS_LAMBDA { at[i] = opaque(map.data + channel + i / 2 * map.down + i % 2 * map.right); });
  }

  // Calls body(corner, pixel) for a tap, where pixel(i) is the address of the corner's i'th channel. Each is formed
  // anew, inside the load that uses it.
  template <bool Guarded, class U, class F>
  ACCELOPS_INLINE void each(const Taps<U>& taps, Index tap, Index channel, F body) const {
    Index cell = taps.cells[tap] + channel;
    unroll<4>([&](int corner) ACCELOPS_LAMBDA {
      if (Guarded && !(taps.reads[tap] >> corner & 1)) return;
      body(corner, [&](int i) ACCELOPS_LAMBDA {
        cell = opaque(cell);
        return at[corner] + cell + i;
      });
    });
  }

  T* at[4];
};

template <class T>
class TapBuffer {
 public:
  explicit TapBuffer(Index count) : pitch_(pitch_for<T>(count)), bytes_(pitch_ * (sizeof(Index) + 5 * sizeof(T))) {}

  Taps<T> view() const {
    Index* const cells = reinterpret_cast<Index*>(&bytes_[0]);
    Int<T>* const reads = reinterpret_cast<Int<T>*>(cells + pitch_);
    return {cells, reads, reinterpret_cast<T*>(reads + pitch_), pitch_};
  }

 private:
  const Index pitch_;
  Buffer<char> bytes_;
};

// Four floats, in each 16 bytes of a vector.
ACCELOPS_INLINE Vec<float> repeat_four(const float* values) {
#if defined(__AVX512F__) && ACCELOPS_VECTOR_BYTES == 64
  return _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(values));
#elif defined(__AVX__) && ACCELOPS_VECTOR_BYTES == 32
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(values));
#else
  Vec<float> repeated;
  for (int i = 0; i < kLanes<float>; i += 4) std::memcpy(reinterpret_cast<float*>(&repeated) + i, values, 16);
  return repeated;
#endif
}

template <int Lane>
struct OneOfFour {  // in all four places
  static constexpr int lane(int i, int) { return i / 4 * 4 + Lane; }
};

// `Count` vectors of `Lanes` adjacent channels, from `channel` on.
template <class T, int Lanes, int Count>
struct Channels {
  using V = Vec<T, Lanes>;

  // output = the weighted sum of the taps' corners. each_map(body) calls body(map, range) with each map's taps.
  template <bool Guarded, class EachMap>
  static ACCELOPS_INLINE void gather(EachMap each_map, Index channel, const Taps<T>& taps, T* output) {
    constexpr int kChains = Count > 2 ? 2 : 4;  // of sums, which hide the latency of a multiply-add
    V sums[kChains][Count] = {};
    each_map([&](const Map<const T>& map, Range range) ACCELOPS_LAMBDA {
      const Corners<const T> corners(map, channel);
      const T* weights = taps.weights + range.begin;
      const auto add = [&](Index tap, auto weight_of) ACCELOPS_LAMBDA {
        corners.template each<Guarded>(taps, tap, 0, [&](int corner, auto pixel) ACCELOPS_LAMBDA {
          const auto weight = weight_of(corner);
          unroll<Count>([&](int v)
                            ACCELOPS_LAMBDA { sums[corner % kChains][v] += weight * load_as<V>(pixel(v * Lanes)); });
        });
      };
      Index tap = range.begin;
      // Loads bound this loop, so one load brings a corner's weights for four taps, and shuffles spread them.
      if constexpr (std::is_same_v<V, Vec<float>> && Count <= 2 && !Guarded) {
        for (; tap + 4 <= range.end; tap += 4) {
          V fours[4];
          unroll<4>([&](int corner)
                        ACCELOPS_LAMBDA { fours[corner] = opaque(repeat_four(weights + corner * taps.pitch)); });
          unroll<4>([&](auto i) ACCELOPS_LAMBDA {
            using Spread = OneOfFour<decltype(i)::value>;
            add(tap + i, [&](int corner) ACCELOPS_LAMBDA { return shuffle<Spread>(fours[corner], fours[corner]); });
          });
          weights = opaque(weights + 4);
        }
      }
      for (; tap < range.end; ++tap) {
        add(tap, [&](int corner) ACCELOPS_LAMBDA { return weights[corner * taps.pitch]; });
        weights = opaque(weights + 1);
      }
    });
    unroll<Count>([&](int v) ACCELOPS_LAMBDA {
      V sum = sums[0][v] + sums[1][v];
      if constexpr (kChains == 4) sum += sums[2][v] + sums[3][v];
      store(output + v * Lanes, sum);
    });
  }

  // output = the weighted sum of one tap's corners. It returns the sum of those vectors.
  template <bool Guarded>
  static ACCELOPS_INLINE V sample(const Corners<const T>& corners, const Taps<T>& taps, Index tap, T* output) {
    V sums[Count] = {};
    const T* weights = opaque(taps.weights + tap);
    corners.template each<Guarded>(taps, tap, 0, [&](int corner, auto pixel) ACCELOPS_LAMBDA {
      const T weight = weights[corner * taps.pitch];
      unroll<Count>([&](int v) ACCELOPS_LAMBDA { sums[v] += weight * load_as<V>(pixel(v * Lanes)); });
    });
    unroll<Count>([&](int v) ACCELOPS_LAMBDA {
      store(output + v * Lanes, sums[v]);
      if (v) sums[0] += sums[v];
    });
    return sums[0];
  }

  // dots[4 * tap + corner] += the corner's channels times `grad`, whether the tap reads that corner or not.
  static ACCELOPS_INLINE void dot(const Map<const T>& map, Index channel, const Taps<T>& taps, Range range,
                                  const T* grad, T* dots) {
    V grads[Count];
    unroll<Count>([&](int v) ACCELOPS_LAMBDA { grads[v] = opaque(load_as<V>(grad + v * Lanes)); });
    const Corners<const T> corners(map, channel);
    V sums[4];
    const auto multiply = [&](Index tap) ACCELOPS_LAMBDA {
      corners.template each<false>(taps, tap, 0, [&](int corner, auto pixel) ACCELOPS_LAMBDA {
        unroll<Count>([&](int v) ACCELOPS_LAMBDA {
          const V product = grads[v] * load_as<V>(pixel(v * Lanes));
          sums[corner] = v ? sums[corner] + product : product;
        });
      });
    };
    Index tap = range.begin;
    // As many taps as fill a vector with their dots share the shuffles that add up the lanes.
    if constexpr (std::is_same_v<V, Vec<float>>) {
      constexpr int kTaps = Lanes / 4;
      for (; range.end - tap >= kTaps; tap += kTaps) {
        V totals[2 * kTaps - 1];  // a tree, with its root last
        unroll<kTaps>([&](int i) ACCELOPS_LAMBDA {
          multiply(tap + i);
          totals[i] = add_within_fours(sums);
        });
        unroll<kTaps - 1>(
            [&](int i) ACCELOPS_LAMBDA { totals[kTaps + i] = add_pairs<4, Lanes>(totals[2 * i], totals[2 * i + 1]); });
        store(dots + 4 * tap, load(dots + 4 * tap) + totals[2 * kTaps - 2]);
      }
    }
    for (; tap < range.end; ++tap) {
      multiply(tap);
      add_totals<T, Lanes>(dots + 4 * tap, sums);
    }
  }

  // The tap's corners += their weights times `grad`. It returns the sum of that one's vectors.
  template <bool Guarded>
  static ACCELOPS_INLINE V scatter(const Corners<T>& corners, Index channel, const Taps<T>& taps, Index tap,
                                   const T* grad) {
    V grads[Count];
    unroll<Count>([&](int v) ACCELOPS_LAMBDA { grads[v] = opaque(load_as<V>(grad + v * Lanes)); });
    const T* weights = opaque(taps.weights + tap);
    corners.template each<Guarded>(taps, tap, channel, [&](int corner, auto pixel) ACCELOPS_LAMBDA {
      const T weight = weights[corner * taps.pitch];
      unroll<Count>([&](int v)
                        ACCELOPS_LAMBDA { store(pixel(v * Lanes), load_as<V>(pixel(v * Lanes)) + weight * grads[v]); });
    });
    unroll<Count - 1>([&](int v) ACCELOPS_LAMBDA { grads[0] += grads[v + 1]; });
    return grads[0];
  }
};

template <class T>
struct TapGradients {
  Vec<T> y, x, mask;  // `y` and `x` are by the position
};

// The gradients of a vector of taps, from their corners' `dots`.
template <class T>
ACCELOPS_INLINE TapGradients<T> tap_gradients(const T* dots, const Cells<T>& ys, const Cells<T>& xs, Vec<T> mask) {
  constexpr int kN = kLanes<T>;
  const auto low = unzip(load(dots), load(dots + kN)), high = unzip(load(dots + 2 * kN), load(dots + 3 * kN));
  const auto lefts = unzip(low[0], high[0]), rights = unzip(low[1], high[1]);
  Vec<T> rows[2], slopes[2];
  unroll<2>([&](int j) ACCELOPS_LAMBDA {
    const Vec<T> left = keep(ys.read[j] & xs.read[0], lefts[j]), right = keep(ys.read[j] & xs.read[1], rights[j]);
    rows[j] = xs.weight[0] * left + xs.weight[1] * right;
    slopes[j] = xs.slope[0] * left + xs.slope[1] * right;
  });
  mask = keep((ys.read[0] | ys.read[1]) & (xs.read[0] | xs.read[1]), mask);
  return {mask * (ys.slope[0] * rows[0] + ys.slope[1] * rows[1]),
          mask * (ys.weight[0] * slopes[0] + ys.weight[1] * slopes[1]),
          ys.weight[0] * rows[0] + ys.weight[1] * rows[1]};
}

}  // namespace accelops::bilinear
