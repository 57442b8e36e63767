// Softsplat's gradients. A thread has some channels of a source, and gathers the output's gradient at its four corners.
//
// That gives the input's gradient, and the source's dot product with each corner. The flow and the metric also change
// the totals, whose gradients are known only when every source has splatted its dots. So in a mode that divides, a
// second launch finishes them.
#pragma once

#include "softsplat_sources.h"

namespace accelops::softsplat {

// A pointer is null where the launch has no use for it.
template <class V>
struct Differentiate : ByPixel<typename V::Sum> {
  using S = typename V::Sum;
  using ByPixel<S>::sources, ByPixel<S>::strides;
  V input, grad, grad_input;
  void *grad_flow, *grad_metric;
  Strides grad_flow_strides;
  S* totals;
  S* total_dots;  // A launch that `finishes` reads these two, and any other writes them.
  S* kept_dots;
  bool finishes;

  DEVICE void operator()(Index task) const {
    const Pixel own = this->pixel_of(task);
    const bool live = sources.has(own);  // The others stay for the shuffles.
    const Pixel pixel{own.sample, lesser(own.y, sources.height - 1), lesser(own.x, sources.width - 1)};
    const Tap<S> tap = sources.tap(pixel);
    const Array<S, 4> own_totals = at_corners(totals, pixel, tap);
    Array<S, 4> dots{};
    if (live && this->channels) dots = gather(pixel, tap, own_totals);
    sum_lanes(dots, this->lanes());
    if (!live || this->lane()) return;
    if (finishes) return finish(pixel, tap, own_totals, dots);
    keep(pixel, tap, dots);
  }

  DEVICE Array<S, 4> at_corners(S* plane, const Pixel& pixel, const Tap<S>& tap) const {
    Array<S, 4> values{};
    if (!plane) return values;
    const Vectors<S, 1> sample{plane + pixel.sample * sources.pixels};
    UNROLLED(c, 4) values[c] = (sample + sources.places(tap)[c]).load()[0];
    return values;
  }

  // Writes the input's gradient, and returns this lane's part of the dots. A corner outside the map has no weight, and
  // reads its neighbour's pixel, which spreads no NaN. A tap with no corner inside gets zeros whatever it has read.
  DEVICE Array<S, 4> gather(const Pixel& pixel, const Tap<S>& tap, const Array<S, 4>& own_totals) const {
    Array<S, 4> weights = tap.weights(), dots{};
    Array<V, 4> corners;
    UNROLLED(c, 4) {
      if (totals && grad_input.data) weights[c] = Quotients<S>(sources.weighting, own_totals[c]).of(weights[c]);
      if (!tap.reads(c)) weights[c] = 0;
      corners[c] = grad + strides.at(pixel.sample, sources.places(tap)[c]);
    }
    const Index origin = strides.at(pixel.sample, sources.place(pixel));
    const V own = input + origin, result = grad_input + origin;
    this->template each_quad<V>([&](Index, Index distance, int count) {
      const Array<S, kQuad> values = load_quad(own + distance, strides.channel, input.data ? count : 0);
      Array<Array<S, kQuad>, 4> grads;
      UNROLLED(c, 4) grads[c] = load_quad(corners[c] + distance, strides.channel, count);
      Array<S, kQuad> sums{};
      UNROLLED(c, 4) {
        UNROLLED(i, kQuad) {
          add_product(sums[i], weights[c], grads[c][i]);
          add_product(dots[c], values[i], grads[c][i]);
        }
      }
      UNROLLED(i, kQuad) sums[i] = tap.counts() ? sums[i] : 0;
      if (grad_input.data) store_quad(result + distance, strides.channel, count, sums);
    });
    return dots;
  }

  DEVICE void keep(const Pixel& pixel, const Tap<S>& tap, const Array<S, 4>& dots) const {
    if (kept_dots) store_sums(kept_dots + 4 * sources.index(pixel), dots);
    if (!total_dots) return;
    S* const sample = total_dots + pixel.sample * sources.pixels;
    UNROLLED(c, 4) {
      if (tap.reads(c)) add_atomically(sample + sources.places(tap)[c], {tap.weights()[c] * dots[c]});
    }
  }

  DEVICE void finish(const Pixel& pixel, const Tap<S>& tap, const Array<S, 4>& own_totals, Array<S, 4> dots) const {
    const Weighting<S>& weighting = sources.weighting;
    if (kept_dots) dots = load_sums(kept_dots + 4 * sources.index(pixel));
    if (totals) {
      const Array<S, 4> splatted = at_corners(total_dots, pixel, tap);
      UNROLLED(c, 4) {
        const Quotients<S> quotients(weighting, own_totals[c]);
        dots[c] = quotients.of(dots[c] - weighting.times_slope(own_totals[c], quotients.of(splatted[c])));
      }
    }
    const bilinear::TapValues<S> by = tap.derivatives(dots);
    if (grad_flow) {
      const Scalars<S> result{grad_flow, sources.flow.dtype};
      const Index at = grad_flow_strides.at(pixel.sample, sources.place(pixel));
      result.set(at, by.x);
      result.set(at + grad_flow_strides.channel, by.y);
    }
    if (grad_metric) {
      const Scalars<S> result{grad_metric, sources.metric.dtype};
      result.set(sources.index(pixel), weighting.exponential ? by.mask * tap.mask() : by.mask);
    }
  }
};

}  // namespace accelops::softsplat
