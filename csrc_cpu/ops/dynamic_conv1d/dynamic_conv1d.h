// Dynamic convolution's geometry, how it is cut into tasks, and a task's view of each tensor.
#pragma once

#include "dynamic_conv1d_loops.h"
#include "ops/dynamic_conv1d/arguments.h"
#include "tensor.h"

namespace accelops::dynamic_conv1d {

constexpr Index kMostTaps = 128, kMostSteps = 128;  // of a tile
constexpr Index kMostChannels = 1024;               // a page of each step
constexpr Index kTileBytes = 160 << 10;             // of a window's copy and its weights; backward has two
constexpr Index kWays = 8;                          // of a set of L1

// A pass convolves `source` into `target`, or pairs it with `input` into `grad_weight`, or does both.
//
// Step t of the output reads step t + k + shift of the input. Backward, the source is the output's gradient and the
// target the input's. It meets the taps in reverse, and takes each weight from the step that it reads.
struct Problem {
  Tensor input, weight;  // or, where one is not read, its gradient, for the shape
  Tensor source, target, grad_weight;
  bool backward;
  Index length, batch, heads, depth, taps, history, shift;
  bool shared;

  Problem(const Inputs& arguments, bool backward, const Tensor& source, const Tensor& target, const Tensor& grad_weight)
      : input(backward && !grad_weight ? target : Tensor(arguments.input)),
        weight(target ? Tensor(arguments.weight) : grad_weight),
        source(source),
        target(target),
        grad_weight(grad_weight),
        backward(backward),
        length(backward ? input.shape[0] : target.shape[0]),
        batch(input.shape[1]),
        heads(weight.shape[2]),
        depth(input.shape[2] / heads),
        taps(weight.shape[3]),
        history(arguments.history),
        shift(arguments.history - arguments.padding_l),
        shared(arguments.shared) {}
};

// What a task owns. Its steps are the target's.
struct Block {
  Range heads, steps;
  Index b;
};

// The most that a tile holds along each axis. Several heads share a tile only if it holds all of their channels.
template <class T>
struct Split {
  Index taps, channels, steps, heads;
  Index stride;  // steps at a time: each head's window comes to L1 once for them
  bool crowded;  // whether a window needs a copy, since the time stride tends to put its steps in the same cache sets

  Split(const Problem& problem, const Launch& launch)
      : taps(even_size(problem.taps, kMostTaps)),
        channels(std::min(problem.depth, kMostChannels * Index{sizeof(float)} / Index{sizeof(T)})),
        crowded(taps > kWays && problem.length > 1) {
    // With time last, a stride takes whole lines of fewer channels. Narrow heads share lines, which must stay in L1.
    const bool time_last = problem.input.strides[0] == 1 && problem.input.strides[2] != 1;
    constexpr Index kUsualStride = kHasDeepBlocks ? 3 * kSteps * kDeepSteps : 32;
    stride = time_last ? 64 : channels * sizeof(T) < kCacheLine ? kSteps : kUsualStride;
    // A sum that takes several chunks stays in a tile of one stride.
    cut_steps(problem, whole(problem) ? kMostSteps : std::max(stride, 4 * Index{kSteps}));
    if (!whole(problem)) stride = steps;
    const Index per_head = std::min(steps + taps - 1, problem.input.shape[0]) * (channels + taps) * sizeof(T);
    const Index fitting = kTileBytes * (crowded ? 1 : 2) / per_head;
    const Index most = (time_last ? kMostChannels / 4 : kMostChannels) / channels;
    heads = even_size(problem.heads, channels < problem.depth ? 1 : std::min(fitting, most));
    while (!launch.balanced(tasks(problem)) && heads > 1 && heads * channels > kLoneVectors * kLanes<T>) {
      heads = even_size(problem.heads, heads - 1);
    }
    while (!launch.balanced(tasks(problem)) && steps > 2 * kSteps) cut_steps(problem, steps - kSteps);
    stride = std::min(stride, steps);
  }

  void cut_steps(const Problem& problem, Index most) { steps = round_up(even_size(problem.length, most), kSteps); }

  bool whole(const Problem& problem) const { return taps == problem.taps && channels == problem.depth; }
  Index runs(const Problem& problem) const { return ceil_div(problem.heads, heads); }
  Index tasks(const Problem& problem) const { return runs(problem) * problem.batch * ceil_div(problem.length, steps); }

