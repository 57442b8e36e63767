// The columns of a deformable convolution, and their gradients, on maps and columns of float or double.
//
// The columns and the taps' gradients are gathers, so any thread takes any block. The input's gradient is a scatter:
// there a task owns a band of one map's rows, for some of its channels, and goes through the map's blocks in order.
// That needs no atomics and no copy per thread, and gives the same bits on every run.
#include "deform_columns_block.h"

namespace accelops::deform_columns {

using bilinear::Channels;
using bilinear::Corners;

// A sum of all that a loop has met shows whether that was finite. If it overflows, some work is only done twice.
template <class T, class V>
bool is_finite(V total) {
  T lanes[sizeof total / sizeof(T)];
  store(lanes, total);
  return all_finite(lanes, std::size(lanes));
}

template <class T>
struct Columns {
  Block<T> block;

  void operator()(Index index) {
    if (!block.select(index)) return;
    const Map<const T> map = block.template map_in<const T>(block.problem.input, block.problem.y.whole());
    if (!gather<false>(map)) gather<true>(map);
  }

  // Returns whether all that it has stored is finite.
  template <bool Guarded>
  ACCELOPS_NOINLINE bool gather(const Map<const T> map) {
    block.template weigh<Guarded>(map, block.problem.y.whole());
    const bilinear::Taps<T> taps = block.placed.view();
    bool finite = true;
    each_width<Channels, T, Guarded ? 1 : 4>(block.problem.depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      const Corners<const T> corners(map, channel);
      typename decltype(width)::V total{};
      block.each_tap(channel, [&](Index tap, T* column) ACCELOPS_LAMBDA {
        total += width.template sample<Guarded>(corners, taps, tap, column);
      });
      finite &= Guarded || is_finite<T>(total);
    });
    return finite;
  }
};

template <class T>
struct GradTaps {
  Block<T> block;
  const Tensor &grad_offset, &grad_mask;
  Buffer<T> dots{4 * kCapacity};  // zeros between two blocks

  void operator()(Index index) {
    if (!block.select(index)) return;
    const Range rows = block.problem.y.whole();
    const Map<const T> map = block.template map_in<const T>(block.problem.input, rows);
    block.template weigh<false>(map, rows);
    differentiate(map);
  }

  // For a block whose taps are placed.
  void differentiate(const Map<const T>& map) {
    block.look_ahead(grad_offset, grad_mask);
    dot(map);
    T *sums = dots, *masks = block.masks;
    const bool for_masks = bool(grad_mask);  // Otherwise they may be the ones that stand for no mask.
    block.locate(block.problem.y.whole(),
                 [&](Index tap, T* dy, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
                   const auto grads = bilinear::tap_gradients<T>(sums + 4 * tap, ys, xs, load(masks + tap));
                   unroll<4>([&](int i) ACCELOPS_LAMBDA { store(sums + 4 * tap + i * kLanes<T>, Vec<T>{}); });
                   store(dy, grads.y);
                   store(dy + kBlockPixels, grads.x);
                   if (for_masks) store(masks + tap, grads.mask);
                 });
    block.write_taps(grad_offset, grad_mask);
  }

  ACCELOPS_NOINLINE void dot(const Map<const T> map) {
    const bilinear::Taps<T> taps = block.placed.view();
    T* sums = dots;
    each_width<Channels, T, 4>(block.problem.depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      block.each_tap(channel, [&](Index tap, const T* grad)
                                  ACCELOPS_LAMBDA { width.dot(map, channel, taps, {tap, tap + 1}, grad, sums); });
    });
  }
};

// How a map's gradient is cut into tasks. Each task places all of the map's taps, so there are as few as will do.
struct Owners {
  Index channels, bands = 1;

  Owners(const Problem& problem, const Launch& launch) : channels(problem.depth) {
    const Index two_lines = 2 * kCacheLine / problem.input.element_bytes();  // A task keeps whole lines.
    while (!launch.balanced(tasks(problem)) && channels % two_lines == 0) channels /= 2;
    while (!launch.balanced(tasks(problem)) && bands < problem.y.size) ++bands;
  }

  Index tasks(const Problem& problem) const { return problem.maps * (problem.depth / channels) * bands; }
};

template <class T>
struct GradInput {
  GradTaps<T> of_taps;
  const Owners& owners;
  const Tensor& grad_input;
  bool fused;  // whether it also gives the taps' gradients

