// Depthwise convolution with a small kernel, which is bound by memory.
//
// Rows of 7, 14 or 110 pixels are not aligned, but a strip of whole rows with its halo is one flat range of NCHW, and
// so are several whole planes. A block copies that range to shared memory 16 bytes at a time, and its results back the
// same way. A team of threads has each plane. A thread holds the kernel in registers and sums eight pixels of a column,
// so that neighbouring lanes read neighbouring banks.
#pragma once

#include "flat.h"
#include "lattice.h"

namespace accelops::depthwise_conv2d {

constexpr int kRun = 8;             // pixels of a column
constexpr int kStripThreads = 128;  // few, so that each has several runs for the work of finding its strip

template <class S>
using Rows = Flat<S, kStripThreads>;

// The K by K windows of a target map on a source map that has `Up - 1` zeros between its pixels, `Down` apart. A
// convolution has its stride as `Down`, and its input's gradient has it as `Up`.
template <class S, int K, int Down, int Up>
struct Strips {
  static constexpr int kTaps = (K + Up - 1) / Up;  // of a row, that meet source pixels

  Point source, padding;
  int height;  // of the target
  SmallCount width, team;
  int lead;  // rows before the target's first, which put every run's windows on a source row
  int rows;  // of a strip
  int target_tile;
  Count count;

  static ANYWHERE constexpr int reach(int rows) { return ((rows - 1) * Down + K - 1) / Up + 1; }
  ANYWHERE int planes() const { return kStripThreads / team; }
  DEVICE int plane() const { return team.quotient(threadIdx.x); }
  DEVICE int source_row(int row) const { return (row * Down - padding.y) / Up; }

  struct Strip {
    int top, first_source, first_target;  // rows
    Rows<S> source, target;
  };

  DEVICE Strip strip(Index index, Index first_plane, int planes) const {
    const int top = int(index) * rows - lead, above = source_row(top);
    const auto flat = [&](Point size, int first, int end, S* tile) {
      const Index begin = (first_plane * size.y + first) * size.x;
      const int length = ((planes - 1) * size.y + greater(lesser(end, size.y) - first, 0)) * size.x;
      return Rows<S>{begin, length, tile + (begin & (kAlign - 1))};
    };
    const int first_source = greater(above, 0), first_target = greater(top, 0);
    return {top, first_source, first_target, flat(source, first_source, above + reach(rows), shared<S>() + kAlign),
            flat({height, width}, first_target, top + rows, shared<S>() + target_tile)};
  }

  // Shared memory starts with a few zeros, which stand for every row outside the map.
  DEVICE void read_source(const Strip& strip, const Scalars<S>& tensor) const {
    if (threadIdx.x < kAlign) shared<S>()[threadIdx.x] = 0;
    strip.source.read(tensor);
  }

  // Calls body(row, x, pixels) for this thread's runs. `pixels` is the run's first in the target's tile.
  template <class Body>
  DEVICE void each_run(const Strip& strip, Body body) const {
    const int runs = (lesser(rows, height - strip.top) + kRun - 1) / kRun;
#pragma unroll 1
    for (int item = threadIdx.x & (team - 1); item < runs * width; item += team) {
      int run = item;
      const int x = width.peel(run);
      const int row = strip.top + run * kRun;
      body(row, x, strip.target.tile + (plane() * height + row - strip.first_target) * width + x);
    }
  }

  DEVICE int first_tap(int x) const { return (padding.x - x) & (Up - 1); }

