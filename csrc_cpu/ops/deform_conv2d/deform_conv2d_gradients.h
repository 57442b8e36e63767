// What the tasks of the backward pass do.
#pragma once

#include "deform_conv2d_block.h"
#include "deform_conv2d_weights.h"

namespace accelops::deform_conv2d {

// The gradients of the columns of some blocks, which wait in workspace until they are scattered.
template <class T>
struct Round {
  const Problem<T>& problem;
  T* data = nullptr;
  Index capacity = 0;  // It has room for this many blocks.
  Range blocks{};

  Index per_block() const { return problem.capacity() * problem.all_columns; }
  Index workspace() const { return capacity * per_block(); }
  void lie_at(T* workspace) { data = workspace; }

  Matrix<T> of(Index block, const Chunk& chunk) const {
    const Index first = (block - blocks.begin) * per_block() + chunk.first_column * problem.capacity();
    return {data + first, pitch_for<T>(chunk.terms())};
  }
};

// What all tasks of a backward call share.
template <class T>
struct Backward {
  const Problem<T>& problem;
  const Tensor grad_output, grad_input, grad_offset, grad_mask;
  Maps<T> input, sums;  // The second are those of the input's gradient.
  Filters<T> filters;
  WeightSums<T> weight_sums;
  Round<T> round;

  Backward(const Problem<T>& problem, const BackwardArguments& arguments, Index parts)
      : problem(problem),
        grad_output(arguments.grad_output),
        grad_input(arguments.grad_input),
        grad_offset(arguments.grad_offset),
        grad_mask(arguments.grad_mask),
        input(problem, arguments.grad_weight || for_taps() ? problem.input : Tensor({})),
        sums(problem, grad_input),
        filters{problem, RowFor::kOutput},
        weight_sums{problem, arguments.grad_weight, arguments.grad_bias, parts},
        round{problem} {}

  bool for_taps() const { return grad_offset || grad_mask; }
  bool for_columns() const { return grad_input || for_taps(); }
};

// Which gradients a task gives. Those of the columns give the taps', and are scattered at once or left in the round.
struct Duties {
  bool weights, columns, leaves_columns;
};

template <class T>
class Gradients {
 public:
  Gradients(const Backward<T>& call, Duties duties) : call_(call), problem_(call.problem), duties_(duties) {}

  // The chunks must be whole groups of offsets, if the task gives the columns' gradients.
  void sum(Range blocks, Range chunks, Index part) {
    const Chunk *const first = problem_.chunks.data() + chunks.begin, *const end = first + chunks.size();
    const Range offset_groups{first->offset_group, end[-1].offset_group + 1};
    for (const Chunk* chunk = first; duties_.weights && chunk < end; ++chunk) call_.weight_sums.clear(part, *chunk);
    for (Index index = blocks.begin; index < blocks.end; ++index) {
      const Index pixels = block_.select(index).pixels();
      const Index tiles = count_tiles<T>({pixels, problem_.most_terms, 0}) * (duties_.weights + duties_.columns);
      block_.queue_outputs(call_.grad_output, Whose::kNextBlock, chunks.size() * tiles);
      for (const Chunk* chunk = first; chunk < end; ++chunk) {
        if (chunk == first || problem_.starts_group(*chunk)) {
          block_.read_outputs(call_.grad_output, problem_.outputs_of(chunk->group), grads_.matrix);
        }
        if (chunk + 1 == end || problem_.ends_offset_group(*chunk)) queue_taps(*chunk, offset_groups, tiles);
        if (duties_.weights) add_to_weights(*chunk, pixels, part);
        if (duties_.columns) differentiate_columns(*chunk, index, pixels);
      }
    }
  }

 private:
  void queue_taps(const Chunk& chunk, Range offset_groups, Index steps) {
    const Target next = block_.queue_taps(chunk, offset_groups, steps);
    block_.queue_map(call_.input, next);
    if (!duties_.columns) return;
    if (!duties_.leaves_columns) block_.queue_map(call_.sums, next);
    block_.queue_planes(call_.grad_offset, call_.grad_mask, block_.target(chunk));
  }

