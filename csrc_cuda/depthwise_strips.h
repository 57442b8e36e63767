// Depthwise convolution with a small kernel, which is bound by memory.
//
// Rows of 7, 14 or 110 pixels are not aligned, but a strip of whole rows with its halo is one flat range of NCHW, and
// so are several whole planes. A block copies that range to shared memory 16 bytes at a time, and its results back the
// same way. A team of threads has each plane. A thread holds the kernel in registers and sums eight pixels of a column,
// so that neighbouring lanes read neighbouring banks.
#pragma once

#include "lattice.h"

namespace accelops::depthwise_conv2d {

constexpr int kRun = 8;    // pixels of a column
constexpr int kAlign = 8;  // elements, which are whole vectors in every dtype
constexpr int kStripThreads = 256;

// Some rows of consecutive planes, and their place in shared memory, which has the same alignment.
template <class S>
struct Flat {
  Index begin;
  int length;
  S* tile;

  // Room for a range of this length, wherever it begins.
  static constexpr Index capacity(Index length) { return round_up(length, kAlign) + kAlign; }

  DEVICE int head() const { return lesser(int(-begin & (kAlign - 1)), length); }
  DEVICE int tail() const { return length - (length - head()) % kAlign; }

  // The first threads each take one of the elements before and after the whole vectors.
  DEVICE int edge() const {
    const int thread = threadIdx.x;
    return thread < head() ? thread : tail() + thread - head();
  }

  DEVICE void read(const Scalars<S>& tensor) const {
    constexpr int kBatch = 4;
    const S loose = edge() < length ? tensor[begin + edge()] : 0;
    tensor.typed([&](auto vectors) {
      constexpr int kWidth = decltype(vectors)::kWidth, kStep = kStripThreads * kWidth;
#pragma unroll 1
      for (int at = head() + threadIdx.x * kWidth; at < tail(); at += kBatch * kStep) {
        typename decltype(vectors)::Bits bits[kBatch];
        UNROLLED(i, kBatch) bits[i] = vectors.load_if(at + i * kStep < tail(), begin + at + i * kStep);
        UNROLLED(i, kBatch) {
          if (at + i * kStep < tail()) store_tile(tile + at + i * kStep, vectors.widen(bits[i]));
        }
      }
    });
    if (edge() < length) tile[edge()] = loose;
  }

  DEVICE void write(const Scalars<S>& tensor) const {
    tensor.typed([&](auto vectors) {
      constexpr int kWidth = decltype(vectors)::kWidth;
#pragma unroll 2
      for (int at = head() + threadIdx.x * kWidth; at < tail(); at += kStripThreads * kWidth) {
        vectors.store(begin + at, load_tile<kWidth>(tile + at));
      }
    });
    if (edge() < length) tensor.set(begin + edge(), tile[edge()]);
  }
};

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
    Flat<S> source, target;
  };

  DEVICE Strip strip(Index index, Index first_plane, int planes) const {
    const int top = int(index) * rows - lead, above = source_row(top);
    const auto flat = [&](Point size, int first, int end, S* tile) {
      const Index begin = (first_plane * size.y + first) * size.x;
      const int length = ((planes - 1) * size.y + greater(lesser(end, size.y) - first, 0)) * size.x;
      return Flat<S>{begin, length, tile + (begin & (kAlign - 1))};
    };
    const int first_source = greater(above, 0), first_target = greater(top, 0);
    return {top, first_source, first_target, flat(source, first_source, above + reach(rows), shared<S>()),
            flat({height, width}, first_target, top + rows, shared<S>() + target_tile)};
  }

  // Calls body(row, x, pixels) for this thread's runs. `pixels` is the run's first in the target's tile.
  template <class Body>
  DEVICE void each_run(const Strip& strip, Body body) const {
    const int runs = (lesser(rows, height - strip.top) + kRun - 1) / kRun;
#pragma unroll 1
    for (int item = threadIdx.x & (team - 1); item < runs * width; item += team) {
      int run = item;
      const int x = width.peel(run), row = strip.top + run * kRun;
      body(row, x, strip.target.tile + (plane() * height + row - strip.first_target) * width + x);
    }
  }

  DEVICE int first_tap(int x) const { return (padding.x - x) & (Up - 1); }

  // Calls body(r, i, j, value) for each product of a run: its pixel r, by tap (i, first_tap + j * Up).
  template <class Body>
  DEVICE void each_product(const Strip& strip, int row, int x, Body body) const {
    const int top = source_row(row), left = (x * Down - padding.x + first_tap(x)) / Up;
    const S* line = strip.source.tile + (plane() * source.y + top - strip.first_source) * source.x + left;
    bool inside[kTaps];
    UNROLLED(j, kTaps) inside[j] = within(left + j, source.x) && first_tap(x) + j * Up < K;
    UNROLLED(s, reach(kRun)) {
      S values[kTaps];
      UNROLLED(j, kTaps) values[j] = inside[j] && within(top + s, source.y) ? line[s * source.x + j] : 0;
      UNROLLED(r, kRun) {
        const int i = s * Up - r * Down;
        if (i >= 0 && i < K)
          UNROLLED(j, kTaps) body(r, i, j, values[j]);
      }
    }
  }
};

