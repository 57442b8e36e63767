// What softsplat's kernels share: where a source pixel goes, and which pixel and channels a thread has.
//
// A block has a tile of one sample, 16 pixels wide, so that the far ends of its taps lie close together too. A pixel
// belongs to a run of lanes, which take its channels in turn, four at a time: a quad.
#pragma once

#include "bilinear.h"
#include "ops/softsplat/weighting.h"

namespace accelops::softsplat {

using bilinear::Tap;

constexpr int kQuad = 4;  // The widest atomic adds so many.

// These take a quad as one access if V is that wide, and otherwise as elements that are `stride` apart. The channels
// from `count` on are zero, or are not stored.
template <class V>
DEVICE Array<typename V::Sum, kQuad> load_quad(V cursor, Index stride, int count) {
  if constexpr (V::kWidth == kQuad) {
    return V::widen(cursor.load_if(count > 0));
  } else {
    const auto bits = load_rows<kQuad>(cursor, stride, 0, count);
    return {bits[0][0], bits[1][0], bits[2][0], bits[3][0]};
  }
}

template <class V>
DEVICE void store_quad(V cursor, Index stride, int count, const Array<typename V::Sum, kQuad>& values) {
  if constexpr (V::kWidth == kQuad) {
    cursor.store(values);
  } else {
    UNROLLED(i, kQuad) {
      if (i < count) cursor.store({values[i]});
      cursor = cursor + stride;
    }
  }
}

// Four values in workspace, 16 bytes at a time.
template <class S>
DEVICE Array<S, kQuad> load_sums(S* workspace) {
  Array<S, kQuad> values;
  UNROLLED(span, kQuad / kSpan<S>) {
    const auto bits = Vectors<S>{workspace + span * kSpan<S>}.load();
    UNROLLED(i, kSpan<S>) values[span * kSpan<S> + i] = bits[i];
  }
  return values;
}

template <class S>
DEVICE void store_sums(S* workspace, const Array<S, kQuad>& values) {
  UNROLLED(span, kQuad / kSpan<S>) {
    Span<S> part;
    UNROLLED(i, kSpan<S>) part[i] = values[span * kSpan<S> + i];
    Vectors<S>{workspace + span * kSpan<S>}.store(part);
  }
}

struct Pixel {
  Index sample;
  int y, x;
  static constexpr Index group = 0;
};

// The strides of a tensor that is contiguous or channels-last.
struct Strides {
  Index sample, channel, pixel;

  explicit Strides(const TensorArgument& tensor)
      : sample(tensor.shape[1] * tensor.shape[2] * tensor.shape[3]),
        channel(is_contiguous(tensor) ? tensor.shape[2] * tensor.shape[3] : 1),
        pixel(is_contiguous(tensor) ? 1 : tensor.shape[1]) {}

  DEVICE Index at(Index n, Index place) const { return n * sample + place * pixel; }
};

template <class S>
struct Sources {
  Scalars<S> flow, metric;
  Strides flow_strides;
  Weighting<S> weighting;
  int height, width;
  Index pixels;  // of a sample

  explicit Sources(const Inputs& arguments)
      : flow(scalars<S>(arguments.flow)),
        metric(scalars<S>(arguments.metric)),
        flow_strides(arguments.flow),
        weighting(arguments),
        height(int(arguments.flow.shape[2])),
        width(int(arguments.flow.shape[3])),
        pixels(Index(height) * width) {}

  DEVICE bool has(const Pixel& pixel) const { return pixel.y < height && pixel.x < width; }
  DEVICE Index place(const Pixel& pixel) const { return Index(pixel.y) * width + pixel.x; }
  DEVICE Index index(const Pixel& pixel) const { return pixel.sample * pixels + place(pixel); }

  // Its mask is the pixel's importance.
  DEVICE Tap<S> tap(const Pixel& pixel) const {
    const Index at = flow_strides.at(pixel.sample, place(pixel));
    const S dx = flow[at], dy = flow[at + flow_strides.channel];
    const S given = metric.at_if(index(pixel), metric.data);
    const S importance = weighting.exponential ? exp(given) : metric.data ? given : 1;
    using Axis = bilinear::Neighbours<S>;
    constexpr bool kOpenBorder = false;
    return {Axis::locate(pixel.y, dy, height, kOpenBorder),
            Axis::locate(pixel.x, dx, width, kOpenBorder),
            importance,
            {0, height, width}};
  }

  // Of a tap's corners, in their sample. One outside the map is moved onto its neighbour, or else to any pixel.
  DEVICE Array<Index, 4> places(const Tap<S>& tap) const {
    Array<Index, 4> places;
    UNROLLED(c, 4) {
      const int y = lesser(greater(tap.y.first + c / 2, 0), height - 1);
      const int x = lesser(greater(tap.x.first + c % 2, 0), width - 1);
      places[c] = place({0, y, x});
    }
    return places;
  }
};

// Divides by a target's divisor with two products. A subnormal one has no reciprocal, so it is scaled first.
template <class S>
struct Quotients {
  S scale = 1, reciprocal = 1;

  DEVICE Quotients(const Weighting<S>& weighting, S total) {
    if (!weighting.divides) return;
    const S divisor = weighting.divisor(total);
    scale = fabs(divisor) < S(0x1p-100) ? S(0x1p64) : 1;
    reciprocal = 1 / (divisor * scale);
  }

  DEVICE S of(S sum) const { return sum * scale * reciprocal; }

  DEVICE Array<S, kQuad> of(Array<S, kQuad> sums) const {
    UNROLLED(i, kQuad) sums[i] = of(sums[i]);
    return sums;
  }
};

// The base of each kernel.
template <class S>
struct ByPixel {
  static constexpr int kThreads = 256, kBlocks = 2;
  static constexpr int kColumns = 16, kMostLanes = kThreads / kColumns;
  Sources<S> sources;
  Strides strides;  // of the input, the output and their gradients
  Index channels;   // that the kernel takes; none if it is to splat one plane
  int lane_bits;
  Count across, down;

  ANYWHERE int lanes() const { return 1 << lane_bits; }
  ANYWHERE int rows() const { return kMostLanes >> lane_bits; }
  DEVICE int lane() const { return threadIdx.x & (lanes() - 1); }

  // It may lie beyond the map.
  DEVICE Pixel pixel_of(Index task) const {
    const unsigned place = threadIdx.x >> lane_bits;
    const int x = int(across.peel(task)) * kColumns + place % kColumns;
    const int y = int(down.peel(task)) * rows() + place / kColumns;
    return {task, y, x};
  }

  // Calls body(channel, its distance from the pixel's first, the quad's channels) for each of this lane's quads. Whole
  // ones have code of their own.
  template <class V, class Body>
  DEVICE void each_quad(Body body) const {
    const int step = kQuad * lanes();
    Index channel = kQuad * lane(), distance = channel * strides.channel;
#pragma unroll 1
    for (; channel + kQuad <= channels; channel += step, distance += step * strides.channel) {
      body(channel, distance, kQuad);
    }
    if (V::kWidth != kQuad && channel < channels) body(channel, distance, int(channels - channel));
  }
};

}  // namespace accelops::softsplat
