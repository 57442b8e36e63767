// Deformable attention's passes, and its entry points.
//
// The output and the taps' gradients are gathers, so any thread takes any block. The value's gradient is a scatter:
// there a task owns one head of one sample, or a band of each of its levels, and takes the queries in order.
#include "ms_deform_attn.h"

#include "staging.h"

namespace accelops::ms_deform_attn {

using bilinear::direct;

// The workspace of a call that stages its maps. A thread with several heads to work on has room for just one, which
// then stays in its cache. Otherwise every head has its own room.
template <class T>
class Rooms {
 public:
  Rooms(Launch& launch, const Problem& problem)
      : staged(problem.crowded() || !direct<T>(problem.value)),
        by_thread(staged && problem.batch * problem.heads >= 4 * launch.threads()),
        all_(problem.value) {
    const Index heads = by_thread ? launch.threads() : problem.batch * problem.heads;
    launch.workspace<T>(staged * heads * problem.pixels * problem.depth);
    all_ = bilinear::staging<T>(launch, problem.value);
  }

  // Each thread calls this once in a pass, which begins with `taken` at zero.
  Tensor take(std::atomic<Index>& taken) const {
    Tensor room = all_;
    if (!by_thread) return room;
    room.data = room.address(taken++ * room.strides[1]);
    room.strides[0] = room.strides[1] = 0;
    return room;
  }

  const bool staged, by_thread;

 private:
  Tensor all_;
};

// The value as one thread's gathers read it. A thread's own room is filled whenever its blocks turn to another head.
template <class T>
struct Source {
  Tensor value;
  bool own;
  Index held = -1;

  void reach(const Block<T>& block) {
    const Problem& problem = block.problem;
    const Index head = block.n * problem.heads + block.head;
    if (!own || std::exchange(held, head) == head) return;
    const Tensor& given = problem.value;
    given.read({given.at(block.n, block.head), problem.pixels, given.strides[2], problem.depth, given.strides[3]},
               static_cast<T*>(value.data), problem.depth);
  }
};

// Runs make_worker(source) over all the blocks.
template <class T, class MakeWorker>
void gather_pass(Launch& launch, const Problem& problem, const Rooms<T>& rooms, MakeWorker make_worker) {
  const bool shared = rooms.staged && !rooms.by_thread;
  const Tensor value = shared ? bilinear::staged_copy<T>(launch, problem.value) : problem.value;
  std::atomic<Index> taken{0};
  launch.parallel_runs(problem.blocks(), [&] {
    return make_worker(Source<T>{rooms.by_thread ? rooms.take(taken) : value, rooms.by_thread});
  });
}

template <class T>
struct Output {
  Block<T> block;
  Source<T> source;
  const Tensor& output;
  std::vector<Map<const T>> maps{};

  void operator()(Index index) {
    block.select(index, output);
    source.reach(block);
    block.set_maps(source.value, maps);
    gather<false>();
    if (!block.finite()) gather<true>();
    output.write(block.features_in(output), block.features, block.problem.depth);
  }

  template <bool Guarded>
  ACCELOPS_NOINLINE void gather() {
    block.template weigh<Guarded>(block.template column<const T>(source.value));
    block.each_unit(maps, [taps = block.taps()](auto width, Index channel, auto each_level, T* sums)
                              ACCELOPS_LAMBDA { width.template gather<Guarded>(each_level, channel, taps, sums); });
  }
};

template <class T>
struct GradTaps {
  Block<T> block;
  Source<T> source;
  const Tensor &grad_output, &grad_locations, &grad_weights;
  Buffer<T> dots{4 * block.capacity};
  std::vector<Map<const T>> maps{};

  void operator()(Index index) {
    const Problem& problem = block.problem;
    block.select(index, grad_output);
    source.reach(block);
    block.set_maps(source.value, maps);
    grad_output.read(block.features_in(grad_output), block.features, problem.depth);
    block.locate([taps = block.taps(), column = block.template column<const T>(source.value)](
                     Index tap, const Cells<T>& ys, const Cells<T>& xs, auto...)
                     ACCELOPS_LAMBDA { taps.place(tap, ys, xs, column); });
    dot();

    // Each vector's gradients take the place of its locations and weights.
    T *locations = block.locations, *weights = block.weights;
    const T* sums = dots;
    block.locate([&](Index tap, const Cells<T>& ys, const Cells<T>& xs, Vec<T> height, Vec<T> width) ACCELOPS_LAMBDA {
      const auto grads = bilinear::tap_gradients<T>(sums + 4 * tap, ys, xs, load(weights + tap));
      store_zipped(locations + 2 * tap, grads.x * width, grads.y * height);
      store(weights + tap, grads.mask);
    });
    if (grad_locations)
      grad_locations.write(block.tile(grad_locations, 2 * problem.taps, 1), locations, 2 * problem.taps);
    if (grad_weights) grad_weights.write(block.tile(grad_weights, problem.taps, 1), weights, problem.taps);
  }

