// The weights and their gradient, as a matrix in workspace for each chunk.
#pragma once

#include "deform_conv2d.h"
#include "deform_conv2d_product.h"

namespace accelops::deform_conv2d {

enum class RowFor { kTerm, kOutput };

template <class T>
struct Filters {
  const Problem<T>& problem;
  RowFor row_for;
  T* data = nullptr;

  Index workspace() const {
    if (row_for == RowFor::kOutput) return problem.all_columns * problem.group_outputs;
    return problem.all_terms * pitch_for<T>(problem.group_outputs);
  }

  void lie_at(T* workspace) { data = workspace; }

  Matrix<T> of(const Chunk& chunk) const {
    if (row_for == RowFor::kOutput)
      return {data + chunk.first_column * problem.group_outputs, pitch_for<T>(chunk.terms())};
    const Index pitch = pitch_for<T>(problem.group_outputs);
    return {data + chunk.first_term * pitch, pitch};
  }

  // With the padding, since arithmetic on subnormal leftovers would be slow.
  void clear(const Chunk& chunk) const {
    const Matrix<T> matrix = of(chunk);
    std::fill(matrix.data, matrix.row(row_for == RowFor::kOutput ? problem.group_outputs : round_up(chunk.terms(), 2)),
              0);
  }

  void read(const Chunk& chunk) const {
    clear(chunk);
    each_tap(problem.weight, chunk,
             [&](const Tile& tile, T* to, Index pitch) { problem.weight.read(tile, to, pitch); });
  }

  void write(const Tensor& tensor, const Chunk& chunk) const {
    each_tap(tensor, chunk, [&](const Tile& tile, const T* from, Index pitch) { tensor.write(tile, from, pitch); });
  }

 private:
  // Calls move(tile, its place in the chunk's matrix, that one's pitch).
  template <class F>
  void each_tap(const Tensor& tensor, const Chunk& chunk, F move) const {
    const Matrix<T> matrix = of(chunk);
    const Index output = chunk.group * problem.group_outputs, width = problem.x.kernel;
    const Index channel = chunk.channels.begin - chunk.group * problem.group_channels;
    for (Index tap = chunk.taps.begin; tap < chunk.taps.end; ++tap) {
      const Index origin = tensor.at(output, channel, tap / width, tap % width);
      const Tile tile{origin, chunk.channels.size(), tensor.strides[1], problem.group_outputs, tensor.strides[0]};
      const Index term = (tap - chunk.taps.begin) * chunk.channels.size();
      if (row_for == RowFor::kTerm) {
        move(tile, matrix.row(term), matrix.pitch);
      } else {
        move(transposed(tile), matrix.data + term, matrix.pitch);
      }
    }
  }
};

// The gradients of the weight and the bias. Each part of the blocks sums into a copy of its own, and the copies are
// then added in order. A group's bias goes with its first chunk.
template <class T>
struct WeightSums {
  const Problem<T>& problem;
  const Tensor grad_weight, grad_bias;
  Index parts;
  T* data = nullptr;

  bool needed() const { return grad_weight || grad_bias; }
  Index workspace() const { return needed() * parts * per_part(); }
  void lie_at(T* workspace) { data = workspace; }

  Filters<T> weights(Index part) const { return {problem, RowFor::kTerm, data + part * per_part()}; }
  T* bias(Index part, Index group) const { return data + (part + 1) * per_part() - (group + 1) * pitch(); }

  void clear(Index part, const Chunk& chunk) const {
    if (grad_weight) weights(part).clear(chunk);
    if (grad_bias && problem.starts_group(chunk)) std::fill_n(bias(part, chunk.group), pitch(), 0);
  }

  void write(const Chunk& chunk) const {
    if (grad_weight) {
      add_up(weights(0).of(chunk).data, chunk.terms() * pitch());
      weights(0).write(grad_weight, chunk);
    }
    if (grad_bias && problem.starts_group(chunk)) {
      const Range outputs = problem.outputs_of(chunk.group);
      add_up(bias(0, chunk.group), pitch());
      grad_bias.write({outputs.begin, 1, 0, outputs.size(), 1}, bias(0, chunk.group), 0);
    }
  }

 private:
  Index pitch() const { return pitch_for<T>(problem.group_outputs); }

  Index per_part() const {
    const Index groups = problem.channels / problem.group_channels;
    return ((grad_weight ? problem.all_terms : 0) + groups) * pitch();
  }

  void add_up(T* first, Index count) const {
    for (Index part = 1; part < parts; ++part) {
      const T* const other = first + part * per_part();
      for (Index i = 0; i < count; i += kLanes<T>) store(first + i, load(first + i) + load(other + i));
    }
  }
};

}  // namespace accelops::deform_conv2d
