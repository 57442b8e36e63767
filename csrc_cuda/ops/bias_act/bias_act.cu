// The output is one row of elements. A thread takes 16 bytes at a time, at places that all have the same channels, so
// its bias and its sums for the bias's gradient stay in registers. Blocks write partial sums, which are added in order.
//
// `InPlanes` gives a team of threads a part of one plane. `InColumns` is for small planes, and so for channels last: it
// folds the row where the channels repeat, and gives each thread a column. Both keep a group of signs in one warp.
#include <numeric>

#include "bias_act_steps.h"
#include "ops/bias_act/planes.h"
#include "partials.h"

namespace accelops::bias_act {

constexpr int kBlockThreads = 256;
constexpr int kLeastBlocks = hardware::kTakesMoreRegisters ? 2 : 3;  // These have 16 KB of loads under way each.
constexpr int kMostRounds = 8;  // of loads, over which a thread spreads the cost of its bias and of its partial sums

// A thread's elements are `first`, `first + stride` and so on. Each step uses up `pace` of what is `left`, in any unit.
struct Walk {
  Index first, stride;
  int left, pace;
};

constexpr int kFar = 1 << 30;  // More than this is never left to one thread.

// bias_at(left) gives an access's bias, and add(left, results) sums what has come of it.
template <class Step, class BiasAt, class Add>
DEVICE void take_steps(Step step, Walk walk, int rounds, BiasAt bias_at, Add add) {
  step.start_at(walk.first);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    typename Step::Loaded loaded[Step::kBatch];
    UNROLLED(i, Step::kBatch) loaded[i] = step.load(walk.left > i * walk.pace, walk.stride);
    keep_order();
    UNROLLED(i, Step::kBatch) {
      if constexpr (!Step::kSums) {
        step.finish(loaded[i], bias_at(walk.left), walk.stride, walk.left > 0);
      } else if (walk.left > 0) {
        add(walk.left, step.finish(loaded[i], bias_at(walk.left), walk.stride));
      }
      walk.left -= walk.pace;
    }
  }
}

// `b` and `partials` may each be null. A row of the partial sums has one for each channel.
template <class S>
struct Channels {
  Count count;
  Scalars<S> b;
  S* partials;

  // Adding -0 changes nothing, not even a zero's sign.
  DEVICE S bias(Index channel) const {
    const S value = b.at_if(channel, b.data);
    return b.data ? value : -S(0);
  }
};

// A plane owns the groups of signs that begin in it. So its last group may end in the next plane.
template <class Step>
struct InPlanes {
  using Values = typename Step::Values;
  using S = typename Step::Access::Sum;
  static constexpr int kThreads = kBlockThreads, kBlocks = kLeastBlocks, kWidth = Step::Access::kWidth;

  Step step;
  Channels<S> channels;
  Index elements, size;
  Count pieces;  // of a plane, each of which is one team's
  SmallCount team;
  int teams, rounds;

  // The rows of partial sums that a piece writes. The second is for the elements of the next plane.
  ANYWHERE int rows_of_a_piece() const { return size % kSignGroup ? 2 : 1; }

  DEVICE void operator()(Index task) const {
    int own_team = threadIdx.x;
    const int member = team.peel(own_team);
    Index plane = task * teams + own_team;
    const Index piece = pieces.peel(plane);
    Index sample = plane;
    const Index channel = channels.count.peel(sample);
    const Index next_channel = channel + 1 == channels.count ? 0 : channel + 1;

    const auto whole_groups = [](Index count) { return (count + kSignGroup - 1) & -kSignGroup; };
    const Index begin = plane * size, end = begin + size;
    const Index first = whole_groups(begin) + (piece * rounds * Step::kBatch * team + member) * kWidth;
    const Index last = lesser(whole_groups(end), elements);
    const int borrowed = at_most(last - end, kSignGroup), stride = team * kWidth;

    const S own_bias = channels.bias(channel), next_bias = channels.bias(next_channel);
    Values bias;
    UNROLLED(i, kWidth) bias[i] = own_bias;
    Array<S, 2> sums{};
    // The last `borrowed` elements of a walk lie in the next plane.
    const auto bias_at = [&](int left) {
      if (left - borrowed < kWidth) {
        UNROLLED(i, kWidth) bias[i] = i < left - borrowed ? own_bias : next_bias;
      }
      return bias;
    };
    const auto add = [&](int left, const Values& results) {
      S own = 0, next = 0;
      if (left - borrowed >= kWidth) {
        UNROLLED(i, kWidth) own += results[i];
      } else {
        UNROLLED(i, kWidth) {
          own += i < left - borrowed ? results[i] : 0;
          next += i < left - borrowed ? 0 : results[i];
        }
      }
      sums = {sums[0] + own, sums[1] + next};
    };
    take_steps(step, {first, stride, at_most(last - first, kFar), stride}, rounds, bias_at, add);

    if (!Step::kSums || !channels.partials) return;
    sum_teams(sums, team, [&](int which, S sum) {
      const Index row = (sample * pieces + piece) * rows_of_a_piece() + which;
      if (begin < elements && which < rows_of_a_piece()) {
        channels.partials[row * channels.count + (which ? next_channel : channel)] = sum;
      }
    });
  }
};

