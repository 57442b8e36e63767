// A task owns one tile of the output, and the signs of the fine pixels where that tile's windows start. Pixels are in
// the lanes.
//
// The fine map is made a narrow panel at a time. While a panel is in the cache it is activated, and a separable filter
// goes down its columns. The horizontal pass, or a filter that is not separable, then takes the whole tile.
//
// Backward is the same pass with both resamplings transposed and exchanged, and the activation's derivative between
// them. Each tile notes its sums for the bias's gradient, and these are then added in order.
#include "activation.h"

namespace accelops::filtered_lrelu {

using namespace fir;

// Neighbouring tiles repeat a few percent of each other's work at this size, and what a thread holds stays in L2.
constexpr Index kFineRows = 160, kMostColumns = 320;
// A channels-last tile has a cache line of each pixel, and so must have fewer pixels.
constexpr Index kInterleavedChannels = 16;
constexpr Size kInterleavedTile{48, 64};

// Any of the tensors but the source may be absent. The target then still has its shape.
struct Problem {
  const Inputs& inputs;
  Tensor source, target;
  Resampling up, down;
  Tensor given_signs = inputs.fixed_signs, new_signs = TensorArgument{}, bias = TensorArgument{};
};

// The most fine pixels that a tile needs or owns. Its columns start on a group of signs.
Size fine_size(const Resampling& down, Size tile) {
  const Size reach = most_reach(down, tile);
  return {std::max(reach.rows, tile.rows * down.y.down),
          std::max(reach.columns, tile.columns * down.x.down) + kSignGroup};
}

template <class T>
class Worker {
 public:
  // `totals` has room for the sum of each channel of each tile, or is null.
  Worker(const Problem& problem, const Tiling& tiling, T* totals)
      : problem_(problem),
        tiling_(tiling),
        totals_(totals),
        separable_(problem.down.separable),
        fine_size_(fine_size(problem.down, tiling.size)),
        panel_size_{fine_size_.rows, kPanelColumns},
        source_(planes(most_reach(problem.up, fine_size_), tiling.channels)),
        panel_(planes(panel_size_, separable_)),
        middle_(planes({separable_ ? tiling.size.rows : fine_size_.rows, fine_size_.columns}, 1)),
        target_(planes(tiling.size, tiling.channels)),
        bias_(tiling.channels),
        up_(problem.up, Lanes::pixels, panel_size_, source_.pitch),
        activation_(problem.inputs, fine_size_.rows),
        last_(separable_ ? problem.down.horizontal() : problem.down, Lanes::pixels, tiling.size, middle_.pitch) {
    if (separable_) vertical_.emplace(problem.down.vertical(), Lanes::pixels, tiling.size, panel_.pitch);
  }

  void operator()(Index task) {
    const Tensor &bias = problem_.bias, &target = problem_.target;
    const Patch tile = tiling_.tile(task), fine = fine_of(tile), reach = problem_.up.reach(fine);
    if (bias) bias.read({bias.at(tile.channel), 1, 0, tile.channels, bias.strides[0]}, &bias_[0], 0);
    traffic_.start_tile({problem_.source, problem_.up.reach(fine_of(tiling_.tile(task + 1)))}, {target, tile});
    source_.read(problem_.source, reach);
    for (Index c = 0; c < tile.channels; ++c) {
      if (bias) source_.add(c, bias_[c]);
      Patch plane = tile;
      plane.channel += c;
      filter({source_.sheet(c), source_.pitch, reach.ys.begin, reach.xs.begin}, fine, plane, target_.sheet(c));
      if (totals_) totals_[tiling_.rank_of(tile) * target.shape[1] + plane.channel] = sum(target_.sheet(c), tile);
    }
    if (target) target_.write(target, tile);
  }

 private:
  // A row of a panel is then one block of the upsampling's sums.
  static constexpr Index kPanelColumns = kSums * kSignRun<T>;

  static Planes<T> planes(Size size, Index channels) { return Planes<T>(size.rows, size.columns, channels); }
  static Index group_start(Index x) { return x & -kSignGroup; }

  // A filter that is shorter than its step skips pixels, but they have signs too.
  Patch fine_of(const Patch& tile) const {
    Patch fine = problem_.down.reach(tile);
    fine.xs.begin = group_start(fine.xs.begin);
    if (problem_.new_signs) {
      const Patch owned = owned_by(tile);
      fine.ys.end = std::max(fine.ys.end, owned.ys.end);
      fine.xs.end = std::max(fine.xs.end, owned.xs.end);
    }
    return fine;
  }

  Patch owned_by(const Patch& tile) const {
    const Index down = problem_.inputs.down;
    Patch owned = problem_.down.reach(tile);
    if (tile.ys.end < problem_.target.shape[2]) owned.ys.end = tile.ys.end * down;
    if (tile.xs.end < problem_.target.shape[3]) owned.xs.end = group_start(tile.xs.end * down);
    return owned;
  }