  Block block(const Problem& problem, Index task) const {
    const Range run = next_piece(task, problem.heads, heads);
    const Index b = peel(task, problem.batch);
    return {run, {task * steps, std::min((task + 1) * steps, problem.length)}, b};
  }
};

// Some heads of one sequence, and in each the same channels of the features or taps of a weight.
struct Columns {
  Index b;
  Range heads, inner;
};

// Where the inner loops find those columns, from step `first` on.
template <class T>
struct Rows {
  T* data;
  Index first, pitch, head_pitch;

  T* at(Index step, Index head) const { return data + (step - first) * pitch + head * head_pitch; }
};

// A tensor of features or weights, which is used in place if it can be and otherwise through a copy.
template <class T>
class Operand {
 public:
  // A copy holds `rows` steps of `columns` each.
  Operand(const Tensor& tensor, const Problem& problem, Index rows, Index columns, bool copy)
      : tensor_(tensor),
        shared_(tensor.rank == 4 && problem.shared),
        inner_stride_(tensor.strides[tensor.rank == 4 ? 3 : 2]),
        head_stride_(tensor.rank == 4 ? tensor.strides[2] : problem.depth * inner_stride_),
        pitch_(pitch_for<T>(columns)),
        copied_(tensor && (copy || !tensor.holds<T>() || inner_stride_ != 1)),
        copy_(copied_ ? std::min(rows, std::max(problem.input.shape[0], Index{1})) * pitch_ : 0, Uncleared{}) {}

  void select(const Columns& columns) {
    columns_ = columns;
    held_ = {0, 0};
  }

  // The steps only move forward. Those that the copy holds already are not read again.
  Rows<T> read(Range steps) {
    steps = stored(steps);
    if (copied_ && steps.size() && steps.end > held_.end) {
      if (steps.begin >= held_.end) held_ = {steps.begin, steps.begin};
      // Fewer steps than lanes would be transposed one element at a time.
      const Index begin = inner_stride_ == 1 ? held_.end : std::clamp(steps.end - kLanes<T>, held_.begin, held_.end);
      each_tile(columns_, {begin, steps.end}, [&](const Tile& tile, Index column) {
        tensor_.read(tile, copy_ + (begin - held_.begin) * pitch_ + column, pitch_);
      });
      held_.end = steps.end;
    }
    Rows<T> found = rows(copied_ ? held_.begin : steps.begin);
    if (shared_) found.pitch = 0;
    return found;
  }

  // For results, which then go to `write`.
  Rows<T> rows(Index first) const {
    if (copied_) return {copy_, first, pitch_, columns_.inner.size()};
    return {static_cast<T*>(tensor_.data) + origin(columns_, first), first, tensor_.strides[0], head_stride_};
  }

  void write(Range steps) const { write(tensor_, steps); }
  void write(const Tensor& like, Range steps) const {
    if (!copied_) return;
    each_tile(columns_, steps, [&](const Tile& tile, Index column) { like.write(tile, copy_ + column, pitch_); });
  }

  void look_ahead(LineList& lines, const Columns& columns, Range steps) const {
    if (!tensor_ || shared_) return;
    steps = stored(steps);
    if (steps.size()) each_tile(columns, steps, [&](const Tile& tile, Index) { lines.add(tensor_, tile); });
  }

 private:
  Range stored(Range steps) const { return shared_ ? Range{0, 1} : steps.within({0, tensor_.shape[0]}); }

  Index origin(const Columns& columns, Index step) const {
    return tensor_.at(step, shared_ ? 0 : columns.b) + columns.heads.begin * head_stride_ +
           columns.inner.begin * inner_stride_;
  }

  // Calls body(tile, its column in the copy), for all the heads at once if they adjoin.
  template <class F>
  void each_tile(const Columns& columns, Range steps, F body) const {
    const Index inner = columns.inner.size(), heads = columns.heads.size();
    const Index together = head_stride_ == inner * inner_stride_ ? heads : 1;
    for (Index head = 0; head < heads; head += together) {
      const Index first = origin(columns, steps.begin) + head * head_stride_;
      body(Tile{first, steps.size(), tensor_.strides[0], together * inner, inner_stride_}, head * inner);
    }
  }

  const Tensor& tensor_;
  const bool shared_;
  const Index inner_stride_, head_stride_, pitch_;
  const bool copied_;
  Buffer<T> copy_;
  Columns columns_{};
  Range held_{};  // the steps in the copy
};

}  // namespace accelops::dynamic_conv1d
