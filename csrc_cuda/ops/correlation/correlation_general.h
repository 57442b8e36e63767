// Correlation with any window, stride and padding: a thread for each element of a result.
#pragma once

#include "launch.h"
#include "taps.h"

namespace accelops::correlation {

// Unlike the CPU's, it works its centre out each time: storing that costs these kernels up to seven registers.
struct PatchAxis : Window {
  Count patch, step;  // the number of displacements, and the pixels in one

  ANYWHERE Index centre() const { return (patch - 1) / 2; }
  DEVICE Index shift(Index displacement) const { return (displacement - centre()) * step; }

  // The displacements that take the pixel, or if `back` bring it, from inside the map.
  DEVICE Range overlapping(Index pixel, bool back) const {
    return steps_within(size, (back ? size - 1 - pixel : pixel) + shift(0), step, patch);
  }
};

struct Geometry {
  Index batch;
  Count channels;
  PatchAxis y, x;
};

// An input, which is contiguous or channels-last.
template <class S>
struct Features {
  Scalars<S> tensor;
  Index plane, pixel;  // strides

  DEVICE S at(const Geometry& g, Index sample, Index channel, Index y, Index x) const {
    return tensor[sample * g.channels * g.y.size * g.x.size + channel * plane + (y * g.x.size + x) * pixel];
  }
};

template <class S>
struct GeneralVolume : PerThread {
  Geometry g;
  Features<S> input1, input2;
  Scalars<S> output;

  DEVICE void operator()(Index element) const {
    Index sample = element;
    const Index wo = g.x.outputs.peel(sample);
    const Index ho = g.y.outputs.peel(sample);
    const Index dx = g.x.shift(g.x.patch.peel(sample));
    const Index dy = g.y.shift(g.y.patch.peel(sample));
    S sum = 0;
    each_tap(g.y, ho, [&](Index, Index y) {
      each_tap(g.x, wo, [&](Index, Index x) {
        if (!within(y + dy, g.y.size) || !within(x + dx, g.x.size)) return;
        S part = 0;
#pragma unroll 2
        for (Index channel = 0; channel < g.channels; ++channel) {
          add_product(part, input1.at(g, sample, channel, y, x), input2.at(g, sample, channel, y + dy, x + dx));
        }
        sum += part;
      });
    });
    output.set(element, sum);
  }
};

template <class S>
struct GeneralGather : PerThread {
  Geometry g;
  Scalars<S> grad;
  Features<S> other;
  Scalars<S> result;
  bool second;

  DEVICE void operator()(Index element) const {
    Index sample = element;
    const Index x = g.x.size.peel(sample);
    const Index y = g.y.size.peel(sample);
    const Index channel = g.channels.peel(sample);
    const Range ps = g.y.overlapping(y, second), qs = g.x.overlapping(x, second);
    const int sign = second ? -1 : 1;
    S sum = 0;
    for (Index p = ps.begin; p < ps.end; ++p) {
      for (Index q = qs.begin; q < qs.end; ++q) {
        const Index other_y = y + sign * g.y.shift(p), other_x = x + sign * g.x.shift(q);
        const Index rows = ((sample * g.y.patch + p) * g.x.patch + q) * g.y.outputs;
        const S value = other.at(g, sample, channel, other_y, other_x);
        each_reader(g.y, second ? other_y : y, [&](Index, Index ho) {
          each_reader(g.x, second ? other_x : x,
                      [&](Index, Index wo) { add_product(sum, grad[(rows + ho) * g.x.outputs + wo], value); });
        });
      }
    }
    result.set(element, sum);
  }
};

}  // namespace accelops::correlation
