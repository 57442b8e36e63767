// Softsplat's pixels, a run of one row at a time: moving their channels, and placing them where their flow points.
#pragma once

#include "bilinear.h"
#include "lookahead.h"
#include "ops/softsplat/weighting.h"
#include "transcendental.h"

namespace accelops::softsplat {

using bilinear::Channels;
using bilinear::Corners;
using bilinear::Map;
using bilinear::Taps;

constexpr Index kRun = 64;          // pixels, at most; shorter runs pay too much for each visit
constexpr Index kPrefetchTaps = 8;  // between two steps of a `Lookahead`

struct Run {
  Index n, y;
  Range xs;

  Run shifted(Index rows) const { return {n, y + rows, xs}; }

  // With a row for each pixel.
  Tile pixels_of(const Tensor& tensor, Range channels) const { return transposed(planes_of(tensor, channels)); }

  // With a row for each channel.
  Tile planes_of(const Tensor& tensor, Range channels) const {
    const Index origin = tensor.at(n, channels.begin, y, xs.begin);
    return {origin, channels.size(), tensor.strides[1], xs.size(), tensor.strides[3]};
  }

  // The run may lie outside the tensor, which may be absent.
  void prefetch(const Tensor& tensor, Range channels) const {
    Lookahead lookahead;
    if (tensor) lookahead.add(tensor, pixels_of(tensor, channels));
    lookahead.step();
  }

  // These move channels between a tensor and pixels of `depth` values. Reading zeroes the values past the last channel,
  // or leaves them alone.
  template <class T>
  void read(const Tensor& tensor, Range channels, T* pixels, Index depth) const {
    if (!is_shallow<T>(tensor, channels, depth)) return tensor.read(pixels_of(tensor, channels), pixels, depth);
    alignas(kCacheLine) T buffers[2][kLanes<T> * kRun];
    T *from = buffers[0], *to = buffers[1];
    const Index pitch = round_up(xs.size(), kLanes<T>), half = depth * pitch / 2;
    std::fill_n(from, depth * pitch, 0);
    tensor.read(planes_of(tensor, channels), from, pitch);
    for (Index zipped = 1; zipped < depth; zipped *= 2) {
      for (Index i = 0; i < half; i += kLanes<T>) store_zipped(to + 2 * i, load(from + i), load(from + half + i));
      std::swap(from, to);
    }
    std::copy_n(from, xs.size() * depth, pixels);
  }

  template <class T>
  void write(const Tensor& tensor, Range channels, const T* pixels, Index depth) const {
    if (!is_shallow<T>(tensor, channels, depth)) return tensor.write(pixels_of(tensor, channels), pixels, depth);
    alignas(kCacheLine) T buffers[2][kLanes<T> * kRun];
    T *from = buffers[0], *to = buffers[1];
    const Index pitch = round_up(xs.size(), kLanes<T>), half = depth * pitch / 2;
    std::copy_n(pixels, xs.size() * depth, from);
    for (Index zipped = depth; zipped > 1; zipped /= 2) {
      for (Index i = 0; i < half; i += kLanes<T>) {
        const auto [even, odd] = unzip(load(from + 2 * i), load(from + 2 * i + kLanes<T>));
        store(to + i, even);
        store(to + half + i, odd);
      }
      std::swap(from, to);
    }
    tensor.write(planes_of(tensor, channels), from, pitch);
  }

 private:
  // A `Tensor` transposes fewer planes than a vector has lanes an element at a time. Zipping the first half of the
  // planes with the second, once for each factor of two in the depth, does it in vectors.
  template <class T>
  static bool is_shallow(const Tensor& tensor, Range channels, Index depth) {
    return channels.size() < kLanes<T> && depth > 1 && !(depth & (depth - 1)) && tensor.strides[3] == 1;
  }
};

template <class T>
struct Problem {
  explicit Problem(const Inputs& arguments)
      : input(arguments.input), flow(arguments.flow), metric(arguments.metric), weighting(arguments) {}

  const Tensor input, flow, metric;
  const Weighting<T> weighting;
  const Index batch = input.shape[0], channels = input.shape[1], height = input.shape[2], width = input.shape[3];
  const Index runs = height * ceil_div(width, kRun);  // of a sample

  Run run(Index index) const {
    const Range xs = next_piece(index, width, kRun);
    const Index y = peel(index, height);
    return {index, y, xs};
  }