  // One plane of a tile.
  void filter(const Sheet<T>& source, const Patch& fine, const Patch& plane, T* target) {
    const Sheet<T> middle{middle_.sheet(0), middle_.pitch, separable_ ? plane.ys.begin : fine.ys.begin, fine.xs.begin};
    each_piece(fine.xs, panel_size_.columns, [&](Range xs) {
      const Sheet<T> panel = separable_ ? Sheet<T>{panel_.sheet(0), panel_.pitch, fine.ys.begin, xs.begin} : middle;
      up_.run(source, panel, fine.ys, xs, traffic_);
      if (problem_.given_signs) {
        activation_.apply_derivative(panel, fine.ys, xs, problem_.given_signs, plane);
      } else if (problem_.new_signs) {
        activation_.apply_and_note(panel, fine.ys, xs, problem_.new_signs, owned_by(plane));
      } else {
        activation_.apply(panel, fine.ys, xs);
      }
      if (separable_) vertical_->run(panel, middle, plane.ys, xs, traffic_);
    });
    last_.run(middle, {target, target_.pitch, plane.ys.begin, plane.xs.begin}, plane.ys, plane.xs, traffic_);
  }

  T sum(const T* sheet, const Patch& tile) const {
    double total = 0;
    for (Index x = 0; x < tile.xs.size(); x += kLanes<T>) {
      Vec<T> sums[4] = {};
      Index y = 0;
      const auto add_row = [&](int i) ACCELOPS_LAMBDA { sums[i] += load(sheet + y++ * target_.pitch + x); };
      while (y + 4 <= tile.ys.size()) unroll<4>(add_row);
      while (y < tile.ys.size()) add_row(0);
      const Vec<T> columns = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      for (int i = 0; i < at_most(tile.xs.size() - x, kLanes<T>); ++i) total += columns[i];
    }
    return T(total);
  }

  const Problem& problem_;
  const Tiling& tiling_;
  T* const totals_;
  const bool separable_;
  const Size fine_size_, panel_size_;
  Planes<T> source_, panel_, middle_, target_;
  Buffer<T> bias_;
  Resampler<T> up_;
  Activation<T> activation_;
  std::optional<Pass<T>> vertical_;
  Pass<T> last_;
  Traffic traffic_;
};

Tiling tiling_for(Launch& launch, const Problem& problem) {
  const Tensor &source = problem.source, &target = problem.target;
  const Index down = problem.down.y.down;
  const double fine_work = (problem.up.multiply_adds() + 4) * down * down;
  launch.expect_work(target.elements() * (fine_work + problem.down.multiply_adds()));
  const auto held = [&](Size size) {
    const Size fine = fine_size(problem.down, size);
    return fine.pixels() + most_reach(problem.up, fine).pixels();
  };
  const bool interleaved = is_interleaved(source) || is_interleaved(target);
  if (interleaved) return Tiling(launch, target, kInterleavedChannels, kInterleavedTile, held);
  return Tiling(launch, target, 1, {std::max<Index>(kFineRows / down, kSums), kMostColumns}, held);
}

Resampling upsampling(const Inputs& inputs) {
  const Index up = inputs.up;
  return Resampling::of(inputs.fu, {up, up}, {1, 1}, {inputs.padding[0], inputs.padding[2]}, inputs.flip_filter,
                        up * up);
}

Resampling downsampling(const Inputs& inputs) {
  return Resampling::of(inputs.fd, {1, 1}, {inputs.down, inputs.down}, {0, 0}, inputs.flip_filter, 1);
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  Problem problem{arguments, arguments.x, arguments.output, upsampling(arguments), downsampling(arguments)};
  problem.bias = arguments.b;
  problem.new_signs = arguments.signs;
  const Tiling tiling = tiling_for(launch, problem);
  launch.parallel(tiling.tasks(), [&] { return Worker<T>(problem, tiling, nullptr); });
  return "filtered_lrelu_fused";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const TensorArgument target = arguments.grad_x ? arguments.grad_x : TensorArgument{arguments.x, nullptr};
  const Resampling up = downsampling(arguments).transposed(), down = upsampling(arguments).transposed();
  Problem problem{arguments, arguments.grad_output, target, up, down};
  if (!problem.given_signs) problem.given_signs = arguments.signs;
  const Tiling tiling = tiling_for(launch, problem);
  const Index channels = target.shape[1], tiles = target.shape[0] * tiling.per_plane();
  T* const totals = arguments.grad_b ? launch.workspace<T>(tiles * channels) : nullptr;
  launch.parallel(tiling.tasks(), [&] { return Worker<T>(problem, tiling, totals); });
  if (totals) {
    std::vector<double> sums(channels);
    for (Index tile = 0; tile < tiles; ++tile) {
      for (Index c = 0; c < channels; ++c) sums[c] += totals[tile * channels + c];
    }
    std::copy(sums.begin(), sums.end(), totals);
    Tensor(arguments.grad_b).write({0, 1, 0, channels, 1}, totals, channels);
  }
  return "filtered_lrelu_backward_fused";
}

}  // namespace accelops::filtered_lrelu

ACCELOPS_ENTRY_POINTS(filtered_lrelu)
