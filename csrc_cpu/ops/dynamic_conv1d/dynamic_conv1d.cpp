// Dynamic convolution's passes, and its entry points.
//
// A head's channels are in the lanes, and one step's sums stay in registers while its taps are walked. Taps that fall
// outside the sequence are never formed. Only a shared weight's gradient needs workspace.
#include "dynamic_conv1d.h"

#include "partials.h"

namespace accelops::dynamic_conv1d {

// The output, or with `Transposed` the input's gradient. That one meets the taps in reverse, and takes each weight
// from the step that it reads rather than from the step that it writes.
template <class T, bool Transposed>
class Convolve : Slider<T> {
 public:
  Convolve(const Problem& problem, const Split<T>& split)
      : Slider<T>(problem, split, Transposed ? split.rows(problem) : kStride),
        target_(Transposed ? problem.input : problem.output),
        source_(Transposed ? problem.output : problem.input) {}

  void operator()(Index task) {
    const Problem& problem = this->problem_;
    const Split<T>& split = this->split_;
    const Block block = split.block(problem, task), next = split.block(problem, task + 1);
    each_piece({0, problem.depth}, split.channels, [&](Range channels) {
      each_piece({0, problem.taps}, split.taps, [&](Range taps) {
        const Part part{block, channels, taps, Transposed ? 1 - taps.end - problem.shift : taps.begin + problem.shift};
        const Range window = part.reach(source_, block.steps);
        if (problem.shared) read_weights(part, {0, 1}, 0);
        this->slide(part, next, target_, source_, Transposed, [&](Range steps, Range fresh) {
          const Rows<T> weights{this->weights_, problem.shared ? 0 : this->weight_pitch_};
          if (!problem.shared)
            read_weights(part, Transposed ? fresh : steps, Transposed ? fresh.begin - window.begin : 0);
          const Tile tile = this->features(target_, part, steps);
          const auto sums = this->own_rows(target_, tile);
          convolve(part, steps, window, this->window_rows(source_, part), weights, sums);
          if (sums.data == this->own_ && taps.end == problem.taps) target_.write(tile, sums.data, sums.pitch);
        });
      });
    });
  }

 private:
  void read_weights(const Part& part, Range steps, Index row) {
    if (!steps.size()) return;
    this->each_weight_tile(this->problem_.weight, part, steps, [&](const Tile& tile, Index column) {
      this->problem_.weight.read(tile, this->weights_ + row * this->weight_pitch_ + column, this->weight_pitch_);
    });
  }

  ACCELOPS_NOINLINE void convolve(const Part& part, Range steps, Range window, Rows<T> rows, Rows<T> weights,
                                  Rows<T> sums) {
    const Index count = part.taps.size();
    const bool add = part.taps.begin;
    this->each_unit(
        part, steps, window, [&](auto width, Index head, Index column, Index t, Range read, Index tap) ACCELOPS_LAMBDA {
          const Index weight = Transposed ? read.begin * weights.pitch + count - 1 - tap : t * weights.pitch + tap;
          width.weigh(rows.data + read.begin * rows.pitch + column, rows.pitch, weights.data + head * count + weight,
                      Transposed ? weights.pitch - 1 : 1, read.end - read.begin, sums.data + t * sums.pitch + column,
                      add);
        });
  }

  const Tensor &target_, &source_;
};

template <class T>
class GradWeight : Slider<T> {
 public:
  GradWeight(const Problem& problem, const Split<T>& split) : Slider<T>(problem, split, kStride) {}

  void operator()(Index task) {
    each_piece({0, this->problem_.taps}, this->split_.taps, [&](Range taps) {
      pair(task, task + 1, taps, [&](const Part& part, Range steps) { write(this->problem_.weight, part, steps); });
    });
  }

  // A shared weight's gradient for one run of heads, from one part of the blocks that have them.
  void sum(Index run, Range items, const Tensor& gradient) {
    const Problem& problem = this->problem_;
    const Index runs = this->split_.runs(problem), pitch = this->weight_pitch_;
    each_piece({0, problem.taps}, this->split_.taps, [&](Range taps) {
      std::vector<double> totals(pitch);  // the sequences may be long enough to stall a sum in float
      T* dots = this->weights_;
      for (Index item = items.begin; item < items.end; ++item) {
        pair(item * runs + run, (item + 1) * runs + run, taps, [&](const Part&, Range steps) {
          for (Index t = 0; t < steps.size(); ++t) {
            for (Index i = 0; i < pitch; ++i) totals[i] += dots[t * pitch + i];
          }
        });
      }
      std::copy(totals.begin(), totals.end(), dots);
      write(gradient, {this->split_.block(problem, run), {}, taps, 0}, {0, 1});
    });
  }

