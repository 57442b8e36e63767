// Dynamic convolution, and both of its gradients in one pass.
//
// A task owns a span of steps of one sequence, for as many heads as fit L2. It goes a stride of steps at a time and
// head by head, while the next stride is prefetched. Taps that fall outside the sequence are never formed. Only a
// shared weight's gradient needs workspace.
#include "dynamic_conv1d.h"

#include "partials.h"

namespace accelops::dynamic_conv1d {

constexpr Index kStreamedBytes = 12 << 20;  // of a target, beside a source as large

// A block, and one chunk each of its channels and its taps.
struct Part : Block {
  Range channels, taps;

  Columns features() const { return {b, heads, channels}; }
  Columns weights() const { return {b, heads, taps}; }
};

// The steps of each tensor that some steps of a task use, were the sequence endless.
struct Steps {
  Range target, source, weight;
  Range paired, input;  // the steps whose weights get a gradient, and their taps

  Steps(const Problem& problem, Range taps, Range steps) : target(steps) {
    const auto reach = [&](Range from, Index lead) {
      return Range{from.begin + lead, from.end + lead + taps.size() - 1};
    };
    paired = {std::max<Index>(steps.begin - problem.history, 0), std::max<Index>(steps.end - problem.history, 0)};
    input = reach(paired, taps.begin + problem.shift);
    source = reach(steps, problem.backward ? 1 - taps.end - problem.shift : taps.begin + problem.shift);
    if (!problem.target) source = paired;
    weight = problem.backward ? source : steps;
  }
};

template <class T>
class Slider {
 public:
  Slider(const Problem& problem, const Split<T>& split)
      : problem_(problem),
        split_(split),
        past_cache_(streams(problem, split)),
        looks_ahead_(problem.length > 1 && (problem.backward || problem.source.bytes() > kFreshBytes)),
        source_(problem.source, problem, window(), split.heads * split.channels, problem.target && split.crowded),
        weight_(problem.target ? problem.weight : problem.target, problem, problem.backward ? window() : split.stride,
                split.heads * split.taps, false),
        target_(problem.target, problem, split.stride, split.heads * split.channels, false),
        input_(problem.grad_weight ? problem.input : problem.grad_weight, problem, window(),
               split.heads * split.channels, split.crowded),
        grad_weight_(problem.grad_weight, problem, split.stride, split.heads * split.taps,
                     problem.shared || split.taps < problem.taps) {}

  // A sum over chunks is finished before the next one starts. A pass with both results has one chunk.
  void operator()(Index task) {
    const Block block = split_.block(problem_, task), next = split_.block(problem_, task + 1);
    const auto write = [&](Range steps) { grad_weight_.write(steps); };
    if (problem_.target) {
      each_piece({0, problem_.depth}, split_.channels, [&](Range channels) {
        each_piece({0, problem_.taps}, split_.taps, [&](Range taps) { slide({block, channels, taps}, next, write); });
      });
    } else {
      each_piece({0, problem_.taps}, split_.taps, [&](Range taps) { pair(block, next, taps, write); });
    }
    if (past_cache_) finish_streaming();
  }

  // A shared weight's gradient for one run of heads, from one part of the blocks that have them.
  void sum(Index run, Range items, const Tensor& gradient) {
    const Index runs = split_.runs(problem_), heads = split_.block(problem_, run).heads.size();
    each_piece({0, problem_.taps}, split_.taps, [&](Range taps) {
      std::vector<double> totals(heads * taps.size());  // the sequences may be long enough to stall a sum in float
      const Rows<T> dots = grad_weight_.rows(0);
      for (Index item = items.begin; item < items.end; ++item) {
        const Index task = item * runs + run;
        pair(split_.block(problem_, task), split_.block(problem_, task + runs), taps, [&](Range steps) {
          for (Index t = 0; t < steps.size(); ++t) {
            for (size_t i = 0; i < totals.size(); ++i) totals[i] += dots.at(t, 0)[i];
          }
        });
      }
      std::copy(totals.begin(), totals.end(), dots.data);
      grad_weight_.write(gradient, {0, 1});
    });
  }

 private:
  // A pass that overflows the cache anyway stores its target past it, in whole lines. That spares reading them first.
  static bool streams(const Problem& problem, const Split<T>& split) {
    const Tensor& target = problem.target;
    const bool lines =
        reinterpret_cast<uintptr_t>(target.data) % kCacheLine == 0 && problem.depth * sizeof(T) % kCacheLine == 0;
    return target.holds<T>() && lines && split.whole(problem) && target.bytes() >= kStreamedBytes;
  }

  Index window() const { return split_.steps + split_.taps - 1; }