  // Of the run's first pixel, in a dense plane of the batch.
  Index place(const Run& run) const { return (run.n * height + run.y) * width + run.xs.begin; }
};

// A vector of sources.
template <class T>
struct Placed {
  bilinear::Cells<T> ys, xs;
  Vec<T> importance;

  ACCELOPS_INLINE IntVec<T> lands() const { return (ys.read[0] | ys.read[1]) & (xs.read[0] | xs.read[1]); }
};

// For any x. The square of a root overflows, and fades to zero, where the true power does.
template <class T>
ACCELOPS_INLINE Vec<T> exponential(Vec<T> x) {
  if constexpr (sizeof(T) == 8) return Math<T>::exp(x);
  const Vec<T> root = Math<T>::exp(lesser(Vec<T>{} + 88, x / 2));
  return root * root;
}

// Calls body(first, placed) for each vector of a run. Lanes past its end land nowhere. Unless they are `Weighed`, every
// importance is one.
template <bool Weighed = true, class T, class F>
ACCELOPS_INLINE void each_vector(const Problem<T>& problem, const Run& run, F body) {
  constexpr int kN = kLanes<T>;
  constexpr bool kOpenBorder = false;
  const Index count = run.xs.size(), last = (count - 1) / kN * kN;
  const bool has_metric = Weighed && problem.metric;
  alignas(kCacheLine) T flow[2 * kRun], metric[kRun];
  for (T* each : {flow, flow + kRun, metric}) store(each + last, Vec<T>{} + std::numeric_limits<T>::infinity());
  problem.flow.read(run.planes_of(problem.flow, {0, 2}), flow, kRun);
  if (has_metric) problem.metric.read(run.planes_of(problem.metric, {0, 1}), metric, kRun);

  const bilinear::Window<T> rows(Range{0, problem.height}, kOpenBorder), columns(Range{0, problem.width}, kOpenBorder);
  Vec<T> lanes{};
  unroll<kN>([&](int i) ACCELOPS_LAMBDA { lanes[i] = i; });
  for (Index first = 0; first < count; first += kN) {
    Vec<T> importance = has_metric ? load(metric + first) : Vec<T>{} + 1;
    if (has_metric && problem.weighting.exponential) importance = exponential<T>(importance);
    body(first, Placed<T>{rows.locate(Vec<T>{} + T(run.y), load(flow + kRun + first)),
                          columns.locate(lanes + T(run.xs.begin + first), load(flow + first)), importance});
  }
}

// A run's taps, with their cells both in a map of channels and in a plane.
template <class T>
class RunTaps {
 public:
  Taps<T> in_map() { return {cells_[0], reads_, weights_, kRun}; }
  Taps<T> in_plane() { return {cells_[1], reads_, weights_, kRun}; }

  template <class U>
  ACCELOPS_INLINE void set(Index first, const Placed<T>& placed, const Map<U>& map, const Map<U>& plane) {
    in_map().place(first, placed.ys, placed.xs, map);
    in_plane().place(first, placed.ys, placed.xs, plane);
    in_map().weigh(first, placed.ys, placed.xs, placed.importance);
    in_map().mark(first, placed.ys, placed.xs);
  }

  // The first `count`, without the vectors at either end that read nothing.
  Range trimmed(Index count) const {
    static constexpr Int<T> kNothing[kLanes<T>] = {};
    const auto is_idle = [&](Index first) { return !std::memcmp(reads_ + first, kNothing, sizeof kNothing); };
    Range taps{0, round_up(count, kLanes<T>)};
    while (taps.size() && is_idle(taps.begin)) taps.begin += kLanes<T>;
    while (taps.size() && is_idle(taps.end - kLanes<T>)) taps.end -= kLanes<T>;
    return taps.within({0, count});
  }

 private:
  alignas(kCacheLine) Index cells_[2][kRun];
  Int<T> reads_[kRun];
  T weights_[4 * kRun];
};

// Calls body(guarded). Only a tap at the map's border needs the guard.
template <class T, class F>
ACCELOPS_INLINE void with_guard(const Taps<T>& taps, Index tap, F body) {
  if (__builtin_expect(taps.reads[tap] == 0b1111, true)) return body(std::false_type{});
  body(std::true_type{});
}

}  // namespace accelops::softsplat
