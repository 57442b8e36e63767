// Depthwise convolution with a small kernel, which is bound by memory.
//
// Rows of 7, 14 or 110 pixels are not aligned, but a strip of whole rows with its halo is one flat range of NCHW, and
// so are several whole planes. A block copies that range to shared memory 16 bytes at a time, and its results back the
// same way. A team of threads has each plane. A thread holds the kernel in registers and sums eight pixels of a column,
// so that neighbouring lanes read neighbouring banks.
#pragma once

#include "depthwise_general.h"
#include "flat.h"
#include "point.h"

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
  using Taps = Array<Array<S, kTaps>, K>;

  Point source, padding;
  int height, width;         // of the target
  SmallCount columns, team;  // both are multiples of `Up`, so that all of a thread's columns have the same taps
  int lead;                  // rows before the target's first, which put every run's windows on a source row
  int rows;                  // of a strip
  int planes;                // of a strip, each with a team
  int target_tile;
  int source_pitch, target_pitch;  // in bytes
  SmallCount count;

  static ANYWHERE constexpr int reach(int rows) { return ((rows - 1) * Down + K - 1) / Up + 1; }
  DEVICE int plane() const { return team.quotient(threadIdx.x); }
  DEVICE int source_row(int row) const { return (row * Down - padding.y) / Up; }

  struct Strip {
    int top, first_source, first_target;  // rows
    Rows<S> source, target;
  };

  DEVICE Strip strip(int index, int first_plane, int present) const {
    const int top = index * rows - lead, above = source_row(top);
    const auto flat = [&](Point size, int first, int end, S* tile) {
      const Index begin = (Index(first_plane) * size.y + first) * size.x;
      const int length = ((present - 1) * size.y + greater(lesser(end, size.y) - first, 0)) * size.x;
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
    const int runs = unsigned(lesser(rows, height - strip.top) + kRun - 1) / kRun;
#pragma unroll 1
    for (int item = threadIdx.x & (team - 1); item < runs * columns; item += team) {
      int run = item;
      const int x = columns.peel(run);
      if (Up > 1 && x >= width) continue;
      const int row = strip.top + run * kRun;
      body(row, x, strip.target.tile + (plane() * height + row - strip.first_target) * width + x);
    }
  }

  DEVICE int first_tap() const { return (padding.x - threadIdx.x) & (Up - 1); }

  // This thread's taps of a channel's kernel: (i, j) is the kernel's (i, first_tap + j * Up).
  DEVICE Taps taps_of(const Scalars<S>& weight, Index channel, bool mirrored) const {
    Taps taps;
    weight.template typed<1>([&](auto elements) {
      const int direction = mirrored ? -1 : 1;
      const auto first = elements + (channel * K * K + (mirrored ? K * K - 1 : 0) + direction * first_tap());
      UNROLLED(i, K)
        UNROLLED(j, kTaps) taps[i][j] = (first + direction * (i * K + j * Up)).load_if(first_tap() + j * Up < K)[0];
    });
    return taps;
  }

  // Calls body(r, i, j, value, inside) for each product of a run: its pixel r, by this thread's tap (i, j). A value
  // that is not `inside` the map is a zero.
  template <class Body>
  DEVICE void each_product(const Strip& strip, int row, int x, Body body) const {
    constexpr int kReach = reach(kRun);
    const int top = source_row(row), left = (x * Down - padding.x + first_tap()) / Up;
    const S* line = strip.source.tile + (plane() * source.y + top - strip.first_source) * source.x + left;
    const S* lines[kReach];
    UNROLLED(s, kReach) {
      lines[s] = has_source(top, s) ? line : shared<S>();
      line = below(line, source_pitch);
    }
    UNROLLED(j, kTaps) {
      if (!within(left + j, source.x) || first_tap() + j * Up >= K) continue;
      S values[kReach];
      UNROLLED(s, kReach) values[s] = lines[s][j];
      const int first = afresh(top);
      UNROLLED(s, kReach)
        UNROLLED(i, K) {
          const int distance = s * Up - i, r = distance / Down;
          if (distance >= 0 && distance % Down == 0 && r < kRun) body(r, i, j, values[s], has_source(first, s));
        }
    }
  }

  // Whether the source has this row of a run's reach. The padding is less than a kernel.
  DEVICE bool has_source(int top, int s) const { return s < source.y - top && (s * Up >= K || s >= -top); }

  // Calls body(r, pixel) for those of a run's pixels that the target has.
  template <class Body>
  DEVICE void each_pixel(int row, S* pixel, Body body) const {
    const int present = afresh(height - row);
    UNROLLED(r, kRun) {
      if (r < present && (Up == 1 || r || row >= 0)) body(r, *pixel);
      pixel = below(pixel, target_pitch);
    }
  }

  // With a pitch in elements, nvcc takes three instructions for each row.
  template <class T>
  static DEVICE T* below(T* pixel, int pitch) {
    return (T*)((const char*)pixel + pitch);
  }
};

// The output or, with the kernel mirrored, the input's gradient.
template <class S, int K, int Down, int Up>
struct StripFilter {
  static constexpr int kThreads = kStripThreads, kBlocks = K * sizeof(S) <= 12 ? 5 : 3;
  Strips<S, K, Down, Up> strips;
  Scalars<S> source, weight, bias, target;
  bool mirrored;
  SmallCount channels;
  int planes;

