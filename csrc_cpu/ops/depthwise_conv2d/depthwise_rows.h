// A 3 by 3 window at stride 1 or 2 on NCHW maps, with pixels in the lanes. So few taps would not repay the
// transposition to a canvas; 25 already do.
//
// An item is a band of one plane, or a few small planes. A column of vectors slides down it and loads each row once,
// with masks in place of the padding; the sums that the row adds to stay in registers. On a narrow map a vector of 16
// lanes holds two planes (`depthwise_halves.h`). Meanwhile the next item is prefetched. float32 is used where it lies,
// and other types pass through L1.
#pragma once

#include "depthwise_conv2d.h"
#include "depthwise_halves.h"

namespace accelops::depthwise_conv2d {

// How the planes are cut into items: `count` bands each, for `channels` of them at a time.
struct Bands {
  static constexpr int K = 3;
  Index channels, count;

  static bool serve(const Problem& problem) {
    const auto plain = [&](const PassAxis& axis) {
      return axis.kernel == K && axis.stride == problem.y.stride && axis.dilation == 1 && axis.padding < K;
    };
    return plain(problem.y) && plain(problem.x) && problem.y.stride <= 2 && problem.multiplier == 1 &&
           problem.output.dtype != ACCELOPS_FLOAT64 && problem.input.strides[3] == 1 &&
           problem.output.strides[3] == 1 && problem.x.size <= kMostWidth && problem.x.outputs >= kLeastWidth;
  }

  Bands(const Problem& problem, const Launch& launch) {
    const Index pixels = problem.y.size * problem.x.size;
    channels = even_size(problem.channels, std::min(kPixels / pixels, kMostChannels));
    if (channels > 1 && channels < problem.channels) channels += channels % 2;  // a vector may hold two
    count = std::clamp<Index>(problem.y.outputs / (4 * K), 1, ceil_div(pixels, kPixels));
    while (!launch.balanced(items(problem)) && channels > 1) channels = even_size(problem.channels, channels - 1);
    while (!launch.balanced(items(problem)) && count < problem.y.outputs / 4) ++count;
  }

  Index groups(const Problem& problem) const { return ceil_div(problem.channels, channels); }
  Index items(const Problem& problem) const { return problem.batch * groups(problem) * count; }

 private:
  static constexpr Index kLeastWidth = 5, kMostWidth = 2048;  // narrower rows leave most lanes empty
  static constexpr Index kPixels = 3 << 10;                   // an item's two sides then stay in L1
  static constexpr Index kMostChannels = 64;                  // and so do its weights' sums
};

template <int Stride>
class Rows {
 public:
  Rows(const Problem& problem, const Bands& bands)
      : problem_(problem),
        bands_(bands),
        planes_(kSplit && problem.x.outputs <= kHalf ? 2 : 1),
        width_(kN / planes_),
        source_(room(problem.source(), problem.y.source_size(ceil_div(problem.y.length(), bands.count), K)), {}),
        target_(room(problem.target(), ceil_div(problem.y.length(), bands.count)), {}),
        weights_(bands.channels * kTaps),
        bias_(bands.channels),
        sums_(ceil_div(bands.channels, planes_) * kSums),
        totals_(round_up(bands.channels, planes_) * kSums) {}

  // One item of the output, or for a transposed problem of the input's gradient.
  void operator()(Index index) { (*this)(index, index + 1); }
  void operator()(Index index, Index next) {
    const Item item = select(index);
    const Tensor &target = problem_.target(), &bias = problem_.bias;
    if (!(item.channels == std::exchange(weighted_, item.channels))) {
      each_tile(problem_.weight, {0, item.channels, {0, K}},
                [&](const Tile& tile, Index at) { problem_.weight.read(tile, weights_ + at, tile.columns); });
      if (bias) bias.read({bias.at(0, item.channels.begin), 1, 0, item.channels.size(), bias.strides[1]}, &bias_[0], 0);
    }
    const View source = fetch(problem_.source(), source_of(item), source_);
    const bool direct =
        target.holds<float>() && (kSplit || target.shape[3] >= (problem_.y.transposed ? Stride * kN : kN));
    const View sums = direct ? in_place(target, item) : buffered(target, item, target_);
    look_ahead(select(next));
    problem_.y.transposed ? spread(item, source, sums) : convolve(item, source, sums);
    if (direct) return;
    each_tile(target, item, [&](const Tile& tile, Index at) { target.write(tile, sums.first + at, tile.columns); });
  }

