// A 3 by 3 window at stride 1 or 2 on wide NCHW maps, with pixels in the lanes. So few taps would not repay the
// transposition to a canvas.
//
// A task copies a band of one plane to a zero-padded tile in L1. It then slides down each column of vectors with the
// nine weights, or their nine sums, in registers, while the band that comes next is prefetched.
#pragma once

#include "depthwise_conv2d.h"

namespace accelops::depthwise_conv2d {

// How the rows of each plane's target, or of its output's gradient, are cut.
template <class T>
struct Bands {
  static constexpr Index kMostWidth = 2048, kBytes = 12 << 10;
  Index pitch, rows, count;

  static bool serve(const Problem& problem) {
    const auto plain = [&](const Axis& axis) {
      return axis.kernel == 3 && axis.dilation == 1 && axis.padding <= 1 && axis.stride == problem.y.stride;
    };
    return plain(problem.y) && plain(problem.x) && problem.y.stride <= 2 && problem.multiplier == 1 &&
           problem.input.strides[3] == 1 && problem.output.strides[3] == 1 && problem.x.size <= kMostWidth &&
           problem.x.outputs >= std::max(kLanes<T> + kLanes<T> / 2, 20);
  }

  Bands(const Problem& problem, const Launch& launch) : pitch(pitch_for<T>(problem.x.size + 2 * kLanes<T> + 4)) {
    const Index length = problem.y.length(), step = problem.y.transposed ? 1 : problem.y.stride;
    rows = even_size(length, std::max<Index>(kBytes / (pitch * step * sizeof(T)), 6));
    while (rows > 4 && !launch.balanced(problem.batch * problem.channels * ceil_div(length, rows))) {
      rows = even_size(length, rows - 1);
    }
    count = ceil_div(length, rows);
  }
};

template <class T, int Stride>
class Rows {
 public:
  Rows(const Problem& problem, const Bands<T>& bands)
      : problem_(problem),
        bands_(bands),
        source_((bands.rows * Stride + 3) * bands.pitch),
        own_((bands.rows + 2) * bands.pitch) {}

  // One band of the output, or for a transposed problem of the input's gradient.
  void operator()(Index item) {
    const Axis &y = problem_.y, &x = problem_.x;
    const Band band = select(item), next = select(item + 1);
    const Tensor &target = problem_.target(), &weight = problem_.weight;
    T weights[9], bias = 0;
    weight.read({weight.at(0, band.channel), 3, weight.strides[2], 3, weight.strides[3]}, weights, 3);
    if (problem_.bias) problem_.bias.read({problem_.bias.at(0, band.channel), 1, 0, 1, 1}, &bias, 1);
    const Tile tile = tile_of(target, band, band.rows);
    look_ahead(next, target, problem_.source());

    if (y.transposed && Stride == 2) {
      const Range pairs{(band.rows.begin + y.padding) / 2, (band.rows.end - 1 + y.padding) / 2 + 1};
      stage(band, {pairs.begin - 1, pairs.end}, 1);
      spread(weights, pairs.size(), (x.size - 1 + x.padding) / 2 + 1);
      return target.write(tile, own_ + (band.rows.begin + y.padding) % 2 * bands_.pitch + x.padding, bands_.pitch);
    }
    if (y.transposed) std::reverse(weights, weights + 9);
    stage(band, y.source(band.rows, {0, 3}), y.transposed ? 2 - x.padding : x.padding);
    if (target.holds<T>())
      return convolve(weights, bias, tile, static_cast<T*>(target.data) + tile.origin, tile.row_stride);
    convolve(weights, bias, tile, own_, bands_.pitch);
    target.write(tile, &own_[0], bands_.pitch);
  }

