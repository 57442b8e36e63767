// Dynamic convolution, on (T, B, C) as it lies in memory: a step is a row, and the heads of all samples follow one
// another along it.
//
// Every kernel works on runs of eight steps, which stay in registers while the rows that they reach pass by, 16 bytes
// to a thread. Row j of a run's reach meets its step r through tap j - r.
#pragma once

#include "launch.h"

namespace accelops::dynamic_conv1d {

constexpr int kRun = 8;
constexpr int kColumns = 32, kRuns = 4, kRows = 16;  // of a Band's block, and of its round
constexpr int kMostHeads = 8;                        // that its columns cross, each with a band in shared memory

struct Geometry {
  Index steps, inputs;  // the rows of the output and of the input
  Index row;            // B * C
  Count depth, heads;   // of a head, and of a sample
  Index batch;
  int taps;
  Index step_stride;  // of the weight
  Index shift;        // from an output's step to the row of its first tap
  bool shared;
};

// The output, or the input's gradient: the same banded product, with the band transposed.
//
// A block has four runs of 32 vectors. The band goes through shared memory 16 rows at a time, as S and with the skew
// taken out, so that one load gives a thread four rows' weights for a step. Up to eight taps are `Short`: they need
// one such round, in which the compiler knows the half of the products that lie off the band.
template <class V, bool Short>
struct Band {
  using S = typename V::Sum;
  static constexpr int kThreads = kColumns * kRuns, kBlocks = Short || V::kWidth == 4 ? 3 : 2;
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
    const Index first_channel = column_blocks.peel(task) * columns * V::kWidth;
    const Index first_step = task * kRuns * kRun;
    const int column = threadIdx.x % kColumns, run = threadIdx.x / kColumns;
    const Index end_channel = lesser(first_channel + columns * V::kWidth, g.row);
    const Index channel = first_channel + column * V::kWidth, step = first_step + run * kRun;
    const Index first_head = g.depth.quotient(first_channel);
    const int heads = int(g.depth.quotient(end_channel - 1) - first_head) + 1;
    const bool live = channel < end_channel && step < targets;
    const int head = live ? int(g.depth.quotient(channel) - first_head) : 0;
    const S* const band = shared<S>() + head * kHeadSize + run * kRun * kPitch;

    // The rows of the reach that lie inside the sequence: for this thread's run, and for any of the block's.
    const int reach = g.taps + kRun - 1, low = at_most(-step - shift, reach);
    const int high = live ? at_most(sources - step - shift, reach) : 0;
    const int begin = Short ? 0 : at_most(-first_step - shift - (kRuns - 1) * kRun, reach);
    const int end = Short ? kRows : at_most(sources - first_step - shift, reach);
    const V top = source + ((step + shift) * g.row + channel);
    const auto load = [&](int j) { return load_rows<kBatch>(top + j * g.row, g.row, low - j, high - j); };

    Sums sums{};
    for (int j = begin; j < end; j += kRows) {
      Rows rows = load(j);
      if (j > begin) __syncthreads();  // the last band has been read
      stage(first_step, first_head, heads, j);
      __syncthreads();
      UNROLLED(batch, kRows / kBatch) {
        const int next = j + batch * kBatch;
        if (next >= high || next + kBatch <= low) continue;
        if (batch) rows = load(next);
        add_rows(sums, rows, band + batch * kBatch, next);
      }
    }
    const int present = live ? at_most(targets - step, kRun) : 0;
    V cursor = target + (step * g.row + channel);
    UNROLLED(r, kRun) {
      if (r < present) cursor.store(sums[r]);
      cursor = cursor + g.row;
    }
  }