// The output or, with the kernel mirrored, the input's gradient.
template <class S, int K, int Down, int Up>
struct StripFilter {
  static constexpr int kThreads = kStripThreads, kBlocks = K * sizeof(S) <= 12 ? 4 : 2;
  Strips<S, K, Down, Up> strips;
  Scalars<S> source, weight, bias, target;
  bool mirrored;
  Count channels;
  Index planes;

  DEVICE void operator()(Index task) const {
    const Index index = strips.count.peel(task), first = task * strips.planes();
    const auto strip = strips.strip(index, first, int(lesser(planes - first, strips.planes())));
    Index plane = first + strips.plane();
    const bool live = plane < planes;
    const Index channel = channels.peel(plane);

    S weights[K * K];
    weight.template typed<1>([&](auto elements) {
      UNROLLED(i, K * K) weights[i] = elements.load(channel * K * K + (mirrored ? K * K - 1 - i : i))[0];
    });
    const S start = bias.data ? bias[channel] : 0;
    strip.source.read(source);
    __syncthreads();
    if (live) {
      strips.each_run(strip, [&](int row, int x, S* pixels) {
        const bool odd = strips.first_tap(x);
        S sums[kRun];
        UNROLLED(r, kRun) sums[r] = start;
        strips.each_product(strip, row, x, [&](int r, int i, int j, S value) {
          const int tap = i * K + j * Up;
          add_product(sums[r], odd && j * Up + 1 < K ? weights[(tap + 1) % (K * K)] : weights[tap], value);
        });
        UNROLLED(r, kRun) {
          if (within(row + r, strips.height)) pixels[r * strips.width] = sums[r];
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
  static constexpr int kThreads = kStripThreads, kBlocks = K * sizeof(S) <= 12 ? 4 : 2, kSums = K * K + 1;
  Strips<S, K, Down, 1> strips;
  Scalars<S> input, grad;
  S *for_weight, *for_bias;
  Count slices;
  Index batch, channels;

  DEVICE void operator()(Index task) const {
    const Index slice = slices.peel(task), first = task * strips.planes(), channel = first + strips.plane();
    Array<S, kSums> sums{};
    for (Index unit = slice; unit < batch * strips.count; unit += slices) {
      Index sample = unit;
      const Index index = strips.count.peel(sample);
      const auto strip = strips.strip(index, sample * channels + first, int(lesser(channels - first, strips.planes())));
      if (unit != slice) __syncthreads();  // the last strip has been read
      strip.source.read(input);
      strip.target.read(grad);
      __syncthreads();
      if (channel >= channels) continue;
      strips.each_run(strip, [&](int row, int x, const S* pixels) {
        const int present = strips.height - row;
        S grads[kRun];
        UNROLLED(r, kRun) sums[K * K] += grads[r] = r < present ? pixels[r * strips.width] : 0;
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
