// The output and the input's gradient of channels-last float32 under a small window, without AVX-512. A strip of
// `stencil.h` is short there, and with so few taps its set-up would take longer than its sums.
//
// A task owns rows of the target and streams along them. Three pixels by four vectors of sums stay in registers. Where
// neighbours share their three columns, six pixels by two vectors do, and each load serves all that read it. At the
// map's edges it takes one pixel at a time, and only the taps that are inside.
#pragma once

#include "depthwise_conv2d.h"

namespace accelops::depthwise_conv2d {

template <class T>
class Direct {
 public:
  static bool serves(const Problem& problem) {
    const auto dense = [](const Tensor& map) { return map.holds<T>() && map.strides[1] == 1; };
    const Index taps = problem.y.kernel * problem.x.kernel;
    const PassAxis& x = problem.x;
    const bool short_runs = x.kernel <= stencil::kShortRun * x.stride && (x.stride > 1 || x.size > stencil::kStrip);
    return short_runs && dense(problem.input) && dense(problem.output) && problem.multiplier == 1 &&
           problem.channels >= kLanes<T> && taps <= kMostTaps &&
           problem.channels * (taps + 1) * Index{sizeof(T)} <= kMostTileBytes;
  }

  explicit Direct(const Problem& problem)
      : problem_(problem),
        cached_(problem.source().bytes() <= kCachedBytes),
        pitch_(pitch_for<T>(problem.channels)),
        weights_(problem.y.kernel * problem.x.kernel * pitch_),
        bias_(pitch_) {
    const Tensor &weight = problem.weight, &bias = problem.bias;
    const Index columns = problem.x.kernel,
                rows = weight.strides[2] == columns * weight.strides[3] ? problem.y.kernel : 1;
    for (Index i = 0; i < problem.y.kernel; i += rows) {
      const Tile taps{weight.at(0, 0, i), rows * columns, weight.strides[3], problem.channels, weight.strides[1]};
      weight.read(taps, weights_ + i * columns * pitch_, pitch_);
    }
    if (bias) bias.read({0, 1, 0, problem.channels, bias.strides[1]}, &bias_[0], pitch_);
  }

  void operator()(Index row) {
    const PassAxis &y = problem_.y, &x = problem_.x;
    const Tensor &source = problem_.source(), &target = problem_.target();
    const Index top = peel(row, y.length());
    const Index n = row;
    const Line down = y.phase(0, {top, top + 1}, {0, y.kernel});
    const Range is = down.inside(0), pixels{0, x.length()};
    const Index weight_row = x.kernel * pitch_;
    if (y.stride > 1) look_ahead(n, top);  // Without a stride, the hardware keeps up.
    for (Index index = 0; index < x.phases(pixels); ++index) {
      const Line line = x.phase(index, pixels, {0, x.kernel});
      const Index left = line.first - line.filled.begin;
      const auto window = [&](Index column, Range js) {
        const bool any = is.size() && js.size();
        const Index first = source.at(n, 0, down.first - down.filled.begin + is.begin * down.term_step,
                                      left + column * line.target_step + js.begin * line.term_step);
        const Index weight =
            (down.tap + is.begin * down.tap_step) * weight_row + (line.tap + js.begin * line.tap_step) * pitch_;
        return Window{static_cast<const T*>(source.data) + (any ? first : 0),
                      weights_ + (any ? weight : 0),
                      static_cast<T*>(target.data) + target.at(n, 0, top, line.pixel + column * line.pixel_step),
                      {any ? is.size() : 0, down.term_step * source.strides[2], down.tap_step * weight_row},
                      {js.size(), line.term_step * source.strides[3], line.tap_step * pitch_},
                      line.target_step * source.strides[3],
                      line.pixel_step * target.strides[3]};
      };
      const Index inner = line.filled.size() - (line.terms - 1) * line.term_step;
      const Range whole = steps_within(inner, left, line.target_step, line.targets);  // with every tap inside
      for (Index column = 0; column < line.targets;) {
        const Index run = column >= whole.begin ? whole.end - column : 0;
        if (cached_ && run >= kSliding && line.terms == 3 && line.target_step == line.term_step) {
          column += convolve<kSliding>(window(column, {0, line.terms}), run / kSliding);
        } else if (run >= 3 && run != 4) {
          column += convolve<3>(window(column, {0, line.terms}), run / 3 - (run % 3 == 1));
        } else if (run >= 2) {
          column += convolve<2>(window(column, {0, line.terms}), run / 2);
        } else {
          column += convolve<1>(window(column, line.inside(column)), 1);
        }
      }
    }
  }