  // One channel's gradients of the weight and of the bias, from those of its bands that have these ranks.
  void operator()(Index channel, Range ranks, const Tensor& grad_weight, const Tensor& grad_bias) {
    const auto band_at = [&](Index rank) {
      return select((rank / bands_.count * problem_.channels + channel) * bands_.count + rank % bands_.count);
    };
    std::array<double, 12> totals{};  // a batch's pixels can stall a sum in float
    const Tensor& grad_output = problem_.output;
    for (Index rank = ranks.begin; rank < ranks.end; ++rank) {
      const Band band = band_at(rank);
      const Tile tile = tile_of(grad_output, band, band.rows);
      look_ahead(band_at(rank + 1), grad_output, problem_.input);
      if (grad_weight) stage(band, problem_.y.source(band.rows, {0, 3}), problem_.x.padding);
      const bool direct = grad_output.holds<T>();
      if (!direct) grad_output.read(tile, &own_[0], bands_.pitch);
      const T* grads = direct ? static_cast<const T*>(grad_output.data) + tile.origin : own_;
      const Index pitch = direct ? tile.row_stride : bands_.pitch;
      T sums[12] = {};
      grad_weight ? pair<true>(tile, grads, pitch, sums) : pair<false>(tile, grads, pitch, sums);
      for (int i = 0; i < 10; ++i) totals[i] += sums[i];
    }
    T sums[12];
    std::copy(totals.begin(), totals.end(), sums);
    if (grad_weight) grad_weight.write({channel * 9, 1, 0, 9, 1}, sums, 9);
    if (grad_bias) grad_bias.write({channel, 1, 0, 1, 1}, sums + 9, 1);
  }

 private:
  using V = Vec<T>;
  using Three = std::array<V, 3>;
  static constexpr int kN = kLanes<T>;

  struct Band {
    Range rows;
    Index channel, n;
  };

  // Two runs of memory, each fetched at a steady pace.
  struct Ahead {
    uintptr_t own, source;
    Index own_step, source_step;

    ACCELOPS_INLINE void step() {
      const auto fetch = [](uintptr_t at)
                             ACCELOPS_LAMBDA { __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2); };
      fetch(own), fetch(source);
      if constexpr (Stride == 2) fetch(own + own_step / 2), fetch(source + source_step / 2);
      own += own_step, source += source_step;
    }
  };

  Band select(Index item) const {
    const Range rows = next_piece(item, problem_.y.length(), bands_.rows);
    const Index channel = peel(item, problem_.channels);
    return {rows, channel, item};
  }

  static Tile tile_of(const Tensor& map, const Band& band, Range rows) {
    return {map.at(band.n, band.channel, rows.begin), rows.size(), map.strides[2], map.shape[3], 1};
  }

  void look_ahead(const Band& next, const Tensor& own, const Tensor& source) {
    const Axis& y = problem_.y;
    const Index rows = y.transposed ? ceil_div(next.rows.size(), Stride) : next.rows.size();
    const Index steps = rows * ceil_div(problem_.x.outputs, kN);
    const Tile owned = tile_of(own, next, next.rows),
               read = tile_of(source, next, y.source(next.rows, {0, 3}).within(y.source_map()));
    const auto first = [](const Tensor& map, const Tile& tile) {
      return reinterpret_cast<uintptr_t>(map.data) + tile.origin * map.element_bytes();
    };
    const auto pace = [&](const Tensor& map, const Tile& tile) {
      return ceil_div(tile.rows * tile.row_stride * map.element_bytes(), steps);
    };
    ahead_ = {first(own, owned), first(source, read), pace(own, owned), pace(source, read)};
  }

  // Copies these rows of the source to `source_`, with this many zeros to their left.
  void stage(const Band& band, Range rows, Index margin) {
    const Tensor& source = problem_.source();
    const Range inside = rows.within(problem_.y.source_map());
    for (Index row = rows.begin; row < rows.end; ++row) {
      if (row < inside.begin || row >= inside.end)
        std::fill_n(source_ + (row - rows.begin) * bands_.pitch, bands_.pitch, 0);
    }
    if (!inside.size()) return;
    source.read(tile_of(source, band, inside), source_ + (inside.begin - rows.begin) * bands_.pitch + margin,
                bands_.pitch);
  }

  // What a vector of targets reads from one row, for each column of the window.
  static ACCELOPS_INLINE Three taps(const T* row) {
    if constexpr (Stride == 1) return {load(row), load(row + 1), load(row + 2)};
    const auto first = unzip(load(row), load(row + kN));
    return {first[0], first[1], unzip(load(row + 2), load(row + 2 + kN))[0]};
  }

  // Calls body(x, the lanes before x that it repeats) for vectors that cover 0..columns.
  template <class F>
  static ACCELOPS_INLINE void each_column(Index columns, F body) {
    for (Index x = 0; x < columns; x += kN) body(std::min(x, columns - kN), std::max<Index>(x + kN - columns, 0));
  }