  // The gradients of the weight and of the bias, from those items of one group of channels that have these ranks.
  // Any `transposed` worker takes each of them next, while it is in the cache.
  void operator()(Index group, Range ranks, const Tensor& grad_weight, const Tensor& grad_bias, Rows* transposed) {
    const auto index_of = [&](Index rank) {
      return (rank / bands_.count * bands_.groups(problem_) + group) * bands_.count + rank % bands_.count;
    };
    Item item = select(index_of(ranks.begin));
    for (Index rank = ranks.begin, pending = 0; rank < ranks.end; ++rank) {
      const Item next = select(index_of(rank + 1));
      look_ahead(next);
      const View inputs = grad_weight ? fetch(problem_.input, source_of(item), source_) : View{};
      pair(item, inputs, fetch(problem_.output, item, target_));
      if (transposed) (*transposed)(index_of(rank), index_of(rank + 1));
      pending += item.ys.size() * ceil_div(problem_.x.outputs, width_);
      if (pending >= kPendingTerms || rank == ranks.end - 1) {
        flush();
        pending = 0;
      }
      item = next;
    }
    for (Index c = 0; c < item.channels.size(); ++c) {
      float sums[kSums];
      for (int i = 0; i < kSums; ++i) sums[i] = totals_[c * kSums + i];
      if (grad_weight) grad_weight.write({(item.channels.begin + c) * kTaps, 1, 0, kTaps, 1}, sums, 0);
      if (grad_bias) grad_bias.write({item.channels.begin + c, 1, 0, 1, 1}, sums + kTaps, 0);
    }
    std::fill_n(&totals_[0], round_up(bands_.channels, planes_) * kSums, 0);
  }

 private:
  static constexpr int kN = kLanes<float>;
  static constexpr int K = Bands::K, kTaps = K * K, kSums = kTaps + 1;  // the last sum is the bias's
  static constexpr int kLive = (K + Stride - 1) / Stride;  // rows of the output that one row of the input adds to
  static constexpr Index kMargin = 4 * kN;                 // of elements beside a view, which are loaded and masked
  using V = Vec<float>;
  using Mask = IntVec<float>;
  using Taps = std::array<V, K>;

  // Some rows of an item's planes, as float.
  struct View {
    float* first;
    Index pitch, plane_pitch;
    Range rows;
  };

  // The next item's run of the output and of the input, each fetched at a steady pace.
  struct NextRuns {
    static constexpr int kLines[2] = {1, int(ceil_div(Stride * Stride * sizeof(V), kCacheLine))};  // for each step
    uintptr_t next[2];
    Index pace[2];

    ACCELOPS_INLINE void step() {
      unroll<2>([&](auto i) ACCELOPS_LAMBDA {
        unroll<kLines[i]>([&](int) ACCELOPS_LAMBDA {
          prefetch(next[i]);
          next[i] += pace[i];
        });
      });
    }
  };

  Index room(const Tensor& map, Index rows) const { return bands_.channels * rows * map.shape[3] + 2 * kMargin; }

  Item select(Index index) const {
    const Range ys = piece(problem_.y.length(), bands_.count, peel(index, bands_.count));
    const Range channels = next_piece(index, problem_.channels, bands_.channels);
    return {index, channels, ys};
  }

  Item source_of(Item item) const {
    item.ys = problem_.y.source(item.ys, {0, K}).within(problem_.y.source_map());
    return item;
  }

  // Calls body(tile, its place in a dense copy of the item), for as few tiles as the strides allow.
  template <class F>
  static void each_tile(const Tensor& map, const Item& item, F body) {
    const Index origin = map.at(item.n, item.channels.begin, item.ys.begin), planes = item.channels.size();
    const Index width = map.shape[3], pixels = item.ys.size() * width, step = map.strides[3];
    if (!pixels) return;
    if (map.strides[2] == width * step) {
      const Index runs = map.strides[1] == pixels * step ? 1 : planes;
      return body({origin, runs, map.strides[1], planes / runs * pixels, step}, 0);
    }
    for (Index c = 0; c < planes; ++c) {
      body({origin + c * map.strides[1], item.ys.size(), map.strides[2], width, step}, c * pixels);
    }
  }

  static View in_place(const Tensor& map, const Item& item) {
    float* first = static_cast<float*>(map.address(map.at(item.n, item.channels.begin, item.ys.begin)));
    return {first, map.strides[2], map.strides[1], item.ys};
  }
  static View buffered(const Tensor& map, const Item& item, float* buffer) {
    return {buffer + kMargin, map.shape[3], item.ys.size() * map.shape[3], item.ys};
  }