  void add_to_weights(const Chunk& chunk, Index pixels, Index part) {
    const WeightSums<T>& sums = call_.weight_sums;
    if (sums.grad_bias && problem_.starts_group(chunk)) {
      T* const totals = sums.bias(part, chunk.group);
      for (Index output = 0; output < problem_.group_outputs; output += kLanes<T>) {
        Vec<T> sum{};
        for (Index pixel = 0; pixel < pixels; ++pixel) sum += load(grads_.matrix.row(pixel) + output);
        store(totals + output, load(totals + output) + sum);
      }
    }
    if (!sums.grad_weight) return;
    block_.sample(call_.input, chunk, columns_.matrix);
    const Sizes sizes{chunk.terms(), problem_.group_outputs, pixels};
    multiply(transposed(columns_.matrix), grads_.matrix, sizes, sums.weights(part).of(chunk), Result::kAdded,
             [&] { block_.step(); });
  }

  void differentiate_columns(const Chunk& chunk, Index index, Index pixels) {
    const Matrix<T> grads = duties_.leaves_columns ? call_.round.of(index, chunk) : columns_.matrix;
    const Sizes sizes{pixels, chunk.terms(), problem_.group_outputs};
    multiply(as_it_is(grads_.matrix), call_.filters.of(chunk), sizes, grads, Result::kStored, [&] { block_.step(); });
    if (call_.for_taps()) block_.dot(call_.input, chunk, grads, dots_);
    if (call_.grad_input && !duties_.leaves_columns) block_.scatter(call_.sums, problem_.y.whole(), chunk, grads);
    if (call_.for_taps() && problem_.ends_offset_group(chunk)) {
      block_.differentiate(dots_, call_.grad_offset, call_.grad_mask);
    }
  }

  const Backward<T>& call_;
  const Problem<T>& problem_;
  const Duties duties_;
  Block<T> block_{problem_};
  Scratch<T> columns_{problem_.capacity(), problem_.most_terms};
  Scratch<T> grads_{problem_.capacity(), problem_.group_outputs};
  Buffer<T> dots_{block_.count_dots()};
};

// Adds a round to the input's gradient. A task owns a band of one sample's rows, for the channels of a chunk. Each band
// places all of the round's taps, so there are no more than the threads need.
template <class T>
void scatter_round(Launch& launch, const Backward<T>& call) {
  const Problem<T>& problem = call.problem;
  std::vector<Range> owners;  // Each has the chunks of the same channels.
  for (Index i = 0; i < Index(problem.chunks.size()); ++i) {
    if (problem.chunks[i].taps.begin == 0) owners.push_back({i, i});
    ++owners.back().end;
  }
  const Index per_sample = problem.blocks_per_sample(), first_sample = call.round.blocks.begin / per_sample;
  const Index maps = (ceil_div(call.round.blocks.end, per_sample) - first_sample) * owners.size();
  const Index bands = std::min(ceil_div(launch.threads(), maps), problem.y.size);
  launch.parallel(maps * bands, [&] {
    return [&, block = Block<T>(problem)](Index task) mutable {
      const Range band = piece(problem.y.size, bands, peel(task, bands));
      const Range chunks = owners[peel(task, owners.size())];
      const Index n = first_sample + task;
      const Range blocks = call.round.blocks.within({n * per_sample, (n + 1) * per_sample});
      for (Index index = blocks.begin; index < blocks.end; ++index) {
        block.select(index);
        for (Index i = chunks.begin; i < chunks.end; ++i) {
          block.scatter(call.sums, band, problem.chunks[i], call.round.of(index, problem.chunks[i]));
        }
      }
    };
  });
}

}  // namespace accelops::deform_conv2d
