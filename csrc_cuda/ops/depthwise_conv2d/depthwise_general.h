// Depthwise convolution with any window: a thread for each element, and a block for each slice of a weight's sum.
#pragma once

#include "launch.h"
#include "taps.h"

namespace accelops::depthwise_conv2d {

struct Geometry {
  Index batch;
  Count channels, multiplier;  // `channels` are the output's
  Window y, x;

  ANYWHERE Index taps() const { return y.kernel * x.kernel; }
  DEVICE Index in(Index plane, Index row, Index column) const { return (plane * y.size + row) * x.size + column; }
  DEVICE Index out(Index plane, Index row, Index column) const {
    return (plane * y.outputs + row) * x.outputs + column;
  }
  DEVICE Index channel(Index plane) const { return channels.peel(plane); }
};

template <class S>
struct GeneralOutput : PerThread {
  Geometry g;
  Scalars<S> input, weight, bias, output;

  DEVICE void operator()(Index element) const {
    Index plane = element;
    const Index wo = g.x.outputs.peel(plane);
    const Index ho = g.y.outputs.peel(plane);
    const Index channel = g.channel(plane), source = g.multiplier.quotient(plane);
    S sum = 0;
    each_tap(g.y, ho, [&](Index i, Index y) {
      each_tap(g.x, wo, [&](Index j, Index x) {
        add_product(sum, weight[channel * g.taps() + i * g.x.kernel + j], input[g.in(source, y, x)]);
      });
    });
    output.set(element, bias.data ? sum + bias[channel] : sum);
  }
};

template <class S>
struct GeneralInputGradient : PerThread {
  Geometry g;
  Scalars<S> grad, weight, result;

  DEVICE void operator()(Index element) const {
    Index source = element;
    const Index x = g.x.size.peel(source);
    const Index y = g.y.size.peel(source);
    S sum = 0;
    for (Index plane = source * g.multiplier; plane < (source + 1) * g.multiplier; ++plane) {
      const Index filter = g.channel(plane) * g.taps();
      each_reader(g.y, y, [&](Index i, Index ho) {
        each_reader(g.x, x, [&](Index j, Index wo) {
          add_product(sum, weight[filter + i * g.x.kernel + j], grad[g.out(plane, ho, wo)]);
        });
      });
    }
    result.set(element, sum);
  }
};

// Partial sums of the weight's gradient or, with one tap and no input, of the bias's.
template <class S>
struct GeneralPartials {
  static constexpr int kThreads = 256, kBlocks = 2;
  Geometry g;
  Scalars<S> grad, input;
  S* partials;
  Count taps, kernel_width, slices;

  DEVICE void operator()(Index task) const {
    Index channel = task;
    Index i = taps.peel(channel);
    const Index slice = slices.peel(channel);
    const Index partial = (channel * taps + i) * slices + slice;
    const Index j = kernel_width.peel(i);
    Array<S, 1> sum{};
    for (Index place = slice * kThreads + threadIdx.x; place < g.batch * g.y.outputs * g.x.outputs;
         place += slices * kThreads) {
      Index sample = place;
      const Index wo = g.x.outputs.peel(sample);
      const Index ho = g.y.outputs.peel(sample);
      const Index plane = sample * g.channels + channel;
      const Index y = g.y.pixel(ho, i);
      const Index x = g.x.pixel(wo, j);
      if (!input.data) {
        sum[0] += grad[g.out(plane, ho, wo)];
      } else if (within(y, g.y.size) && within(x, g.x.size)) {
        add_product(sum[0], grad[g.out(plane, ho, wo)], input[g.in(g.multiplier.quotient(plane), y, x)]);
      }
    }
    sum_teams(sum, kThreads, [&](int, S total) { partials[partial] = total; });
  }
};

}  // namespace accelops::depthwise_conv2d
