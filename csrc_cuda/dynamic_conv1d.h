// Dynamic convolution, on (T, B, C) as it lies in memory: a step is a row, and the heads of all samples follow one
// another along it.
//
// Every kernel works on runs of eight steps, which stay in registers while the rows that they reach pass by, 16 bytes
// to a thread. Row j of a run's reach meets its step r through tap j - r.
#pragma once

#include "launch.h"

namespace accelops::dynamic_conv1d {

constexpr int kRun = 8;

struct Geometry {
  Index steps, inputs;  // the rows of the output and of the input
  Index row;            // B * C
  Count depth, heads;   // of a head, and of a sample
  Index batch, taps;
  Index shift;  // from an output's step to the row of its first tap
  bool shared;
};

// The output, or the input's gradient: the same banded product, with the band transposed.
//
// A block has four runs of 32 vectors. The band goes through shared memory 16 rows at a time, as S and with the skew
// taken out, so that one load gives a thread four rows' weights for a step.
template <class V>
struct Band {
  using S = typename V::Sum;
  static constexpr int kColumns = 32, kRuns = 4, kRows = 16, kMostHeads = 8;
  static constexpr int kThreads = kColumns * kRuns, kBlocks = 3;
  static constexpr int kBatch = V::kWidth == 8 ? 8 : kRows;  // rows under way at once, as registers allow
  // Padded by a span each, which spreads both the stores and the heads over the banks.
  static constexpr int kPitch = kRows + kSpan<S>, kHeadSize = kRuns * kRun * kPitch + kSpan<S>;
  static_assert(kThreads == kRows * kRun, "a thread stages one weight of each run and head");
  using Sums = Array<typename V::Values, kRun>;
  using Rows = Array<typename V::Bits, kBatch>;

  Geometry g;
  V source, target;
  Scalars<S> weight;
  bool transposed;
  Index sources, targets, shift;
  int columns;  // that a block uses: fewer where they would cross too many heads
  Count column_blocks;

  DEVICE void operator()(Index task) const {
    const Index first_channel = column_blocks.peel(task) * columns * V::kWidth, first_step = task * kRuns * kRun;
    const int column = threadIdx.x % kColumns, run = threadIdx.x / kColumns;
    const Index end_channel = lesser(first_channel + columns * V::kWidth, g.row);
    const Index channel = first_channel + column * V::kWidth, step = first_step + run * kRun;
    const Index first_head = g.depth.quotient(first_channel);
    const int heads = int(g.depth.quotient(end_channel - 1) - first_head) + 1;
    const bool live = channel < end_channel && step < targets;
    const int head = live ? int(g.depth.quotient(channel) - first_head) : 0;
    const S* const band = shared<S>() + head * kHeadSize + run * kRun * kPitch;

    // Rows that lie outside the sequence for all of the block's runs are left out.
    const Index reach = g.taps + kRun - 1, origin = first_step + shift;
    const int begin = int(lesser(greater(-origin - (kRuns - 1) * kRun, 0), reach));
    const int end = int(greater(lesser(reach, sources - origin), 0));
    Sums sums{};
    for (int j = begin; j < end; j += kRows) {
      Rows rows = load_rows(step + shift + j, live ? end - j : 0, channel);
      if (j > begin) __syncthreads();  // the last band has been read
      stage(first_step, first_head, heads, j);
      __syncthreads();
      UNROLLED(batch, kRows / kBatch) {
        const int next = j + batch * kBatch;
        if (!live || next >= end) continue;
        if (batch) rows = load_rows(step + shift + next, end - next, channel);
        add_rows(sums, rows, band + batch * kBatch, next);
      }
    }
    UNROLLED(r, kRun) {
      if (live && step + r < targets) target.store((step + r) * g.row + channel, sums[r]);
    }
  }

  DEVICE Rows load_rows(Index first, int count, Index channel) const {
    const int low = int(lesser(greater(-first, 0), kBatch)), high = int(greater(lesser(sources - first, count), 0));
    const Index origin = first * g.row + channel;
    Rows rows;
    UNROLLED(i, kBatch) rows[i] = source.load_if(i >= low && i < high, origin + i * g.row);
    return rows;
  }

  // Neighbouring threads read neighbouring taps of one step's weights.
  DEVICE void stage(Index first_step, Index first_head, int heads, int first_row) const {
    const int r = transposed ? threadIdx.x % kRun : threadIdx.x / kRows;
    const int j = transposed ? threadIdx.x / kRun : threadIdx.x % kRows;
    const int k = first_row + j - r;
    if (!within(k, int(g.taps))) return;
    const Index step = first_step + (transposed ? shift + first_row + j : r), tap = transposed ? g.taps - 1 - k : k;
    const Index step_stride = g.shared ? 0 : g.batch * g.heads * g.taps;
    weight.template typed<1>([&](auto weights) {
#pragma unroll 2
      for (int head = 0; head < heads; ++head) {
        Index sample = first_head + head;
        const Index own = g.shared ? g.heads.peel(sample) : sample, origin = step * step_stride + own * g.taps + tap;
        typename decltype(weights)::Bits bits[kRuns];
        UNROLLED(run, kRuns) {
          bits[run] = weights.load_if(within(step + run * kRun, g.steps), origin + run * kRun * step_stride);
        }
        UNROLLED(run, kRuns) shared<S>()[head * kHeadSize + (run * kRun + r) * kPitch + j] = bits[run][0];
      }
    });
  }