  ACCELOPS_NOINLINE void convolve(const T* weights, T bias, const Tile& tile, T* sums, Index sums_pitch) {
    V w[9];
    unroll<9>([&](int i) ACCELOPS_LAMBDA { w[i] = weights[i] - V{}; });
    const V start = bias - V{};
    const auto add = [&](V sum, int i, const Three& t)
                         ACCELOPS_LAMBDA { return sum + w[3 * i] * t[0] + w[3 * i + 1] * t[1] + w[3 * i + 2] * t[2]; };
    const Index pitch = bands_.pitch, rows = tile.rows;
    Ahead ahead = ahead_;
    each_column(tile.columns, [&](Index x, Index) ACCELOPS_LAMBDA {
      const T* row = source_ + x * Stride;
      const auto next_row = [&]() ACCELOPS_LAMBDA {
        const Three t = taps(std::exchange(row, row + pitch));
        return Three{opaque(t[0]), opaque(t[1]), opaque(t[2])};
      };
      V one = add(start, 0, next_row()), two{};  // the sums that have had one row of the window, and two
      if constexpr (Stride == 1) {
        const Three t = next_row();
        two = add(one, 1, t), one = add(start, 0, t);
      }
      T* sum = sums + x;
      for (Index i = 0; i < rows; ++i, sum += sums_pitch) {
        ahead.step();
        if constexpr (Stride == 2) two = add(one, 1, next_row());
        const Three t = next_row();
        store(sum, add(two, 2, t));
        if constexpr (Stride == 1) two = add(one, 1, t);
        one = add(start, 0, t);
      }
    });
  }

  // The input's gradient at stride 2, padding included: each pixel of the source starts a square of four in `own_`.
  ACCELOPS_NOINLINE void spread(const T* weights, Index rows, Index columns) {
    V w[9];
    unroll<9>([&](int i) ACCELOPS_LAMBDA { w[i] = weights[i] - V{}; });
    const Index pitch = bands_.pitch;
    Ahead ahead = ahead_;
    each_column(columns, [&](Index x, Index) ACCELOPS_LAMBDA {
      const T* row = source_ + x;
      T* sum = own_ + 2 * x;
      for (Index i = 0; i < rows; ++i, row += pitch, sum += 2 * pitch) {
        ahead.step();
        const V corner = load(row), above = load(row + 1), left = load(row + pitch), here = load(row + pitch + 1);
        store_zipped(sum, w[0] * here + w[2] * left + w[6] * above + w[8] * corner, w[1] * here + w[7] * above);
        store_zipped(sum + pitch, w[3] * here + w[5] * left, w[4] * here);
      }
    });
  }

  // totals[0..9) += `grads` times each tap's inputs, and totals[9] += `grads`.
  template <bool Taps>
  ACCELOPS_NOINLINE void pair(const Tile& tile, const T* grads, Index grads_pitch, T* totals) {
    V sums[3][4] = {};
    IntVec<T> lanes;
    unroll<kN>([&](int i) ACCELOPS_LAMBDA { lanes[i] = i; });
    const Index pitch = bands_.pitch, rows = tile.rows;
    Ahead ahead = ahead_;
    each_column(tile.columns, [&](Index x, Index repeated) ACCELOPS_LAMBDA {
      const IntVec<T> fresh = lanes >= Int<T>(repeated);
      const T *row = source_ + x * Stride, *grad = grads + x;
      for (Index i = 0; i < rows; ++i, row += Stride * pitch, grad += grads_pitch) {
        ahead.step();
        const V factor = keep(fresh, load(grad));
        sums[2][1] += factor;
        unroll<3 * Taps>([&](int k) ACCELOPS_LAMBDA {
          const Three t = taps(row + k * pitch);
          unroll<3>([&](int j) ACCELOPS_LAMBDA { sums[(3 * k + j) / 4][(3 * k + j) % 4] += factor * t[j]; });
        });
      }
    });
    unroll<3>([&](int i) ACCELOPS_LAMBDA { add_totals<T, kN>(totals + 4 * i, sums[i]); });
  }

  const Problem& problem_;
  const Bands<T>& bands_;
  Buffer<T> source_, own_;
  Ahead ahead_{};
};

}  // namespace accelops::depthwise_conv2d