  // At either end of a tensor, the margin would lie outside it.
  static View fetch(const Tensor& map, const Item& item, float* buffer) {
    const Index after = map.at(map.shape[0] - 1 - item.n, map.shape[1] - item.channels.end, map.shape[2] - item.ys.end);
    const Index before = map.at(item.n, item.channels.begin, item.ys.begin);
    if (map.holds<float>() && std::min(before, after) >= kMargin) return in_place(map, item);
    const View view = buffered(map, item, buffer);
    each_tile(map, item, [&](const Tile& tile, Index at) { map.read(tile, view.first + at, tile.columns); });
    return view;
  }

  void look_ahead(const Item& next) {
    const Index rows = next.ys.size() / (problem_.y.transposed ? Stride : 1) + kLive - 1;
    const Index steps = ceil_div(next.channels.size(), planes_) * rows * ceil_div(problem_.x.outputs, width_);
    const auto aim = [&](int i, const Tensor& map, const Item& item) {
      const Index size = map.element_bytes(), origin = map.at(item.n, item.channels.begin, item.ys.begin);
      ahead_.next[i] = reinterpret_cast<uintptr_t>(map.data) + origin * size;
      const Index bytes = map.at(0, item.channels.size() - 1, item.ys.size()) * size;
      ahead_.pace[i] = ceil_div(bytes, steps * NextRuns::kLines[i]);
    };
    aim(problem_.y.transposed, problem_.target(), next);
    aim(!problem_.y.transposed, problem_.source(), source_of(next));
  }

