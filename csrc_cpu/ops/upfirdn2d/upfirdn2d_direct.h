// A filter of two axes on channels-last maps of T, which are used where they lie. Copying tiles would take as long as
// the arithmetic.
//
// A run of one pixel's channels stays in registers while its taps are walked. Taps on the padding are never formed.
// Pixels are read and written in the order of memory, so the hardware's own prefetching is enough.
#pragma once

#include "upfirdn2d.h"

namespace accelops::upfirdn2d {

template <class T>
class Direct {
 public:
  static bool serves(const Problem& problem) {
    const auto& [source, target, resampling] = problem;
    const bool interleaved = fir::is_interleaved(source) && fir::is_interleaved(target);
    const bool deep = target.shape[1] >= 2 * kLanes<T>;  // or finding a pixel's taps would outweigh them
    return interleaved && deep && source.holds<T>() && target.holds<T>() && !resampling.separable;
  }

  static void run(Launch& launch, const Problem& problem) {
    const Index channels = problem.target.shape[1];
    const fir::Size wanted{kRows, ceil_div(kRowElements, channels)};
    const fir::Tiling tiling(launch, problem.target, channels, wanted, [](fir::Size) { return Index{0}; });
    launch.parallel(tiling.tasks(), [&] { return Direct(problem, tiling); });
  }

  Direct(const Problem& problem, const fir::Tiling& tiling)
      : source_(problem.source),
        target_(problem.target),
        y_(problem.resampling.y),
        x_(problem.resampling.x),
        tiling_(tiling),
        streams_(problem.may_stream() && target_.shape[1] * sizeof(T) % kCacheLine == 0),
        taps_(fir::taps_of<T>(problem.resampling)) {}
  ~Direct() { finish_streaming(); }

  void operator()(Index task) {
    const Patch tile = tiling_.tile(task);
    columns_.clear();
    for (Index x = tile.xs.begin; x < tile.xs.end; ++x) columns_.push_back(span_of(x_, x, source_.shape[3]));
    for (Index y = tile.ys.begin; y < tile.ys.end; ++y) {
      run_row(tile.n, y, static_cast<T*>(target_.data) + target_.at(tile.n, 0, y, tile.xs.begin));
    }
  }

 private:
  // The rows that a filter spans then stay near L2, and a tile shares few with its neighbours.
  static constexpr Index kRowElements = 32 << 10, kRows = 32;

  // The taps of one output that meet pixels inside the map, and the first of those pixels.
  struct Span {
    Index tap, pixel, count;
  };

  static Span span_of(const fir::Axis& axis, Index output, Index size) {
    const auto [tap, pixel] = axis.start(output);
    const Range inside = Range{pixel, pixel + axis.taps_from(tap)}.within({0, size});
    return inside.size() ? Span{tap + (inside.begin - pixel) * axis.up, inside.begin, inside.size()} : Span{};
  }

  ACCELOPS_NOINLINE void run_row(Index n, Index y, T* to) const {
    const Span rows = span_of(y_, y, source_.shape[2]);
    const T* const first = static_cast<const T*>(source_.data) + source_.at(n, 0, rows.pixel);
    const Index channels = target_.shape[1];
    for (const Span& columns : columns_) {
      const T* const corner = first + columns.pixel * source_.strides[3];
      const T* const taps = &taps_[rows.tap * x_.taps + columns.tap];
      Index c = 0;
      const auto take = [&](auto vectors) ACCELOPS_LAMBDA {
        run_pixel<vectors>(corner + c, taps, rows.count, columns.count, to + c);
        c += vectors * kLanes<T>;
      };
      while (c + fir::kSums * kLanes<T> <= channels) take(Constant<fir::kSums>{});
      if (c + 4 * kLanes<T> <= channels) take(Constant<4>{});
      if (c + 2 * kLanes<T> <= channels) take(Constant<2>{});
      while (c < channels) {
        c = std::min(c, channels - kLanes<T>);  // the last vector may overlap its neighbour
        take(Constant<1>{});
      }
      to += target_.strides[3];
    }
  }

  template <int Vectors>
  ACCELOPS_INLINE void run_pixel(const T* corner, const T* taps, Index rows, Index columns, T* to) const {
    const Index across = source_.strides[3], up = x_.up;
    Vec<T> sums[Vectors] = {};
    for (Index row = 0; row < rows; ++row) {
      const T *pixel = corner + row * source_.strides[2], *tap = taps + row * y_.up * x_.taps;
      for (Index column = 0; column < columns; ++column, pixel += across, tap += up) {
        unroll<Vectors>([&](int i) ACCELOPS_LAMBDA { sums[i] += *tap * load(pixel + i * kLanes<T>); });
      }
    }
    if (streams_) {
      unroll<Vectors>([&](int i) ACCELOPS_LAMBDA { stream(to + i * kLanes<T>, sums[i]); });
    } else {
      unroll<Vectors>([&](int i) ACCELOPS_LAMBDA { store(to + i * kLanes<T>, sums[i]); });
    }
  }

  const Tensor &source_, &target_;
  const fir::Axis y_, x_;
  const fir::Tiling& tiling_;
  const bool streams_;
  const std::vector<T> taps_;
  std::vector<Span> columns_;
};

}  // namespace accelops::upfirdn2d
