// The deformable convolution's passes, and its entry points. A chunk's columns are multiplied while they are in the
// cache, so they never reach memory.
//
// The output is a gather, so any thread takes any block. The input's gradient is a scatter. Where there are enough maps
// for the threads, a task owns some of them and gives all of their gradients in one *fused* pass. Otherwise the
// weight's gradient has a pass of its own, and the others go in rounds of blocks: any thread multiplies any block, and
// then the owners of bands of rows scatter them. Neither way has atomics, and each gives the same bits on every run.
#include "deform_conv2d_gradients.h"
#include "partials.h"

namespace accelops::deform_conv2d {

constexpr Index kRoundBytes = 1 << 20;     // Each thread makes this much of a round, which so stays in the last cache.
constexpr Index kWeightBytes = 192 << 10;  // A task's sums of the weight's gradient then stay in L2.

// A task computes one block, or where there are too few of them, a share of each group's outputs.
template <class T>
struct Output {
  const Problem<T>& problem;
  const Maps<T>& input;
  const Filters<T>& filters;
  const Tensor& output;
  Index share;
  Block<T> block{problem};
  Scratch<T> columns{problem.capacity(), problem.most_terms}, sums{problem.capacity(), share};

  void operator()(Index task) {
    const Range own = next_piece(task, problem.group_outputs, share);
    const Index pixels = block.select(task).pixels(), tiles = count_tiles<T>({pixels, own.size(), 0});
    block.queue_outputs(output, Whose::kThisBlock, problem.chunks.size() * tiles);
    for (const Chunk& chunk : problem.chunks) {
      const Index first = problem.outputs_of(chunk.group).begin;
      const Range outputs{first + own.begin, first + own.end};
      if (problem.starts_group(chunk)) start_with_bias(outputs, pixels);
      if (problem.ends_offset_group(chunk))
        block.queue_map(input, block.queue_taps(chunk, {0, problem.offset_groups}, tiles));
      block.sample(input, chunk, columns.matrix);
      const Matrix<T> all = filters.of(chunk), weights{all.data + own.begin, all.pitch};
      const Sizes sizes{pixels, own.size(), chunk.terms()};
      multiply(as_it_is(columns.matrix), weights, sizes, sums.matrix, Result::kAdded, [&] { block.step(); });
      if (problem.ends_group(chunk)) block.write_outputs(output, outputs, sums.matrix);
    }
  }

  void start_with_bias(Range outputs, Index pixels) {
    const Tensor& bias = problem.bias;
    T* const first = sums.matrix.data;
    std::fill_n(first, sums.matrix.pitch, 0);
    if (bias) bias.read({bias.at(outputs.begin), 1, 0, outputs.size(), bias.strides[0]}, first, 0);
    for (Index output = 0; output < outputs.size(); output += kLanes<T>) {
      const Vec<T> values = load(first + output);
      for (Index pixel = 1; pixel < pixels; ++pixel) store(sums.matrix.row(pixel) + output, values);
    }
  }
};

// Calls on_chunk(chunk) for each chunk and on_run(run) for each run of the maps, in one parallel phase.
template <class T, class OnChunk, class OnRun>
void each_chunk_and_run(Launch& launch, const Problem<T>& problem, OnChunk on_chunk, OnRun on_run) {
  const Index chunks = problem.chunks.size(), runs = Maps<T>::runs(problem);
  const Index tasks = std::min(std::max(chunks, runs), 16 * launch.threads());
  launch.parallel(tasks, [&] {
    return [&](Index task) {
      const Range own_chunks = piece(chunks, tasks, task), own_runs = piece(runs, tasks, task);
      for (Index i = own_chunks.begin; i < own_chunks.end; ++i) on_chunk(problem.chunks[i]);
      for (Index run = own_runs.begin; run < own_runs.end; ++run) on_run(run);
    };
  });
}

// Asks for the workspace of all the `users`, and gives each its part.
template <class T, class... Users>
void share_workspace(Launch& launch, Users&... users) {
  T* next = launch.workspace<T>((users.workspace() + ...));
  (users.lie_at(std::exchange(next, next + users.workspace())), ...);
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem<T> problem(launch, arguments);
  const Tensor output = arguments.output;
  Maps<T> input(problem, problem.input);
  Filters<T> filters{problem, RowFor::kTerm};
  share_workspace<T>(launch, input, filters);
  each_chunk_and_run(
      launch, problem, [&](const Chunk& chunk) { filters.read(chunk); }, [&](Index run) { input.read(run); });

  // Each share samples the block again.
  constexpr Index kPanel = kTileVectors * kLanes<T>;
  const Index panels = ceil_div(problem.group_outputs, kPanel);
  const Index shares = std::min(ceil_div(launch.threads(), problem.blocks()), panels);
  const Index share = std::min(ceil_div(panels, shares) * kPanel, problem.group_outputs);
  launch.parallel(problem.blocks() * ceil_div(problem.group_outputs, share),
                  [&] { return Output<T>{problem, input, filters, output, share}; });
  return input.staged() ? "deform_conv2d_staged" : "deform_conv2d_direct";
}

// How the blocks are cut into `parts` and the chunks into `sets`, for the tasks that sum the weight's gradient.
struct Split {
  bool fused;
  Index parts, sets;
  Index part_unit, set_unit;  // These many blocks, and these many chunks, stay together.