  ACCELOPS_NOINLINE void dot() {
    T* sums = dots;
    std::fill_n(sums, 4 * block.count, 0);
    block.each_unit(
        maps, [&, taps = block.taps()](auto width, Index channel, auto each_level, const T* grad) ACCELOPS_LAMBDA {
          each_level([&](const Map<const T>& map, Range range)
                         ACCELOPS_LAMBDA { width.dot(map, channel, taps, range, grad, sums); });
        });
  }
};

// `sums` is the gradient itself, already cleared, or else a room in workspace.
template <class T>
struct GradValue {
  Block<T> block;
  Index bands;
  const Tensor &grad_output, &grad_value;
  const Tensor sums;
  std::vector<Map<T>> maps{};

  void operator()(Index task) {
    const Problem& problem = block.problem;
    block.cut(bands, peel(task, bands));
    const Index head = task % problem.heads, n = task / problem.heads;
    const auto owned = [&](const Tensor& map, const Level& level) {
      const Range rows = block.rows(level);
      const Index origin = map.at(n, head, level.start + rows.begin * level.width);
      return Tile{origin, rows.size() * level.width, map.strides[2], problem.depth, 1};
    };
    if (sums.data != grad_value.data) {
      for (const Level& level : problem.levels) sums.clear(owned(sums, level));
    }
    for (Index run = 0; run < problem.runs(); ++run) {
      block.select(task * problem.runs() + run, grad_output);
      if (!run) block.set_maps(sums, maps);
      grad_output.read(block.features_in(grad_output), block.features, problem.depth);
      block.template weigh<true>(block.template column<T>(sums));
      block.finite() && all_finite(block.weights, block.count) ? scatter<false>() : scatter<true>();
    }
    if (sums.data == grad_value.data) return;
    for (const Level& level : problem.levels) {
      grad_value.write(owned(grad_value, level), static_cast<T*>(sums.data) + owned(sums, level).origin, problem.depth);
    }
  }

  template <bool Guarded>
  ACCELOPS_NOINLINE void scatter() {
    block.each_unit(maps,
                    [taps = block.taps()](auto width, Index channel, auto each_level, const T* grad) ACCELOPS_LAMBDA {
                      each_level([&](const Map<T>& map, Range range) ACCELOPS_LAMBDA {
                        const bilinear::Corners<T> corners(map, channel);
                        for (Index tap = range.begin; tap < range.end; ++tap) {
                          if (taps.reads[tap]) width.template scatter<Guarded>(corners, 0, taps, tap, grad);
                        }
                      });
                    });
  }
};

// Sizes that are not the value's make every result NaN.
static const char* spoil(std::initializer_list<TensorArgument> results) {
  for (const TensorArgument& result : results) {
    if (result) std::memset(result.data, 0xff, result.bytes());
  }
  return "ms_deform_attn_wrong_shapes";
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem problem(arguments);
  if (problem.levels.empty()) return spoil({arguments.output});
  launch.expect_work(problem.multiply_adds());
  const Rooms<T> rooms(launch, problem);
  const Tensor output = arguments.output;
  gather_pass(launch, problem, rooms, [&](Source<T> source) { return Output<T>{Block<T>(problem), source, output}; });
  return rooms.staged ? "ms_deform_attn_staged" : "ms_deform_attn_direct";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem problem(arguments);
  if (problem.levels.empty()) {
    return spoil({arguments.grad_value, arguments.grad_sampling_locations, arguments.grad_attention_weights});
  }
  const Tensor grad_output = arguments.grad_output, grad_value = by_head(arguments.grad_value);
  const Tensor grad_locations = arguments.grad_sampling_locations, grad_weights = arguments.grad_attention_weights;

  // The staged value and the sums of its gradient take turns in one piece of workspace.
  launch.expect_work(problem.multiply_adds());
  const Rooms<T> rooms(launch, problem);
  if (grad_locations || grad_weights) {
    gather_pass(launch, problem, rooms, [&](Source<T> source) {
      return GradTaps<T>{Block<T>(problem), source, grad_output, grad_locations, grad_weights};
    });
  }
  if (grad_value) {
    if (!rooms.staged) {  // Clearing it in the order of its memory is quicker than a head at a time.
      const Index parts = launch.threads();
      launch.parallel(parts, [&] {
        return [&](Index part) {
          const Range run = piece(grad_value.elements(), parts, part);
          grad_value.clear({run.begin, 1, 0, run.size(), 1});
        };
      });
    }
    std::atomic<Index> taken{0};
    Index bands = 1;  // each places every tap again, so there are no more than the threads need
    while (problem.batch * problem.heads * bands < launch.threads() && bands < problem.levels[0].height) ++bands;
    launch.parallel(problem.batch * problem.heads * bands, [&] {
      return GradValue<T>{Block<T>(problem), bands, grad_output, grad_value,
                          rooms.staged ? rooms.take(taken) : grad_value};
    });
  }
  return rooms.staged ? "ms_deform_attn_backward_staged" : "ms_deform_attn_backward_direct";
}

}  // namespace accelops::ms_deform_attn

ACCELOPS_ENTRY_POINTS(ms_deform_attn)