  // Calls body(r, i, j, value) for each product of a run: its pixel r, by tap (i, first_tap + j * Up).
  template <class Body>
  DEVICE void each_product(const Strip& strip, int row, int x, Body body) const {
    const int top = source_row(row), left = (x * Down - padding.x + first_tap(x)) / Up;
    const S* line = strip.source.tile + (plane() * source.y + top - strip.first_source) * source.x + left;
    const S* lines[reach(kRun)];
    UNROLLED(s, reach(kRun)) lines[s] = within(top + s, source.y) ? line + s * source.x : shared<S>();
    UNROLLED(j, kTaps) {
      if (!within(left + j, source.x) || first_tap(x) + j * Up >= K) continue;
      S values[reach(kRun)];
      UNROLLED(s, reach(kRun)) values[s] = lines[s][j];
      UNROLLED(r, kRun)
        UNROLLED(i, K) {
          if ((r * Down + i) % Up == 0) body(r, i, j, values[(r * Down + i) / Up]);
        }
    }
  }
};

// The output or, with the kernel mirrored, the input's gradient.
template <class S, int K, int Down, int Up>
struct StripFilter {
  static constexpr int kThreads = kStripThreads, kBlocks = K * sizeof(S) <= 12 ? 5 : 3;
  Strips<S, K, Down, Up> strips;
  Scalars<S> source, weight, bias, target;
  bool mirrored;
  Count channels;
  Index planes;

  DEVICE void operator()(Index task) const {
    const Index index = strips.count.peel(task);
    const Index first = task * strips.planes();
    const auto strip = strips.strip(index, first, int(lesser(planes - first, strips.planes())));
    Index plane = first + strips.plane();
    const bool live = plane < planes;
    const Index channel = channels.peel(plane);

    S weights[K * K];
    weight.template typed<1>([&](auto elements) {
      const auto first_tap = elements + (channel * K * K + (mirrored ? K * K - 1 : 0));
      UNROLLED(i, K * K) weights[i] = (first_tap + i * (mirrored ? -1 : 1)).load()[0];
    });
    const S start = bias.data ? bias[channel] : 0;
    strips.read_source(strip, source);
    __syncthreads();
    if (live) {
      strips.each_run(strip, [&](int row, int x, S* pixels) {
        const bool odd = strips.first_tap(x);
        S sums[kRun];
        UNROLLED(r, kRun) sums[r] = start;
        strips.each_product(strip, row, x, [&](int r, int i, int j, S value) {
          const S even = weights[i * K + j * Up], next = weights[i * K + lesser(j * Up + 1, K - 1)];
          add_product(sums[r], odd ? next : even, value);
        });
        UNROLLED(r, kRun) {
          if (r < strips.height - row && (Up == 1 || r || row >= 0)) pixels[r * strips.width] = sums[r];
        }
      });
    }
    __syncthreads();
    strip.target.write(target);
  }
};

// Partial sums of the weight's and the bias's gradients. A team keeps its channel through a slice of the samples'
// strips.
template <class S, int K, int Down>
struct StripPartials {
  static constexpr int kThreads = kStripThreads, kBlocks = K * sizeof(S) <= 12 ? 5 : 3, kSums = K * K + 1;
  Strips<S, K, Down, 1> strips;
  Scalars<S> input, grad;
  S *for_weight, *for_bias;
  Count slices;
  Index batch, channels;

  DEVICE void operator()(Index task) const {
    const Index slice = slices.peel(task);
    const Index first = task * strips.planes();
    const Index channel = first + strips.plane();
    Array<S, kSums> sums{};
    for (Index unit = slice; unit < batch * strips.count; unit += slices) {
      Index sample = unit;
      const Index index = strips.count.peel(sample);
      const auto strip = strips.strip(index, sample * channels + first, int(lesser(channels - first, strips.planes())));
      if (unit != slice) __syncthreads();  // the last strip has been read
      strips.read_source(strip, input);
      strip.target.read(grad);
      __syncthreads();
      if (channel >= channels) continue;
      strips.each_run(strip, [&](int row, int x, const S* pixels) {
        const int present = strips.height - row;
        S grads[kRun];
        UNROLLED(r, kRun) {
          grads[r] = r < present ? pixels[r * strips.width] : 0;
          sums[K * K] += grads[r];
        }
        strips.each_product(strip, row, x, [&](int r, int i, int j, S value) {
          if (r < present) add_product(sums[i * K + j], grads[r], value);  // a zero would still spread a NaN
        });
      });
    }
    sum_teams(sums, strips.team, [&](int i, S total) {
      if (channel >= channels) return;
      (i < K * K ? for_weight + (channel * K * K + i) * slices : for_bias + channel * slices)[slice] = total;
    });
  }
};

}  // namespace accelops::depthwise_conv2d