 private:
  static constexpr Index kMostTaps = 25;
  static constexpr Index kCachedBytes = 8 << 20;  // A larger source waits for memory, which sliding reads worse.
  static constexpr int kSliding = 6;              // These many pixels share their loads.

  // The first pixel's first tap, and the strides from there, all in elements.
  struct Window {
    const T *source, *weights;
    T* sums;
    struct {
      Index count, source, weights;
    } rows, columns;
    Index source_step, sum_step;  // to the next pixel
  };

  // Queues the next row of the target, and the rows of the source that it is first to read.
  void look_ahead(Index n, Index top) {
    const PassAxis &y = problem_.y, &x = problem_.x;
    lookahead_.restart(ceil_div(x.length(), 3) * ceil_div(problem_.channels, 4 * kLanes<T>));
    const auto add = [&](const Tensor& map, Range rows) {
      const Tile tile{map.at(n, 0, rows.begin), rows.size(), map.strides[2], map.shape[3] * problem_.channels, 1};
      if (rows.size() && map.strides[3] == problem_.channels) lookahead_.add_abreast(map, tile);
    };
    const Range now = y.source({top, top + 1}, {0, y.kernel}), next = y.source({top + 1, top + 2}, {0, y.kernel});
    add(problem_.source(), {std::max(now.end, next.begin), next.end});
    add(problem_.target(), {top + 1, top + 2});
  }

  // `blocks` times `Pixels` pixels, whose number it returns.
  template <int Pixels>
  ACCELOPS_NOINLINE Index convolve(Window window, Index blocks) {
    constexpr int kN = kLanes<T>, kMost = Pixels == kSliding ? 2 : 4;  // These many vectors go at once.
    const Index channels = problem_.channels;
    for (Index block = 0; block < blocks; ++block) {
      Index channel = 0;
      for (; channel + kMost * kN <= channels; channel += kMost * kN) sum<Pixels, kMost>(window, channel);
      // The rest overlaps the channels before it.
      const Index rest = std::min(ceil_div(channels - channel, kN), channels / kN);
      unroll<kMost>([&](auto i) ACCELOPS_LAMBDA {
        if (rest == i + 1) sum<Pixels, i + 1>(window, channels - rest * kN);
      });
      if (channels - rest * kN > channel) sum<Pixels, 1>(window, channel);
      if (block + 1 < blocks) {
        window.source += Pixels * window.source_step;
        window.sums += Pixels * window.sum_step;
      }
    }
    return blocks * Pixels;
  }

  template <int Pixels, int Count>
  ACCELOPS_INLINE void sum(const Window& window, Index channel) {
    lookahead_.step();
    Vec<T> sums[Pixels][Count] = {};
    const auto each = [&](auto body)
                          ACCELOPS_LAMBDA { unroll<Count>([&](int v) ACCELOPS_LAMBDA { body(v, v * kLanes<T>); }); };
    for (Index i = 0; i < window.rows.count; ++i) {
      const T* source = window.source + i * window.rows.source + channel;
      const T* weights = window.weights + i * window.rows.weights + channel;
      if constexpr (Pixels == kSliding) {
        each([&](int v, Index at) ACCELOPS_LAMBDA {
          Vec<T> taps[3];
          unroll<3>([&](int j) ACCELOPS_LAMBDA { taps[j] = opaque(load(weights + j * window.columns.weights + at)); });
          const T* place = source + at;
          unroll<Pixels + 2>([&](auto q) ACCELOPS_LAMBDA {
            const Vec<T> pixel = opaque(load(place));
            if (q < Pixels + 1) place = opaque(place + window.source_step);
            unroll<3>([&](int j) ACCELOPS_LAMBDA {
              if (within(q - j, Pixels)) sums[q - j][v] += taps[j] * pixel;
            });
          });
        });
        continue;
      }
      for (Index j = window.columns.count; j > 0; --j) {
        each([&](int v, Index at) ACCELOPS_LAMBDA {
          const Vec<T> weight = opaque(load(weights + at));
          unroll<Pixels>([&](int p)
                             ACCELOPS_LAMBDA { sums[p][v] += weight * load(source + p * window.source_step + at); });
        });
        source += window.columns.source;
        weights += window.columns.weights;
      }
    }
    each([&](int v, Index at) ACCELOPS_LAMBDA {
      const Vec<T> bias = load(bias_ + channel + at);
      unroll<Pixels>(
          [&](int p) ACCELOPS_LAMBDA { store(window.sums + p * window.sum_step + channel + at, sums[p][v] + bias); });
    });
  }

  const Problem& problem_;
  const bool cached_;
  const Index pitch_;
  Buffer<T> weights_, bias_;  // tap by tap
  Lookahead lookahead_;
};

}  // namespace accelops::depthwise_conv2d