// A block owns a strip of columns in a slice of the rows. Its first threads each look after one column's bias and sum.
template <class Step>
struct InColumns {
  using Values = typename Step::Values;
  using S = typename Step::Access::Sum;
  static constexpr int kThreads = kBlockThreads, kBlocks = kLeastBlocks, kWidth = Step::Access::kWidth;

  Step step;
  Channels<S> channels;
  Index elements, width, whole_rows;
  Count size, strips;
  SmallCount across;  // threads in a row of the block
  int down, rounds;

  DEVICE void operator()(Index slice) const {
    const int thread = threadIdx.x, strip_width = across * kWidth;
    const Index strip = strips.peel(slice) * strip_width;
    int row = thread;
    const int place = across.peel(row) * kWidth;

    Index lap = strip + thread;
    const Index in_plane = size.peel(lap);
    const Index channel = channels.count.peel(lap);
    const bool has_column = thread < strip_width && strip + thread < lesser(width, elements);
    const Index partial = has_column ? slice * width + (lap * size + in_plane) * channels.count + channel : -1;
    S* const biases = shared<S>() + kThreads * kWidth;
    if (thread < strip_width) biases[thread] = channels.bias(channel);
    __syncthreads();
    const Values bias = read_values(biases + place);

    const Index first_row = slice * rounds * Step::kBatch * down + row, column = strip + place;
    const Index rows = whole_rows + (whole_rows * width + column < elements);
    const int left = row < down && column < width ? at_most(rows - first_row, kFar) : 0;
    Values sums{};
    take_steps(
        step, {first_row * width + column, down * width, left, down}, rounds, [&](int) { return bias; },
        [&](int, const Values& results) {
          UNROLLED(i, kWidth) sums[i] += results[i];
        });

    if (!Step::kSums || !channels.partials) return;
    store_tile(shared<S>() + thread * kWidth, sums);
    __syncthreads();
    if (partial < 0) return;
    S sum = 0;
    for (int other = 0; other < down; ++other) sum += shared<S>()[other * strip_width + thread];
    channels.partials[partial] = sum;
  }

  static DEVICE Values read_values(const S* tile) {
    if constexpr (kWidth == 1) {
      return {*tile};
    } else {
      return load_tile<kWidth>(tile);
    }
  }
};

// One pass over the elements. Each of `b` and `grad_b` is left out if it has no use for it.
template <class S>
class Pass {
 public:
  Pass(Launch& launch, const Inputs& inputs, const TensorArgument& b, const TensorArgument& grad_b)
      : launch_(launch),
        inputs_(inputs),
        planes_(inputs, b || grad_b),
        b_(scalars<S>(b)),
        grad_b_(scalars<S>(grad_b)) {}

  bool has_large_planes() const { return planes_.size >= kLeastPlane; }

  // make_step(cursor) gives the step, where cursor(tensor) is at that tensor's start.
  template <class MakeStep>
  void run(MakeStep make_step) const {
    const auto with_access = [&](auto access) {
      using V = decltype(access(b_));
      const auto step =
          make_step([&](const TensorArgument& tensor) { return Cursor<V>{access(scalars<S>(tensor)), bool(tensor)}; });
      if (has_large_planes()) return in_planes(step);
      in_columns(step);
    };
    if constexpr (sizeof(S) == 8) {
      with_access([](Scalars<S> each) { return each; });  // A warp's doubles are already two cache lines.
    } else {
      with_widest(scalars<S>(inputs_.x), planes_.elements, with_access);
    }
  }

 private:
  static constexpr Index kLeastPlane = 256;  // This is a batch of loads for the smallest team, in a half type.
  static constexpr int kMostAcross = 32;     // The other threads of a block go down, which saves partial sums.

  // As many as leave enough tasks, and cut `batches` evenly. There are `copies` tasks for each batch.
  int rounds_for(Index batches, double copies) const {
    return even_size(batches, at_most(Index(2 * batches * copies) / launch_.enough_tasks(), kMostRounds));
  }

  // Calls start(channels) to launch a kernel that writes this many rows of partial sums.
  template <class Start>
  void with_sums(Index rows, Start start) const {
    S* partials = grad_b_.data ? launch_.template workspace<S>(rows * planes_.channels) : nullptr;
    start(Channels<S>{planes_.channels, b_, partials});
    if (partials) finish_sums<S>(launch_, partials, rows, {grad_b_, planes_.channels});
  }