  // Neighbouring threads read neighbouring taps of one step's weights.
  DEVICE void stage(Index first_step, Index first_head, int heads, int first_row) const {
    const int r = transposed ? threadIdx.x % kRun : threadIdx.x / kRows;
    const int j = transposed ? threadIdx.x / kRun : threadIdx.x % kRows;
    const int k = first_row + j - r;
    if (!within(k, g.taps)) return;
    const Index step = first_step + (transposed ? shift + first_row + j : r);
    const int first_run = (at_most(-step, kRuns * kRun) + kRun - 1) / kRun;
    const int end_run = (at_most(g.steps - step, kRuns * kRun) + kRun - 1) / kRun;
    // Shared weights come round again with each sample.
    const Index own = g.shared ? g.heads.peel(first_head) : first_head;
    const int wrap = g.shared ? at_most(g.heads - own, heads) : heads;
    weight.template typed<1>([&](auto weights) {
      const auto head_zero = weights + (step * g.step_stride + (transposed ? g.taps - 1 - k : k));
      auto cursor = head_zero + own * g.taps;
      S* place = shared<S>() + r * kPitch + j;
#pragma unroll 1
      for (int head = 0, left = wrap; head < heads; ++head) {
        if (!left) {
          cursor = head_zero;
          left = int(g.heads);
        }
        const auto bits = load_rows<kRuns>(cursor, kRun * g.step_stride, first_run, end_run);
        UNROLLED(run, kRuns) place[run * kRun * kPitch] = bits[run][0];
        --left;
        place += kHeadSize;
        cursor = cursor + g.taps;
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
          const int k = first_row + first + j - r;
          if ((Short && !within(k, kRun)) || !within(k, g.taps)) continue;  // off the band, where nothing is staged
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
    const Index channel = row.peel(step);
    const Index first = step + shift;
    Index head = g.depth.quotient(channel);
    if (g.shared) head = g.heads.peel(head);
    S sum = 0;
    for (Index k = greater(-first, 0); k < lesser(g.taps, sources - first); ++k) {
      const Index tap = transposed ? (first + k) * g.step_stride + g.taps - 1 - k : step * g.step_stride + k;
      add_product(sum, weight[head * g.taps + tap], source[(first + k) * g.row + channel]);
    }
    target.set(element, sum);
  }
};

// Sums each of eight rows over eight lanes, and gives lane r the totals of row r. The lanes trade halves of what they
// have left, which takes seven shuffles for eight values.
template <class S, int N>
DEVICE Array<S, N> trade(Array<Array<S, N>, kRun>& rows) {
  UNROLLED(round, 3) {
    const int half = kRun / 2 >> round;
    const bool upper = threadIdx.x & half;
    UNROLLED(r, kRun / 2)
      UNROLLED(i, N) {
        if (r >= half) continue;
        const S low = rows[r][i], high = rows[r + half][i];
        rows[r][i] = (upper ? high : low) + shuffle_xor(upper ? low : high, half);
      }
  }
  return rows[0];
}

// The weight's gradient. Eight lanes share a run of one head and eight rows of its reach. Each forms all 64 dot
// products over its own channels, and ends with one row's totals.
//
// With shared weights they go on through their slice of all runs and samples first, and leave partial sums.
template <class V>
struct BandGradient {
  using S = typename V::Sum;
  static constexpr int kThreads = 128, kBlocks = 2, kLanes = kRun;
  // Those whose gradients are loaded at once, as registers allow.
  static constexpr int kSteps = V::kWidth == 4 ? kRun : kRun / 2;
  using Dots = Array<Array<S, kRun>, kRun>;  // by row, and by step

  Geometry g;
  V grad, input;
  Scalars<S> result;  // with shared weights, (slices, the steps in a run, H, K)
  Count row_blocks, slices, copies;
  Index heads, runs;

  DEVICE void operator()(Index task) const {
    const int lane = threadIdx.x % kLanes;
    Index head = task * (kThreads / kLanes) + threadIdx.x / kLanes;
    const Index first_row = row_blocks.peel(head) * kRun;
    const Index slice = slices.peel(head);
    Dots dots{};
    for (Index unit = slice; head < heads && unit < runs * copies; unit += slices) {
      Index run = unit;
      const Index sample = copies.peel(run);
      reread(*this).add_run(dots, first_step(run), first_row, (sample * heads + head) * g.depth, lane);
    }
    const Array<S, kRun> totals = trade(dots);
    if (head < heads) reread(*this).store(totals, head, slice, first_row + lane);
  }

  // Neighbouring lanes have neighbouring taps.
  DEVICE void store(const Array<S, kRun>& totals, Index head, Index slice, Index tap) const {
    const Index step = g.shared ? 0 : first_step(slice);
    const Index origin = ((g.shared ? slice * lesser(g.steps, kRun) : step) * heads + head) * g.taps + tap;
    const Index stride = heads * g.taps - 1;  // a step on, and a tap back
    const int first = at_most(tap - g.taps + 1, kRun), end = at_most(lesser(tap + 1, g.steps - step), kRun);
    result.template typed<1>([&](auto elements) {
      auto cursor = elements + origin;
      UNROLLED(r, kRun) {
        if (r >= first && r < end) cursor.store({totals[r]});
        cursor = cursor + stride;
      }
    });
  }

  // The last run, which may be short, comes first.
  DEVICE Index first_step(Index run) const { return (runs - 1 - run) * kRun; }

  DEVICE void add_run(Dots& dots, Index step, Index first_row, Index first_channel, int lane) const {
    const Index row = step + g.shift + first_row;
    const int steps = at_most(g.steps - step, kRun), low = at_most(-row, kRun), high = at_most(g.inputs - row, kRun);
#pragma unroll 1
    for (Index channel = lane * V::kWidth; low < high && channel < g.depth; channel += kLanes * V::kWidth) {
      const auto inputs = load_rows<kRun>(input + (row * g.row + first_channel + channel), g.row, afresh(low), high);
      UNROLLED(part, kRun / kSteps) {
        const int first = part * kSteps;
        if (first >= steps) continue;
        const V top = grad + ((step + first) * g.row + first_channel + channel);
        const auto grads = load_rows<kSteps>(top, g.row, 0, afresh(steps) - first);
        UNROLLED(i, V::kWidth)
          UNROLLED(j, kRun)
            UNROLLED(r, kSteps) {
              add_product(dots[j][first + r], grads[r][i], inputs[j][i]);
            }
      }
    }
    // The zeros of a short run may have met a NaN, and those steps have summed nothing else yet.
    if (g.shared && steps < kRun)
      UNROLLED(j, kRun)
        UNROLLED(r, kRun) dots[j][r] = r < steps ? dots[j][r] : 0;
  }
};

}  // namespace accelops::dynamic_conv1d