 private:
  void write(const Tensor& gradient, const Part& part, Range steps) const {
    this->each_weight_tile(gradient, part, steps, [&](const Tile& tile, Index column) {
      gradient.write(tile, this->weights_ + column, this->weight_pitch_);
    });
  }

  // Calls done(part, steps) each time that `weights_` holds those steps' `grad_output` times their taps' inputs.
  template <class F>
  void pair(Index task, Index next_task, Range taps, F done) {
    const Problem& problem = this->problem_;
    const Block block = this->split_.block(problem, task), next = this->split_.block(problem, next_task);
    each_piece({0, problem.depth}, this->split_.channels, [&](Range channels) {
      const Part part{block, channels, taps, taps.begin + problem.shift};
      this->slide(part, next, problem.output, problem.input, false, [&](Range steps, Range) {
        if (!channels.begin) std::fill_n(&this->weights_[0], steps.size() * this->weight_pitch_, 0);
        const Tile tile = this->features(problem.output, part, steps);
        const auto grads = this->own_rows(problem.output, tile);
        if (grads.data == this->own_) problem.output.read(tile, grads.data, grads.pitch);
        dot(part, steps, part.reach(problem.input, block.steps), this->window_rows(problem.input, part), grads);
        if (channels.end == problem.depth) done(part, steps);
      });
    });
  }

  ACCELOPS_NOINLINE void dot(const Part& part, Range steps, Range window, Rows<T> rows, Rows<T> grads) {
    const Index weight_pitch = this->weight_pitch_, count = part.taps.size();
    T* dots = this->weights_;
    this->each_unit(
        part, steps, window, [&](auto width, Index head, Index column, Index t, Range read, Index tap) ACCELOPS_LAMBDA {
          width.dot(rows.data + read.begin * rows.pitch + column, rows.pitch, grads.data + t * grads.pitch + column,
                    read.end - read.begin, dots + t * weight_pitch + head * count + tap);
        });
  }
};

void expect_work(Launch& launch, const Problem& problem) {
  const Tensor& output = problem.output;
  launch.expect_work(double(output.shape[0]) * output.shape[1] * output.shape[2] * std::max<Index>(problem.taps, 8));
}

template <class T, bool Transposed>
void convolve(Launch& launch, const Problem& problem) {
  expect_work(launch, problem);
  const Split<T> split(problem, launch, (Transposed ? problem.input : problem.output).shape[0]);
  launch.parallel(split.tasks(problem), [&] { return Convolve<T, Transposed>(problem, split); });
}

template <class T>
void grad_weight(Launch& launch, const Problem& problem) {
  expect_work(launch, problem);
  const Split<T> split(problem, launch, problem.output.shape[0]);
  if (!problem.shared) {
    launch.parallel(split.tasks(problem), [&] { return GradWeight<T>(problem, split); });
    return;
  }
  const Index runs = split.runs(problem), items = split.tasks(problem) / runs;
  const Index parts = parts_for(launch, runs, items, split.length * problem.batch * problem.depth / problem.taps);
  const Partials<T> partials(launch, problem.weight, problem.heads * problem.taps, parts);
  launch.workspace<char>(partials.bytes());
  launch.parallel(runs * parts, [&] {
    return [&, worker = GradWeight<T>(problem, split)](Index task) mutable {
      worker.sum(task % runs, piece(items, parts, task / runs), partials.part(task / runs));
    };
  });
  partials.add_up();
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  convolve<T, false>(launch, {arguments, arguments.input, arguments.weight, arguments.output});
  return "dynamic_conv1d_tiled";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  if (arguments.grad_weight) {
    grad_weight<T>(launch, {arguments, arguments.input, arguments.grad_weight, arguments.grad_output});
  }
  if (arguments.grad_input) {
    convolve<T, true>(launch, {arguments, arguments.grad_input, arguments.weight, arguments.grad_output});
  }
  return "dynamic_conv1d_backward_tiled";
}

}  // namespace accelops::dynamic_conv1d

ACCELOPS_ENTRY_POINTS(dynamic_conv1d)