  template <class Step>
  void in_planes(const Step& step) const {
    const Index planes = planes_.elements / planes_.size;
    const Index threads = ceil_div(planes_.size, Step::kBatch * Step::Access::kWidth);
    const int team = power_of_two(threads, kBlockThreads);
    const int teams = kBlockThreads / team;
    const Index batches = ceil_div(round_up(planes_.size, kSignGroup), team * Step::kBatch * Step::Access::kWidth);
    const int rounds = rounds_for(batches, double(planes) / teams);
    InPlanes<Step> kernel{step, {}, planes_.elements, planes_.size, ceil_div(batches, rounds), team, teams, rounds};
    with_sums(planes / planes_.channels * kernel.pieces * kernel.rows_of_a_piece(), [&](const Channels<S>& channels) {
      kernel.channels = channels;
      launch_.blocks(kernel, ceil_div(planes * kernel.pieces, teams), team_scratch(kBlockThreads, 2) * sizeof(S));
    });
  }

  template <class Step>
  void in_columns(const Step& step) const {
    constexpr int kWidth = Step::Access::kWidth;
    const Index width = lesser(std::lcm(planes_.period(), kSignGroup), round_up(planes_.elements, kSignGroup));
    const int strip_width = int(round_up(even_size(width, kMostAcross * kWidth), kSignGroup));
    const int across = strip_width / kWidth, down = kBlockThreads / across;
    const Index strips = ceil_div(width, strip_width);
    const Index batches = ceil_div(planes_.elements, width * down * Step::kBatch);
    const int rounds = rounds_for(batches, double(strips));
    const Index slices = ceil_div(batches, rounds);
    with_sums(slices * lesser(width, planes_.elements) / planes_.channels, [&](const Channels<S>& channels) {
      const InColumns<Step> kernel{.step = step,
                                   .channels = channels,
                                   .elements = planes_.elements,
                                   .width = width,
                                   .whole_rows = planes_.elements / width,
                                   .size = planes_.size,
                                   .strips = strips,
                                   .across = across,
                                   .down = down,
                                   .rounds = rounds};
      launch_.blocks(kernel, slices * strips, (kBlockThreads * kWidth + strip_width) * sizeof(S));
    });
  }

  Launch& launch_;
  const Inputs& inputs_;
  const Planes planes_;
  const Scalars<S> b_, grad_b_;
};

// The signs are in the order of the output's memory, so every map must be too.
void choose_layouts(const ForwardArguments& arguments) { ask_for(layout_of_results(arguments), {arguments.x}); }

void choose_layouts(const BackwardArguments& arguments) {
  ask_for(layout_of_results(arguments), {arguments.x, arguments.grad_output});
}

template <class V>
SignCursor<V::kWidth> at_start(const TensorArgument& signs) {
  return {{static_cast<unsigned short*>(signs.data)}, bool(signs), 0};
}

template <class S>
void activate_smoothly(const Pass<S>& pass, const Inputs& inputs, const TensorArgument& grad,
                       const TensorArgument& output) {
  const int order = inputs.derivative + bool(grad);
  pass.run([&](auto cursor) {
    using V = decltype(cursor(output).at);
    return ActivateSmoothly<V>{cursor(inputs.x), cursor(grad), cursor(output), Smooth<S>(inputs), order};
  });
}

template <class S>
void times_slopes(const Pass<S>& pass, const Inputs& inputs, const TensorArgument& change, const TensorArgument& signs,
                  const TensorArgument& output) {
  pass.run([&](auto cursor) {
    using V = decltype(cursor(output).at);
    return TimesSlopes<V>{cursor(change), cursor(output), at_start<V>(signs), leaky_of<S>(inputs)};
  });
}

template <class S>
void activate(const Pass<S>& pass, const ForwardArguments& arguments) {
  pass.run([&](auto cursor) {
    using V = decltype(cursor(arguments.x).at);
    return Activate<V>{cursor(arguments.x), cursor(arguments.output), at_start<V>(arguments.signs),
                       leaky_of<S>(arguments)};
  });
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Pass<S> pass(launch, arguments, arguments.b, {});
  if (is_smooth(arguments)) {
    activate_smoothly(pass, arguments, {}, arguments.output);
  } else if (arguments.fixed_signs) {
    times_slopes(pass, arguments, arguments.x, arguments.fixed_signs, arguments.output);
  } else {
    activate(pass, arguments);
  }
  return pass.has_large_planes() ? "bias_act_planes" : "bias_act_columns";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Pass<S> pass(launch, arguments, is_smooth(arguments) ? arguments.b : TensorArgument{}, arguments.grad_b);
  if (is_smooth(arguments)) {
    activate_smoothly(pass, arguments, arguments.grad_output, arguments.grad_x);
  } else {
    const TensorArgument& signs = arguments.fixed_signs ? arguments.fixed_signs : arguments.signs;
    times_slopes(pass, arguments, arguments.grad_output, signs, arguments.grad_x);
  }
  return pass.has_large_planes() ? "bias_act_backward_planes" : "bias_act_backward_columns";
}

}  // namespace accelops::bias_act

ACCELOPS_ENTRY_POINTS(bias_act)
ACCELOPS_CHANNELS_LAST(bias_act)