  DEVICE void operator()(Index task) const {
    int group = int(task);
    const int index = strips.count.peel(group);
    const int first = group * strips.planes;
    const auto strip = strips.strip(index, first, lesser(planes - first, strips.planes));
    int plane = first + strips.plane();
    const bool live = plane < planes;
    const int channel = channels.peel(plane);

    const auto weights = strips.taps_of(weight, channel, mirrored);
    const S start = bias.at_if(channel, bias.data);
    strips.read_source(strip, source);
    __syncthreads();
    if (live) {
      strips.each_run(strip, [&](int row, int x, S* pixels) {
        S sums[kRun];
        UNROLLED(r, kRun) sums[r] = start;
        strips.each_product(strip, row, x,
                            [&](int r, int i, int j, S value, bool) { add_product(sums[r], weights[i][j], value); });
        strips.each_pixel(row, pixels, [&](int r, S& pixel) { pixel = sums[r]; });
      });
    }
    __syncthreads();
    strip.target.write(target);
  }
};

// All three gradients from one reading of `grad`. An input pixel's window on `grad` gives its own gradient with the
// weights, and theirs with its value. So the target's tile holds the input first, and then the input's gradient. A team
// keeps its channel through a slice of the samples' strips, and leaves partial sums.
template <class S, int K, int Up>
struct StripGradients {
  using Shape = Strips<S, K, 1, Up>;
  using Strip = typename Shape::Strip;
  using Taps = typename Shape::Taps;
  static constexpr int kThreads = kStripThreads, kBlocks = K * sizeof(S) <= 12 ? 5 : K < 7 ? 3 : 2;
  static constexpr int kSums = K * K + 1, kScratch = team_scratch(kThreads, kSums);
  Shape strips;
  Scalars<S> grad, input, weight, grad_input;  // the last two may be left out
  PartialRows<S> partials;
  bool for_bias;
  SmallCount slices;
  int units, channels;  // a unit is one strip of one sample

  DEVICE void operator()(Index task) const {
    int group = int(task);
    const int slice = slices.peel(group);
    const int first = group * strips.planes;
    const int planes = lesser(channels - first, strips.planes);
    Taps weights{}, sums{};
    S total = 0;
    if (grad_input.data) weights = strips.taps_of(weight, first + lesser(strips.plane(), planes - 1), true);
#pragma unroll 1
    for (int unit = slice; unit < units; unit += slices) {
      const Strip strip = reread(*this).read(unit, first, afresh(planes));
      __syncthreads();
      if (strips.plane() < afresh(planes)) {
        reread(*this).add_own_rows(total, strip);
        reread(*this).add_runs(sums, weights, strip);
      }
      __syncthreads();
      reread(*this).write(strip);
    }
    reread(*this).store(sums, total, slice, first, planes);
  }

  DEVICE Strip read(int unit, int first_channel, int planes) const {
    int sample = unit;
    const int index = afresh(strips.count.peel(sample));
    const Strip strip = strips.strip(index, sample * channels + first_channel, planes);
    strips.read_source(strip, grad);
    strip.target.read(reread(*this).input);
    return strip;
  }

  DEVICE void write(const Strip& strip) const {
    if (!grad_input.data) return;
    strip.target.write(grad_input);
    __syncthreads();  // the tile has been read
  }

  DEVICE void add_runs(Taps& sums, const Taps& weights, const Strip& strip) const {
    strips.each_run(strip, [&](int row, int x, S* pixels) {
      S inputs[kRun] = {}, results[kRun] = {};
      strips.each_pixel(row, pixels, [&](int r, S pixel) { inputs[r] = pixel; });
      strips.each_product(strip, row, x, [&](int r, int i, int j, S value, bool inside) {
        add_product(results[r], weights[i][j], value);
        S sum = sums[i][j];
        add_product(sum, inputs[r], value);
        sums[i][j] = inside ? sum : sums[i][j];  // a zero would still spread a NaN
      });
      strips.each_pixel(row, pixels, [&](int r, S& pixel) { pixel = results[r]; });
    });
  }

  // Strips overlap on `grad`, so each adds up the rows before the next one's first.
  DEVICE void add_own_rows(S& total, const Strip& strip) const {
    if (!for_bias) return;
    const bool last = strip.top + strips.rows >= strips.height;
    const int end = last ? strips.source.y : lesser(strips.source_row(strip.top + strips.rows), strips.source.y);
    const S* const plane = strip.source.tile + strips.plane() * strips.source.y * strips.source.x;
#pragma unroll 1
    for (int i = threadIdx.x & (strips.team - 1); i < (end - strip.first_source) * strips.source.x; i += strips.team) {
      total += plane[i];
    }
  }

  // The teams' totals meet in shared memory, so that they leave in whole sectors.
  DEVICE void store(const Taps& sums, S total, Index slice, Index first, int planes) const {
    Array<S, kSums> all;
    UNROLLED(i, K)
      UNROLLED(j, K) all[K * K - 1 - (i * K + j)] = j % Up == strips.first_tap() ? sums[i][j / Up] : 0;
    all[K * K] = total;
    S *const taps = shared<S>() + kScratch, *const biases = taps + strips.planes * K * K;
    sum_teams(all, strips.team,
              [&](int i, S sum) { *(i < K * K ? taps + strips.plane() * K * K + i : biases + strips.plane()) = sum; });
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < planes * K * K; i += kThreads) partials.of_weight(slice)[first * K * K + i] = taps[i];
    if (for_bias && int(threadIdx.x) < planes) partials.of_bias(slice)[first + threadIdx.x] = biases[threadIdx.x];
  }
};

}  // namespace accelops::depthwise_conv2d