  void operator()(Index task) {
    const Problem& problem = of_taps.block.problem;
    const Range band = piece(problem.y.size, owners.bands, peel(task, owners.bands));
    const Range channels = next_piece(task, problem.depth, owners.channels);
    // Most of a map's taps miss a band, and only the guarded loop skips them.
    if (owners.bands > 1 || !sum<false>(task, band, channels)) sum<true>(task, band, channels);
  }

  // Returns whether all that it has added is finite.
  template <bool Guarded>
  bool sum(Index index, Range band, Range channels) {
    Block<T>& block = of_taps.block;
    const Problem& problem = block.problem;
    const Index origin = (index * problem.y.size + band.begin) * problem.x.size * problem.depth + channels.begin;
    grad_input.clear({origin, band.size() * problem.x.size, problem.depth, channels.size(), 1});
    const Index blocks = problem.blocks_per_map();
    bool finite = true;
    for (Index i = 0; i < blocks; ++i) {
      if (!block.select(index * blocks + i)) continue;
      const Map<T> map = block.template map_in<T>(grad_input, band);
      if (block.template weigh<Guarded>(map, band)) finite &= scatter<Guarded>(map, channels);
      if (fused && !Guarded) of_taps.differentiate(block.template map_in<const T>(problem.input, band));
    }
    return finite;
  }

  template <bool Guarded>
  ACCELOPS_NOINLINE bool scatter(const Map<T> map, Range channels) {
    Block<T>& block = of_taps.block;
    const bilinear::Taps<T> taps = block.placed.view();
    bool finite = true;
    each_width<Channels, T, Guarded ? 2 : 4>(channels.size(), [&](auto width, Index channel) ACCELOPS_LAMBDA {
      const Corners<T> corners(map, channels.begin + channel);
      typename decltype(width)::V total{};
      block.each_tap(channels.begin + channel, [&](Index tap, const T* grad) ACCELOPS_LAMBDA {
        if (Guarded && !taps.reads[tap]) return;
        const T weight = taps.weights[tap];
        total += weight * width.template scatter<Guarded>(corners, 0, taps, tap, grad);
      });
      finite &= Guarded || is_finite<T>(total);
    });
    return finite;
  }
};

// `deform_conv2d` gives its tiles in this form.
template <class T>
void prepare(Launch& launch, const Problem& problem) {
  const auto adjacent = [](const Tensor& tensor, int axis, Index stride) {
    return tensor.holds<T>() && (tensor.shape[axis] == 1 || tensor.strides[axis] == stride);
  };
  if (!adjacent(problem.input, 4, 1) || !adjacent(problem.columns, 4, 1) ||
      !adjacent(problem.columns, 3, problem.depth))
    throw Failure{"the input and the columns must be contiguous float32 or float64; call deform_conv2d instead"};
  launch.expect_work(problem.multiply_adds());
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem problem(arguments, arguments.output);
  prepare<T>(launch, problem);
  launch.parallel_runs(problem.maps * problem.blocks_per_map(), [&] { return Columns<T>{Block<T>(problem)}; });
  return "deform_columns_blocks";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem problem(arguments, arguments.grad_output);
  const Tensor grad_input = arguments.grad_input, grad_offset = arguments.grad_offset, grad_mask = arguments.grad_mask;
  prepare<T>(launch, problem);
  const Owners owners(problem, launch);
  const bool for_taps = grad_offset || grad_mask;
  // Where a task has a whole map, one placement and one read of the columns serve all the gradients.
  const bool alike =
      problem.input.strides[2] == grad_input.strides[2] && problem.input.strides[3] == grad_input.strides[3];
  const bool fused = for_taps && grad_input && alike && owners.tasks(problem) == problem.maps;
  const auto of_taps = [&] { return GradTaps<T>{Block<T>(problem), grad_offset, grad_mask}; };
  if (for_taps && !fused) launch.parallel_runs(problem.maps * problem.blocks_per_map(), of_taps);
  if (grad_input)
    launch.parallel(owners.tasks(problem), [&] { return GradInput<T>{of_taps(), owners, grad_input, fused}; });
  return fused ? "deform_columns_backward_fused" : "deform_columns_backward_split";
}

}  // namespace accelops::deform_columns

ACCELOPS_ENTRY_POINTS(deform_columns)