  static ACCELOPS_INLINE Mask ramp() {
    static constexpr int32_t kRamp[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load_as<Mask>(kRamp);
  }

  // The channel in the second half of the vectors whose first holds `c`. An odd one out is in both.
  Index partner(const Item& item, Index c) const {
    return kSplit ? std::min(c + planes_, item.channels.size()) - 1 : c;
  }

  // The way to that half, in a map that has `step` pixels for each lane. Without halves, the way to the next vector.
  Index apart(const Item& item, Index c, const View& view, int step) const {
    if (!kSplit) return kN;
    return planes_ == 2 ? (partner(item, c) - c) * view.plane_pitch : step * kHalf;
  }

  template <int Step>
  RowStore<Step> store_of(Index columns) const {
    return {columns, planes_ == 2 ? columns : columns - Step * kHalf};
  }

  // The lanes for which `first + column * step` lies in 0..size.
  ACCELOPS_INLINE Mask inside(Index first, int step, Index size) const {
    const Mask at = (ramp() & int32_t(width_ - 1)) * step + int32_t(first);
    return (at >= 0) & (at < int32_t(size));
  }

  // Calls body(clip) for the outputs from `x` on. clip(j, vector) clears the lanes that have no output, or no input for
  // the window's column j; for j = K, only the former.
  template <class F>
  ACCELOPS_INLINE void with_clip(Index x, F body) const {
    const PassAxis& axis = problem_.x;
    const Index left = x * Stride - axis.padding;
    if constexpr (!kSplit) {  // AVX-512 has the time to mask every vector
      if (left >= 0 && left + (kN - 1) * Stride + K <= axis.size)
        return body([](int, V all) ACCELOPS_LAMBDA { return all; });
    }
    Mask masks[K + 1];
    masks[K] = inside(x, 1, axis.outputs);
    unroll<K>([&](int j) ACCELOPS_LAMBDA { masks[j] = masks[K] & inside(left + j, Stride, axis.size); });
    body([&](int j, V some) ACCELOPS_LAMBDA { return keep(masks[j], some); });
  }

  // Calls body(step, edge) for 0..steps, where `edge` is a constant that is false in `inner`.
  template <class F>
  static ACCELOPS_INLINE void each_step(Index steps, Range inner, F body) {
    for (Index step = 0; step < steps; ++step) {
      if (step == inner.begin) {
        for (; step < inner.end; ++step) body(step, std::false_type{});
        if (step == steps) return;
      }
      body(step, std::true_type{});
    }
  }

  // Walks down the input, `Stride` rows for each step, which begins one row of the output and ends another. It calls
  // row(step, edge, which of them, its taps) for those that exist, and then done(step, edge).
  template <class Clip, class Row, class Done>
  ACCELOPS_INLINE void slide(const Item& item, const View& inputs, Index c, Index x, Clip clip, Row row,
                             Done done) const {
    const Index top = item.ys.begin * Stride - problem_.y.padding - inputs.rows.begin, rows = inputs.rows.size();
    const Index pitch = inputs.pitch, origin = c * inputs.plane_pitch + top * pitch + x * Stride - problem_.x.padding;
    const Index second = apart(item, c, inputs, Stride);
    const Range inner{kLive - 1, std::min((rows - top) / Stride, item.ys.size())};
    each_step(item.ys.size() + kLive - 1, inputs.first ? inner : Range{}, [&](Index step, auto edge) ACCELOPS_LAMBDA {
      unroll<Stride>([&](auto i) ACCELOPS_LAMBDA {
        const Index y = step * Stride + i;
        if (edge && size_t(top + y) >= size_t(rows)) return;
        Taps taps;
        unroll<K>([&](int j) ACCELOPS_LAMBDA {
          const float* first = inputs.first + (origin + y * pitch + j / Stride * Stride);
          const V tap = Stride == 1 ? load_halves(first, second) : unzip(load(first), load(first + second))[j % 2];
          taps[j] = opaque(clip(j, tap));
        });
        row(step, edge, i, taps);
      });
      done(step, edge);
    });
  }

  static ACCELOPS_INLINE V by_half(float first, float second) {
    return kSplit ? (ramp() < kHalf ? first - V{} : second - V{}) : first - V{};
  }

  ACCELOPS_INLINE std::array<V, kTaps> weights_of(const Item& item, Index c) const {
    const float *first = weights_ + c * kTaps, *second = weights_ + partner(item, c) * kTaps;
    std::array<V, kTaps> weights;
    unroll<kTaps>([&](int i) ACCELOPS_LAMBDA { weights[i] = by_half(first[i], second[i]); });
    return weights;
  }

  // Covers a row with vectors of `width`; the last overlaps its neighbour. Unless it is split, one that is wider than
  // the row runs on into the next row of the buffer, which is written later.
  template <class F>
  static ACCELOPS_INLINE void each_column(Index columns, Index width, F body) {
    for (Index x = 0; x < columns; x += width) body(std::max<Index>(std::min(x, columns - width), 0));
  }

  ACCELOPS_NOINLINE void convolve(const Item item, const View inputs, const View outputs) {
    NextRuns ahead = ahead_;
    const auto store = store_of<1>(problem_.x.outputs);
    each_column(problem_.x.outputs, width_, [&](Index x) ACCELOPS_LAMBDA {
      with_clip(x, [&](auto clip) ACCELOPS_LAMBDA {
        for (Index c = 0; c < item.channels.size(); c += planes_) {
          const auto weights = weights_of(item, c);
          const V bias = by_half(bias_[c], bias_[partner(item, c)]);
          const Index second = apart(item, c, outputs, 1);
          V sums[kLive] = {bias};  // the newest first
          float* output = outputs.first + c * outputs.plane_pitch + x;
          const auto row = [&](Index, auto, auto i, const Taps& taps) ACCELOPS_LAMBDA {
            unroll<K>([&](int j) ACCELOPS_LAMBDA {
              unroll<ceil_div(K - i, Stride)>(
                  [&](int age) ACCELOPS_LAMBDA { sums[age] += weights[(age * Stride + i) * K + j] * taps[j]; });
            });
          };
          slide(item, inputs, c, x, clip, row, [&](Index step, auto edge) ACCELOPS_LAMBDA {
            ahead.step();
            if (!edge || step >= kLive - 1) store(output + (step - kLive + 1) * outputs.pitch, second, sums[kLive - 1]);
            unroll<kLive - 1>([&](int i) ACCELOPS_LAMBDA { sums[kLive - 1 - i] = sums[kLive - 2 - i]; });
            sums[0] = bias;
          });
        }
      });
    });
  }

  // Adds to the sums of each tap, and of the bias, lane by lane.
  ACCELOPS_NOINLINE void pair(const Item item, const View inputs, const View grads) {
    NextRuns ahead = ahead_;
    const size_t rows = item.ys.size();
    for (Index x = 0; x < problem_.x.outputs; x += width_) {
      with_clip(x, [&](auto clip) ACCELOPS_LAMBDA {
        for (Index c = 0; c < item.channels.size(); c += planes_) {
          V sums[kSums] = {};
          const float* column = grads.first + c * grads.plane_pitch + x;
          const Index second = apart(item, c, grads, 1);
          const auto grad = [&](Index y)
                                ACCELOPS_LAMBDA { return clip(K, load_halves(column + y * grads.pitch, second)); };
          const auto row = [&](Index step, auto edge, auto i, const Taps& taps) ACCELOPS_LAMBDA {
            unroll<ceil_div(K - i, Stride)>([&](int age) ACCELOPS_LAMBDA {
              if (edge && size_t(step - age) >= rows) return;
              const V factor = opaque(grad(step - age));
              unroll<K>([&](int j) ACCELOPS_LAMBDA { sums[(age * Stride + i) * K + j] += factor * taps[j]; });
            });
          };
          slide(item, inputs, c, x, clip, row, [&](Index step, auto edge) ACCELOPS_LAMBDA {
            ahead.step();
            if (!edge || size_t(step) < rows) sums[kTaps] += grad(step);
          });
          unroll<kSums>([&](int i) ACCELOPS_LAMBDA { sums_[(c >> (planes_ - 1)) * kSums + i] += sums[i]; });
        }
      });
    }
  }

  void flush() {
    for (Index c = 0; c < bands_.channels; c += planes_) {
      for (int i = 0; i < kSums; ++i) {
        const V sums = add_lanes<kHalf>(std::exchange(sums_[(c >> (planes_ - 1)) * kSums + i], V{}));
        totals_[c * kSums + i] += sums[0];
        if constexpr (kSplit) totals_[(c + planes_ - 1) * kSums + i] += sums[kN - 1];
      }
    }
  }

  // The input's gradient. A row of the output's adds to K of its rows, and completes `Stride` of them. With a stride,
  // the window's even and odd columns make alternate pixels.
  ACCELOPS_NOINLINE void spread(const Item item, const View grads, const View inputs) {
    NextRuns ahead = ahead_;
    const Index start = problem_.y.source(item.ys, {0, K}).begin, grad_rows = grads.rows.size(), rows = item.ys.size();
    const Index top = start - grads.rows.begin, lead = start * Stride - problem_.y.padding - item.ys.begin;  // <= 0
    const Range inner{std::max(-top, ceil_div(-lead, Stride)), std::min(grad_rows - top, (rows - lead) / Stride)};
    const auto store = store_of<Stride>(problem_.x.size);
    each_column(problem_.x.size, Stride * width_, [&](Index x) ACCELOPS_LAMBDA {
      const Index left = x + problem_.x.padding;
      const Index starts[2] = {ceil_div(left, Stride), ceil_div(left - 1, Stride)};
      Mask masks[K];
      unroll<K>([&](int j)
                    ACCELOPS_LAMBDA { masks[j] = inside(starts[j % Stride] - j / Stride, 1, problem_.x.outputs); });
      for (Index c = 0; c < item.channels.size(); c += planes_) {
        const auto weights = weights_of(item, c);
        const Index second_grad = apart(item, c, grads, 1), second = apart(item, c, inputs, Stride);
        V sums[K][Stride] = {};
        float* input = inputs.first + c * inputs.plane_pitch + x;
        each_step(ceil_div(rows - lead, Stride), inner, [&](Index step, auto edge) ACCELOPS_LAMBDA {
          ahead.step();
          if (!edge || size_t(top + step) < size_t(grad_rows)) {
            const float* row = grads.first + c * grads.plane_pitch + (top + step) * grads.pitch;
            unroll<K>([&](int j) ACCELOPS_LAMBDA {
              const V tap = keep(masks[j], load_halves(row + starts[j % Stride] - j / Stride, second_grad));
              unroll<K>([&](int i) ACCELOPS_LAMBDA { sums[i][j % Stride] += weights[i * K + j] * tap; });
            });
          }
          unroll<Stride>([&](int i) ACCELOPS_LAMBDA {
            const Index y = lead + step * Stride + i;
            if (edge && size_t(y) >= size_t(rows)) return;
            float* pixels = input + y * inputs.pitch;
            const V even = sums[i][0], odd = sums[i][Stride - 1];
            Stride == 2 && left % 2 ? store(pixels, second, odd, even) : store(pixels, second, even, odd);
          });
          unroll<K * Stride>([&](auto n) ACCELOPS_LAMBDA {
            constexpr int i = n / Stride, j = n % Stride;
            if constexpr (i + Stride < K) {
              sums[i][j] = sums[i + Stride][j];
            } else {
              sums[i][j] = V{};
            }
          });
        });
      }
    });
  }

  const Problem& problem_;
  const Bands& bands_;
  const Index planes_, width_;  // of a vector
  Buffer<float> source_, target_, weights_, bias_;
  Buffer<V> sums_;
  Buffer<double> totals_;
  Range weighted_{};  // the channels in `weights_` and `bias_`
  NextRuns ahead_{};
};

}  // namespace accelops::depthwise_conv2d