  DEVICE void add_rows(Sums& sums, const Rows& rows, const S* band, int first_row) const {
    UNROLLED(span, kBatch / kSpan<S>) {
      const int first = span * kSpan<S>;
      typename V::Values values[kSpan<S>];
      UNROLLED(j, kSpan<S>) values[j] = V::widen(rows[first + j]);
      UNROLLED(r, kRun) {
        const auto weights = load_tile<kSpan<S>>(band + r * kPitch + first);
        UNROLLED(j, kSpan<S>) {
          if (!within(first_row + first + j - r, int(g.taps))) continue;  // off the band, where nothing is staged
          UNROLLED(i, V::kWidth) add_product(sums[r][i], weights[j], values[j][i]);
        }
      }
    }
  }
};

// The same sums with a thread for each element, for heads that do not divide into vectors.
template <class S>
struct GeneralBand : PerThread {
  Geometry g;
  Scalars<S> source, target, weight;
  bool transposed;
  Index sources, shift;
  Count row;

  DEVICE void operator()(Index element) const {
    Index step = element;
    const Index channel = row.peel(step), first = step + shift;
    Index head = g.depth.quotient(channel);
    if (g.shared) head = g.heads.peel(head);
    const Index step_stride = g.shared ? 0 : g.batch * g.heads * g.taps;
    S sum = 0;
    for (Index k = greater(-first, 0); k < lesser(g.taps, sources - first); ++k) {
      const Index tap = transposed ? (first + k) * step_stride + g.taps - 1 - k : step * step_stride + k;
      add_product(sum, weight[head * g.taps + tap], source[(first + k) * g.row + channel]);
    }
    target.set(element, sum);
  }
};

// The weight's gradient. Eight lanes share a run of one head and eight rows of its reach. Each forms all 64 dot
// products over its own channels, and they then trade halves until every lane has one step's totals.
//
// With shared weights they go on through their slice of all runs and samples first, and leave partial sums.
template <class V>
struct BandGradient {
  using S = typename V::Sum;
  static constexpr int kThreads = 128, kBlocks = sizeof(S) == 4 ? 3 : 2, kLanes = kRun;
  using Dots = Array<Array<S, kRun>, kRun>;

  Geometry g;
  V grad, input;
  Scalars<S> result;  // with shared weights, (H, K, slices, the steps in a run)
  Count row_blocks, slices, copies;
  Index heads, runs;

  DEVICE void operator()(Index task) const {
    const int lane = threadIdx.x % kLanes;
    Index head = task * (kThreads / kLanes) + threadIdx.x / kLanes;
    const Index first_row = row_blocks.peel(head) * kRun, slice = slices.peel(head);
    Dots dots{};
    for (Index unit = slice; head < heads && unit < runs * copies; unit += slices) {
      Index run = unit;
      const Index sample = copies.peel(run);
      add_run(dots, first_step(run), first_row, (sample * heads + head) * g.depth, lane);
    }
    const Array<S, kRun> totals = trade(dots, lane);

    const Index step = g.shared ? lane : first_step(slice) + lane, parts = lesser(g.steps, kRun);
    if (head >= heads || step >= g.steps) return;
    const Index origin = g.shared ? (head * g.taps * slices + slice) * parts + lane : (step * heads + head) * g.taps;
    const Index tap_stride = g.shared ? slices * parts : 1;
    result.template typed<1>([&](auto elements) {
      UNROLLED(j, kRun) {
        const Index tap = first_row + j - lane;
        if (within(tap, g.taps)) elements.store(origin + tap * tap_stride, {totals[j]});
      }
    });
  }

  // The last run, which may be short, comes first.
  DEVICE Index first_step(Index run) const { return (runs - 1 - run) * kRun; }

  DEVICE void add_run(Dots& dots, Index step, Index first_row, Index first_channel, int lane) const {
    const Index row = step + g.shift + first_row;
    const int steps = int(lesser(g.steps - step, kRun));
    const int low = int(lesser(greater(-row, 0), kRun)), high = int(greater(lesser(g.inputs - row, kRun), 0));
#pragma unroll 1
    for (Index channel = lane * V::kWidth; low < high && channel < g.depth; channel += kLanes * V::kWidth) {
      typename V::Bits grads[kRun], inputs[kRun];
      UNROLLED(i, kRun) {
        grads[i] = grad.load_if(i < steps, (step + i) * g.row + first_channel + channel);
        inputs[i] = input.load_if(i >= low && i < high, (row + i) * g.row + first_channel + channel);
      }
      UNROLLED(i, V::kWidth)
        UNROLLED(r, kRun)
          UNROLLED(j, kRun) add_product(dots[r][j], grads[r][i], inputs[j][i]);
    }
    if (steps == kRun) return;
    UNROLLED(r, kRun) {
      if (r >= steps) dots[r] = {};  // its zeros may have met a NaN, and it has summed nothing else yet
    }
  }

  static DEVICE Array<S, kRun> trade(Dots& dots, int lane) {
    UNROLLED(round, 3) {
      const int half = kRun / 2 >> round;
      const bool upper = lane & half;
      UNROLLED(r, kRun / 2)
        UNROLLED(j, kRun) {
          if (r >= half) continue;
          const S low = dots[r][j], high = dots[r + half][j];
          dots[r][j] = (upper ? high : low) + shuffle_xor(upper ? low : high, half);
        }
    }
    return dots[0];
  }
};

}  // namespace accelops::dynamic_conv1d