  template <class F>
  void pair(const Block& block, const Block& next, Range taps, F done) {
    each_piece({0, problem_.depth}, split_.channels,
               [&](Range channels) { slide({block, channels, taps}, next, done); });
  }

  // Calls done(steps) each time that `grad_weight_` has those steps. This thread will probably take `next` after this.
  template <class F>
  void slide(const Part& part, const Block& next, F done) {
    for (Operand<T>* features : {&source_, &target_, &input_}) features->select(part.features());
    for (Operand<T>* weights : {&weight_, &grad_weight_}) weights->select(part.weights());
    each_piece(part.steps, split_.stride, [&](Range stride) {
      const Steps steps(problem_, part.taps, stride);
      look_ahead(part, next, steps);
      const Rows<T> source = source_.read(steps.source);
      if (problem_.target) {
        convolve(part, steps, source, weight_.read(steps.weight), target_.rows(stride.begin));
        if (part.taps.end == problem_.taps) target_.write(stride);
      }
      if (problem_.grad_weight && steps.paired.size()) {
        dot(part, steps, input_.read(steps.input), source, grad_weight_.rows(steps.paired.begin));
        if (part.channels.end == problem_.depth) done(steps.paired);
      }
    });
  }

  // Lists what the stride after `now` is the first to use.
  void look_ahead(Part part, const Block& next, const Steps& now) {
    const bool goes_on = now.target.end < part.steps.end;
    if (!goes_on) part = {next, part.channels, part.taps};
    const Index first = goes_on ? now.target.end : next.steps.begin;
    const Steps then(problem_, part.taps, {first, std::min(first + split_.stride, part.steps.end)});
    const auto add = [&](const Operand<T>& operand, const Columns& columns, Range Steps::* steps) {
      operand.look_ahead(lines_, columns, {goes_on ? (now.*steps).end : (then.*steps).begin, (then.*steps).end});
    };
    lines_.restart();
    if (then.target.size() && looks_ahead_) {
      add(source_, part.features(), &Steps::source);
      add(weight_, part.weights(), &Steps::weight);
      if (!past_cache_) add(target_, part.features(), &Steps::target);
      add(input_, part.features(), &Steps::input);
      add(grad_weight_, part.weights(), &Steps::paired);
    }
    Index units = 0;
    const auto count = [&](auto...) { ++units; };
    if (problem_.target) each_unit(part.channels.size(), now.target, weighs_in_blocks(part), count);
    if (problem_.grad_weight) each_unit(part.channels.size(), now.paired, dots_in_fours(part), count);
    lines_.divide(units * part.heads.size());
  }

  // Calls body(steps at once, width, its first channel, first step) for the pieces of a head that fit the registers.
  template <class F>
  static ACCELOPS_INLINE void each_unit(Index channels, Range steps, bool blocks, F body) {
    Index lone = steps.begin;
    const auto in_blocks = [&](auto count, auto vectors) ACCELOPS_LAMBDA {
      lone = steps.end - steps.size() % count;
      if (lone == steps.begin) return;
      each_width<Channels, T, vectors>(channels, [&](auto width, Index channel) ACCELOPS_LAMBDA {
        for (Index t = steps.begin; t < lone; t += count) body(count, width, channel, t);
      });
    };
    if (blocks && kHasDeepBlocks && channels >= kDeepVectors * kLanes<T>) {
      if constexpr (kHasDeepBlocks) in_blocks(Constant<kDeepSteps>{}, Constant<kDeepVectors>{});
    } else if (blocks) {
      in_blocks(Constant<kSteps>{}, Constant<kVectors>{});
    }
    if (lone < steps.end) {
      each_width<Channels, T, kLoneVectors>(channels, [&](auto width, Index channel) ACCELOPS_LAMBDA {
        for (Index t = lone; t < steps.end; ++t) body(Constant<1>{}, width, channel, t);
      });
    }
  }

  // A block costs more than it saves with few taps, or on vectors that are too short to repay a broadcast.
  static bool weighs_in_blocks(const Part& part) {
    return ACCELOPS_VECTOR_BYTES > 16 && part.taps.size() * kVectors >= kLoneVectors;
  }

  static bool dots_in_fours(const Part& part) {
    return kLanes<T> == 16 && !Inside<T>::kTouchesOthers && part.channels.size() % kLanes<T> == 0;
  }

  // The reach of `count` steps, the first of which has its first tap at step `first` of a sequence.
  static ACCELOPS_INLINE Reach<T> reach(const Rows<T>& rows, Index length, Index head, Index channel, Index first,
                                        Index count, Index taps) {
    const Range inside = Range{-first, length - first}.within({0, taps + count - 1});
    return {rows.at(first + inside.begin, head) + channel, rows.pitch, inside, taps};
  }