  template <class T>
  static Split of(const Launch& launch, const Problem<T>& problem) {
    const Index threads = launch.threads(), chunks = problem.chunks.size(), groups = problem.offset_groups;
    const Index parts = problem.batch >= 4 * threads ? threads : std::gcd(problem.batch, threads);
    if (const Index sets = threads / parts; groups % sets == 0 || groups >= 4 * sets) {
      return {true, parts, sets, problem.blocks_per_sample(), chunks / groups};
    }
    const Index chunk_bytes = problem.most_terms * pitch_for<T>(problem.group_outputs) * sizeof(T);
    const Index sets = ceil_div(chunks, std::max<Index>(kWeightBytes / chunk_bytes, 1));
    return {false, parts_for(launch, sets, problem.blocks(), threads), sets, 1, 1};
  }
};

// The index'th of `count` pieces of 0..whole, which are multiples of `unit`.
inline Range piece_of_units(Index whole, Index unit, Index count, Index index) {
  const Range units = piece(whole / unit, count, index);
  return {units.begin * unit, units.end * unit};
}

template <class T>
void in_rounds(Launch& launch, Backward<T>& call) {
  const Index blocks = call.problem.blocks(), rounds = ceil_div(blocks, call.round.capacity);
  const Duties duties{.weights = false, .columns = true, .leaves_columns = true};
  for (Index round = 0; round < rounds; ++round) {
    const Range some = call.round.blocks = piece(blocks, rounds, round);
    launch.parallel(some.size(), [&] {
      return [&, gradients = Gradients<T>(call, duties)](Index i) mutable {
        gradients.sum({some.begin + i, some.begin + i + 1}, {0, Index(call.problem.chunks.size())}, 0);
      };
    });
    if (call.grad_input) scatter_round(launch, call);
  }
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem<T> problem(launch, arguments);
  const Split split = Split::of(launch, problem);
  Backward<T> call(problem, arguments, split.parts);
  if (!split.fused && call.for_columns()) {
    const Index per_thread = std::max<Index>(kRoundBytes / (call.round.per_block() * sizeof(T)), 1);
    call.round.capacity = std::min(problem.blocks(), launch.threads() * per_thread);
  }
  share_workspace<T>(launch, call.input, call.sums, call.filters, call.weight_sums, call.round);
  const auto read_filters = [&](const Chunk& chunk) {
    if (call.for_columns()) call.filters.read(chunk);
  };
  each_chunk_and_run(launch, problem, read_filters, [&](Index run) {
    call.input.read(run);
    if (call.grad_input) call.sums.clear(run);
  });

  const Duties duties{
      .weights = call.weight_sums.needed(), .columns = split.fused && call.for_columns(), .leaves_columns = false};
  if (duties.weights || duties.columns) {
    launch.parallel(split.parts * split.sets, [&] {
      return [&, gradients = Gradients<T>(call, duties)](Index task) mutable {
        const Range chunks = piece_of_units(problem.chunks.size(), split.set_unit, split.sets, peel(task, split.sets));
        gradients.sum(piece_of_units(problem.blocks(), split.part_unit, split.parts, task), chunks, task);
      };
    });
  }
  if (call.round.capacity) in_rounds(launch, call);
  each_chunk_and_run(
      launch, problem, [&](const Chunk& chunk) { call.weight_sums.write(chunk); },
      [&](Index run) { call.sums.write(run); });
  return split.fused ? "deform_conv2d_backward_fused" : "deform_conv2d_backward_rounds";
}

}  // namespace accelops::deform_conv2d

ACCELOPS_ENTRY_POINTS(deform_conv2d)
