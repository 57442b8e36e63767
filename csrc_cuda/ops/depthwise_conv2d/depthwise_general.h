// Depthwise convolution with any window: a thread for each element, and a block for each slice of a weight's sum.
#pragma once

#include "launch.h"
#include "taps.h"

namespace accelops::depthwise_conv2d {

struct Geometry {
  Index batch;
  Count channels, multiplier;  // `channels` are the output's
  Window y, x;
  bool channels_last;  // of every map

  ANYWHERE Index taps() const { return y.kernel * x.kernel; }
};

// Each slice of a sum over the batch has a row of partial sums: the weight's, and then the bias's.
template <class S>
struct PartialRows {
  S* data;
  Index weights, biases;

  DEVICE S* of_weight(Index slice) const { return data + slice * (weights + biases); }
  DEVICE S* of_bias(Index slice) const { return of_weight(slice) + weights; }
};

struct Place {
  Index sample, channel, y, x;
};

// The input or the output, or a gradient of theirs, in either layout.
template <class S>
struct Map {
  Scalars<S> tensor;
  Count channels, height, width;
  bool channels_last;

  static Map input(const Geometry& g, Scalars<S> tensor) {
    return {tensor, g.channels / g.multiplier, g.y.size, g.x.size, g.channels_last};
  }
  static Map output(const Geometry& g, Scalars<S> tensor) {
    return {tensor, g.channels, g.y.outputs, g.x.outputs, g.channels_last};
  }

  DEVICE S operator[](Place place) const {
    const Index pixel = place.y * width + place.x, area = height * width;
    const Index inner = channels_last ? pixel * channels + place.channel : place.channel * area + pixel;
    return tensor[place.sample * channels * area + inner];
  }

  // Elements are counted as they lie in memory, so that neighbouring threads have neighbouring ones.
  DEVICE Place place(Index element) const {
    Place place;
    place.channel = channels_last ? channels.peel(element) : 0;
    place.x = width.peel(element);
    place.y = height.peel(element);
    if (!channels_last) place.channel = channels.peel(element);
    place.sample = element;
    return place;
  }
};

template <class S>
struct GeneralOutput : PerThread {
  Geometry g;
  Map<S> input, output;
  Scalars<S> weight, bias;

  DEVICE void operator()(Index element) const {
    const Place own = output.place(element);
    const Index source = g.multiplier.quotient(own.channel);
    S sum = 0;
    each_tap(g.y, own.y, [&](Index i, Index y) {
      each_tap(g.x, own.x, [&](Index j, Index x) {
        add_product(sum, weight[own.channel * g.taps() + i * g.x.kernel + j], input[{own.sample, source, y, x}]);
      });
    });
    output.tensor.set(element, bias.data ? sum + bias[own.channel] : sum);
  }
};

template <class S>
struct GeneralInputGradient : PerThread {
  Geometry g;
  Map<S> grad, result;
  Scalars<S> weight;

  DEVICE void operator()(Index element) const {
    const Place own = result.place(element);
    S sum = 0;
    for (Index channel = own.channel * g.multiplier; channel < (own.channel + 1) * g.multiplier; ++channel) {
      each_reader(g.y, own.y, [&](Index i, Index ho) {
        each_reader(g.x, own.x, [&](Index j, Index wo) {
          add_product(sum, weight[channel * g.taps() + i * g.x.kernel + j], grad[{own.sample, channel, ho, wo}]);
        });
      });
    }
    result.tensor.set(element, sum);
  }
};

// Partial sums of the weight's gradient or, with one tap and no input, of the bias's.
template <class S>
struct GeneralPartials {
  static constexpr int kThreads = 256, kBlocks = 2;
  Geometry g;
  Map<S> grad, input;
  PartialRows<S> partials;
  Count taps, kernel_width, slices;

  DEVICE void operator()(Index task) const {
    Index channel = task;
    Index i = taps.peel(channel);
    const Index slice = slices.peel(channel);
    S* const partial =
        input.tensor.data ? partials.of_weight(slice) + channel * taps + i : partials.of_bias(slice) + channel;
    const Index j = kernel_width.peel(i);
    Array<S, 1> sum{};
    for (Index place = slice * kThreads + threadIdx.x; place < g.batch * g.y.outputs * g.x.outputs;
         place += slices * kThreads) {
      Index sample = place;
      const Index wo = g.x.outputs.peel(sample);
      const Index ho = g.y.outputs.peel(sample);
      const Index y = g.y.pixel(ho, i);
      const Index x = g.x.pixel(wo, j);
      if (!input.tensor.data) {
        sum[0] += grad[{sample, channel, ho, wo}];
      } else if (within(y, g.y.size) && within(x, g.x.size)) {
        add_product(sum[0], grad[{sample, channel, ho, wo}], input[{sample, g.multiplier.quotient(channel), y, x}]);
      }
    }
    sum_teams(sum, kThreads, [&](int, S total) { *partial = total; });
  }
};

}  // namespace accelops::depthwise_conv2d
