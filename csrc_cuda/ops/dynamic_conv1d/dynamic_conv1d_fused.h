// Both gradients of dynamic convolution in one pass over `grad`, for heads that a few lanes can hold whole.
//
// A thread keeps eight channels of a run of the input's rows, and of their gradient. The steps that read those rows
// pass by one at a time. Step j of that reach meets row r through tap K - 1 - j + r, and lane r of every eight loads
// that weight and stores its gradient. Runs go on into the padding, where they write the zeros of its taps.
#pragma once

#include "dynamic_conv1d.h"

namespace accelops::dynamic_conv1d {

constexpr int kOwnChannels = 8;

// T is the features' dtype, and W the weight's.
template <class T, class W>
struct BothGradients {
  using V = Vectors<T>;
  using Weights = Vectors<W, 1>;
  static constexpr int kThreads = kColumns * kRuns, kBlocks = 2;
  static constexpr int kParts = kOwnChannels / V::kWidth;
  static constexpr int kAhead = 4;  // steps that are under way
  using Row = Array<typename V::Bits, kParts>;
  using Channels = Array<typename V::Values, kParts>;

  Geometry g;
  V grad, input, grad_input;
  Weights weight, grad_weight;
  SmallCount lanes;  // of a head: 8, 16 or 32
  Count head_blocks;
  Index heads, first_row;

  // A thread's part of any row: vectors that are a head's lanes apart.
  struct Own {
    Index head, channel;
    int lane, spacing, parts;

    DEVICE Row load(V row, bool inside) const {
      Row bits;
      UNROLLED(part, kParts) bits[part] = (row + part * spacing).load_if(inside && part < parts);
      return bits;
    }
  };

  struct Step {
    Row grad;
    typename Weights::Bits weight;
  };

  DEVICE void operator()(Index task) const {
    const Own own = part_of(head_blocks.peel(task));
    const Index row = run_of(task, threadIdx.x);
    const Interval present{at_most(-row, kRun), at_most(g.inputs - row, kRun)};
    Array<Row, kRun> rows;
    UNROLLED(r, kRun) rows[r] = own.load(input + ((row + r) * g.row + own.channel), present.has(r));

    // The lanes of a warp shuffle, so they all take the steps that any of them has.
    const int warp = threadIdx.x / hardware::kWarp * hardware::kWarp;
    const Interval steps{steps_of(run_of(task, warp + hardware::kWarp - 1)).begin, steps_of(run_of(task, warp)).end};
    const Array<Channels, kRun> sums = sweep(own, row, rows, steps);
    UNROLLED(r, kRun)
      UNROLLED(part, kParts) {
        const V target = grad_input + ((row + r) * g.row + own.channel + part * own.spacing);
        if (present.has(r) && part < own.parts) target.store(sums[r][part]);
      }
  }

  DEVICE Own part_of(Index head_block) const {
    int teammates = threadIdx.x % kColumns;
    const int lane = lanes.peel(teammates);
    const Index head = head_block * lanes.quotient(kColumns) + teammates;
    const int channel = lane * V::kWidth, spacing = lanes * V::kWidth, depth = head < heads ? int(g.depth) : 0;
    return {head, head * g.depth + channel, lane, spacing, (channel < depth) + (channel + spacing < depth)};
  }

  // A run is known by its first row.
  DEVICE Index run_of(Index block, int thread) const { return first_row + (block * kRuns + thread / kColumns) * kRun; }
  DEVICE Index first_step(Index row) const { return row - g.shift - (g.taps - 1); }

  // The part of a run's reach that lies inside the sequence.
  DEVICE Interval steps_of(Index row) const {
    const int reach = g.taps + kRun - 1;
    return {at_most(-first_step(row), reach), at_most(g.steps - first_step(row), reach)};
  }

  // Stores the gradients of the weights that read a run, and returns the run's own.
  DEVICE Array<Channels, kRun> sweep(const Own& own, Index row, const Array<Row, kRun>& rows, Interval steps) const {
    const int r = own.lane % kRun;
    const Interval with_grad = steps_of(row);
    const Interval with_weight{greater(with_grad.begin, r), own.head < heads ? lesser(with_grad.end, r + g.taps) : 0};
    const Interval with_result{with_weight.begin, own.lane < kRun ? with_weight.end : 0};

    const Index step = first_step(row) + steps.begin;
    const Index place = step * g.step_stride + own.head * g.taps + (g.taps - 1 - steps.begin + r);
    const Index diagonal = g.step_stride - 1;  // a step on, and a tap back
    V grads = grad + (step * g.row + own.channel);
    Weights weights = weight + place, results = grad_weight + place;
    const auto load = [&](int j) {
      const Step loaded{own.load(grads, with_grad.has(j)), weights.load_if(with_weight.has(j))};
      grads = grads + g.row;
      weights = weights + diagonal;
      return loaded;
    };
    Step ahead[kAhead];
    UNROLLED(turn, kAhead) ahead[turn] = load(steps.begin + turn);

    Array<Channels, kRun> inputs, sums{};
    UNROLLED(i, kRun) inputs[i] = widen(rows[i]);
#pragma unroll 1
    for (int first = steps.begin; first < steps.end; first += kAhead) {
      UNROLLED(turn, kAhead) {
        const int j = first + turn;
        if (j >= steps.end) break;
        const float total = add_step(sums, inputs, widen(ahead[turn].grad), ahead[turn].weight[0], j);
        ahead[turn] = load(j + kAhead);
        if (with_result.has(j)) results.store({total});
        results = results + diagonal;
      }
    }
    return sums;
  }

  static DEVICE Channels widen(const Row& row) {
    Channels values;
    UNROLLED(part, kParts) values[part] = V::widen(row[part]);
    return values;
  }

  // It returns the gradient of this lane's weight.
  DEVICE float add_step(Array<Channels, kRun>& sums, const Array<Channels, kRun>& inputs, const Channels& grads,
                        float own_weight, int j) const {
    Array<Array<float, 1>, kRun> dots{};
    float weights[kRun];
    UNROLLED(r, kRun) weights[r] = shuffle(own_weight, r, kRun);
    UNROLLED(part, kParts)
      UNROLLED(i, V::kWidth)
        UNROLLED(r, kRun) add_product(dots[r][0], grads[part][i], inputs[r][part][i]);
    float total = trade(dots)[0];
    UNROLLED(r, kRun) {
      if (!within(j - r, g.taps)) continue;  // a weight of zero would still spread a NaN
      UNROLLED(part, kParts)
        UNROLLED(i, V::kWidth) add_product(sums[r][part][i], weights[r], grads[part][i]);
    }
    if (lanes > kRun) {
      total += shuffle_xor(total, kRun);
      if (lanes > 2 * kRun) total += shuffle_xor(total, 2 * kRun);
    }
    return total;
  }
};

}  // namespace accelops::dynamic_conv1d
