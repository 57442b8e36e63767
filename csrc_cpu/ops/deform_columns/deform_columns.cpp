// The columns of a deformable convolution, and their gradients, on maps and columns of float or double.
//
// The columns and the taps' gradients are gathers, so any thread takes any block. The input's gradient is a scatter:
// there a task owns a band of one map's rows, for some of its channels, and goes through the map's blocks in order.
// That needs no atomics and no copy per thread, and gives the same bits on every run.
#include "deform_columns_block.h"

namespace accelops::deform_columns {

using bilinear::Channels;
using bilinear::Corners;

template <class T>
struct Columns {
  Block<T> block;

  void operator()(Index index) {
    const Problem& problem = block.problem;
    block.select(index);
    block.look_ahead(problem.input);
    const Map<const T> map = problem.map_of<const T>(problem.input, block.map, problem.y.whole());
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
      typename decltype(width)::V total{};  // If this overflows, the block is only done twice.
      block.each_tap(channel, [&](Index tap, T* column) ACCELOPS_LAMBDA {
        total += width.template sample<Guarded>(corners, taps, tap, column);
      });
      T lanes[sizeof total / sizeof(T)];
      store(lanes, total);
      for (const T lane : lanes) finite &= lane - lane == 0;
    });
    return finite;
  }
};

template <class T>
struct GradTaps {
  Block<T> block;
  const Tensor &grad_offset, &grad_mask;
  Buffer<T> dots{4 * kCapacity};

  void operator()(Index index) {
    const Problem& problem = block.problem;
    const Range rows = problem.y.whole();
    block.select(index);
    block.look_ahead(problem.input);
    block.look_ahead(grad_offset, 2);
    block.look_ahead(grad_mask, 1);
    const Map<const T> map = problem.map_of<const T>(problem.input, block.map, rows);
    block.locate(rows, [&, taps = block.placed.view()](Index tap, T*, const Cells<T>& ys, const Cells<T>& xs)
                           ACCELOPS_LAMBDA { taps.place(tap, ys, xs, map); });
    dot(map);
    T *sums = dots, *masks = block.masks;
    const bool keeps_masks = !grad_mask;  // which may be the ones that stand for no mask
    block.locate(rows, [&](Index tap, T* dy, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      const auto grads = bilinear::tap_gradients<T>(sums + 4 * tap, ys, xs, load(masks + tap));
      unroll<4>([&](int i) ACCELOPS_LAMBDA { store(sums + 4 * tap + i * kLanes<T>, Vec<T>{}); });
      store(dy, grads.y);
      store(dy + kBlockPixels, grads.x);
      if (!keeps_masks) store(masks + tap, grads.mask);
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
    const Index two_lines = 2 * kCacheLine / problem.input.element_bytes();  // which a core fetches together
    while (!launch.balanced(tasks(problem)) && channels % two_lines == 0) channels /= 2;
    while (!launch.balanced(tasks(problem)) && bands < problem.y.size) ++bands;
  }

  Index tasks(const Problem& problem) const { return problem.maps * (problem.depth / channels) * bands; }
};

template <class T>
struct GradInput {
  Block<T> block;
  const Owners& owners;
  const Tensor& grad_input;

  void operator()(Index task) {
    const Problem& problem = block.problem;
    const Range band = piece(problem.y.size, owners.bands, peel(task, owners.bands));
    const Range channels = next_piece(task, problem.depth, owners.channels);
    const Index origin = (task * problem.y.size + band.begin) * grad_input.strides[2] + channels.begin;
    const Tile owned{origin, band.size() * problem.x.size, problem.depth, channels.size(), 1};
    // Most of a map's taps miss a band, and only the guarded loop skips them.
    if (owners.bands == 1) {
      sum<false>(task, band, channels, owned);
      if (finite(owned)) return;
    }
    sum<true>(task, band, channels, owned);
  }

  bool finite(Tile tile) const {
    if (tile.columns == tile.row_stride) tile = {tile.origin, 1, 0, tile.rows * tile.columns, 1};
    const T* first = static_cast<T*>(grad_input.data) + tile.origin;
    for (Index row = 0; row < tile.rows; ++row) {
      if (!all_finite(first + row * tile.row_stride, tile.columns)) return false;
    }
    return true;
  }

  template <bool Guarded>
  ACCELOPS_NOINLINE void sum(Index index, Range band, Range channels, const Tile& owned) {
    const Map<T> map = block.problem.template map_of<T>(grad_input, index, band);
    const bilinear::Taps<T> taps = block.placed.view();
    const Index blocks = block.problem.blocks_per_map();
    grad_input.clear(owned);
    for (Index i = 0; i < blocks; ++i) {
      block.select(index * blocks + i);
      block.template weigh<Guarded>(map, band);
      if (!Guarded) block.look_ahead(grad_input);
      each_width<Channels, T, 4>(channels.size(), [&](auto width, Index channel) ACCELOPS_LAMBDA {
        const Corners<T> corners(map, channels.begin + channel);
        block.each_tap(channels.begin + channel, [&](Index tap, const T* grad) ACCELOPS_LAMBDA {
          if (!Guarded || taps.reads[tap]) width.template scatter<Guarded>(corners, 0, taps, tap, grad);
        });
      });
    }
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
  return "deform_columns_direct";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem problem(arguments, arguments.grad_output);
  const Tensor grad_input = arguments.grad_input, grad_offset = arguments.grad_offset, grad_mask = arguments.grad_mask;
  prepare<T>(launch, problem);
  if (grad_offset || grad_mask) {
    launch.parallel_runs(problem.maps * problem.blocks_per_map(),
                         [&] { return GradTaps<T>{Block<T>(problem), grad_offset, grad_mask}; });
  }
  if (grad_input) {
    const Owners owners(problem, launch);
    launch.parallel(owners.tasks(problem), [&] { return GradInput<T>{Block<T>(problem), owners, grad_input}; });
  }
  return "deform_columns_backward_direct";
}

}  // namespace accelops::deform_columns

ACCELOPS_ENTRY_POINTS(deform_columns)