  ACCELOPS_NOINLINE void convolve(const Part& part, const Steps& steps, Rows<T> source, Rows<T> weights, Rows<T> sums) {
    const Index taps = part.taps.size(), lead = steps.source.begin - steps.target.begin;
    const Index length = problem_.source.shape[0], diagonal = weights.pitch - 1;
    const bool backward = problem_.backward, add = part.taps.begin;
    for (Index head = 0; head < part.heads.size(); ++head) {
      each_unit(part.channels.size(), steps.target, weighs_in_blocks(part),
                [&](auto count, auto width, Index channel, Index t) ACCELOPS_LAMBDA {
                  const T* weight = backward ? weights.at(t + lead, head) + taps - 1 : weights.at(t, head);
                  width.template weigh<count>(reach(source, length, head, channel, t + lead, count, taps), weight,
                                              backward ? 1 : diagonal, backward ? diagonal : 1,
                                              sums.at(t, head) + channel, sums.pitch, add, past_cache_, lines_.take());
                });
    }
  }

  ACCELOPS_NOINLINE void dot(const Part& part, const Steps& steps, Rows<T> input, Rows<T> grads, Rows<T> dots) {
    const Index taps = part.taps.size(), lead = steps.input.begin - steps.paired.begin,
                length = problem_.input.shape[0];
    const bool fours = dots_in_fours(part);
    const bool all_set = fours && steps.paired.size() % kSteps == 0 && steps.input.within({0, length}) == steps.input;
    for (Index t = steps.paired.begin; t < steps.paired.end && !all_set && !part.channels.begin; ++t) {
      std::fill_n(dots.at(t, 0), part.heads.size() * taps, 0);
    }
    for (Index head = 0; head < part.heads.size(); ++head) {
      each_unit(part.channels.size(), steps.paired, fours,
                [&](auto count, auto width, Index channel, Index t) ACCELOPS_LAMBDA {
                  const Reach<T> rows = reach(input, length, head, channel, t + lead, count, taps);
                  if constexpr (count == 1) {
                    width.dot(rows, grads.at(t, head) + channel, dots.at(t, head), lines_.take());
                  } else {
                    width.dot_four(rows, grads.at(t, head) + channel, grads.pitch, dots.at(t, head), dots.pitch,
                                   part.channels.begin || channel, lines_.take());
                  }
                });
    }
  }

  const Problem& problem_;
  const Split<T>& split_;
  const bool past_cache_;
  const bool looks_ahead_;  // A lone step has no arithmetic to hide it behind.
  Operand<T> source_, weight_, target_, input_, grad_weight_;
  LineList lines_;
};

template <class T>
void sum_shared(Launch& launch, const Problem& problem, const Split<T>& split) {
  const Index runs = split.runs(problem), items = split.tasks(problem) / runs;
  const Index parts = parts_for(launch, runs, items, problem.length * problem.batch * problem.depth / problem.taps);
  const Partials<T> partials(launch, problem.grad_weight, problem.heads * problem.taps, parts);
  launch.workspace<char>(partials.bytes());
  launch.parallel(runs * parts, [&] {
    return [&, worker = Slider<T>(problem, split)](Index task) mutable {
      worker.sum(task % runs, piece(items, parts, task / runs), partials.part(task / runs));
    };
  });
  partials.add_up();
}

template <class T>
void solve(Launch& launch, Problem problem) {
  launch.expect_work(double(problem.length) * problem.batch * problem.input.shape[2] *
                     std::max<Index>(problem.taps, 8));
  const Split<T> split(problem, launch);
  if (problem.grad_weight && (problem.shared || !split.whole(problem))) {
    Problem alone = problem;
    alone.target.data = nullptr;
    if (problem.shared) {
      sum_shared(launch, alone, split);
    } else {
      launch.parallel(split.tasks(alone), [&] { return Slider<T>(alone, split); });
    }
    problem.grad_weight.data = nullptr;
  }
  if (!problem.target && !problem.grad_weight) return;
  launch.parallel(split.tasks(problem), [&] { return Slider<T>(problem, split); });
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  solve<T>(launch, {arguments, false, arguments.input, arguments.output, TensorArgument{}});
  return "dynamic_conv1d_tiled";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  solve<T>(launch, {arguments, true, arguments.grad_output, arguments.grad_input, arguments.grad_weight});
  return "dynamic_conv1d_backward_tiled";
}

}  // namespace accelops::dynamic_conv1d

ACCELOPS_ENTRY_POINTS(dynamic_conv1d)
