// A task owns one tile of the output. It copies what that reads into its own memory, with zeros for the padding,
// resamples it there, and copies the result out. Backward is the same with the transposed geometry.
//
// Channels are in the lanes where that fills them better, and where a channels-last tensor has them side by side.
#include "ops/upfirdn2d/arguments.h"
#include "polyphase.h"

namespace accelops::upfirdn2d {

using namespace fir;

struct Problem {
  Tensor source, target;
  Resampling resampling;
};

template <class T, Lanes L>
class Worker {
 public:
  Worker(const Problem& problem, const Tiling& tiling)
      : problem_(problem),
        tiling_(tiling),
        source_(store_for(most_reach(problem.resampling, tiling.size))),
        target_(store_for(tiling.size)),
        resampler_(problem.resampling, L, tiling.size, source_.pitch) {}

  void operator()(Index task) {
    const Patch tile = tiling_.tile(task), reach = problem_.resampling.reach(tile);
    source_.read(problem_.source, reach);
    traffic_.start({problem_.source, problem_.resampling.reach(tiling_.tile(task + 1))}, {problem_.target, tile});
    for (Index i = 0; i < sheets(tile.channels); ++i) {
      const Sheet<T> source{source_.sheet(i), source_.pitch, reach.ys.begin, reach.xs.begin};
      const Sheet<T> target{target_.sheet(i), target_.pitch, tile.ys.begin, tile.xs.begin};
      resampler_.run(source, target, tile.ys, tile.xs, traffic_);
    }
    target_.write(problem_.target, tile);
  }

 private:
  using Store = std::conditional_t<L == Lanes::pixels, Planes<T>, Canvas<T>>;

  static Index sheets(Index channels) { return ceil_div(channels, depth_of<T>(L)); }
  Store store_for(Size size) const { return Store(size.rows, size.columns, sheets(tiling_.channels)); }

  const Problem& problem_;
  const Tiling& tiling_;
  Store source_, target_;
  Resampler<T> resampler_;
  Traffic traffic_;
};

template <class T, Lanes L>
void run_tiles(Launch& launch, const Problem& problem, Index channels, Size wanted) {
  const auto held = [&](Size size) {
    const Size reach = most_reach(problem.resampling, size);
    return std::max(size.rows, reach.rows) * std::max(size.columns, reach.columns);
  };
  const Tiling tiling(launch, problem.target, channels, wanted, held);
  launch.parallel(tiling.tasks(), [&] { return Worker<T, L>(problem, tiling); });
}

template <class T>
Lanes resample(Launch& launch, const Problem& problem) {
  const Tensor &source = problem.source, &target = problem.target;
  const Resampling& resampling = problem.resampling;
  launch.expect_work(target.elements() * std::max(resampling.multiply_adds(), 4.0));
  const Index channels = target.shape[1], width = std::min(source.shape[3], target.shape[3]);
  const bool interleaved = channels > 1 && (source.strides[1] == 1 || target.strides[1] == 1);
  const Index rows = (resampling.separable() ? 32 : 8) * resampling.y.period();
  if (channels >= kLanes<T> && (interleaved || width < 2 * kLanes<T>)) {
    run_tiles<T, Lanes::channels>(launch, problem, 64, {rows, 32});
    return Lanes::channels;
  }
  const Index pixels = target.shape[2] * target.shape[3];
  run_tiles<T, Lanes::pixels>(launch, problem, interleaved ? channels : std::max<Index>(4096 / pixels, 1),
                              {std::max(rows, 4096 / target.shape[3]), 1100});
  return Lanes::pixels;
}

Resampling resampling_of(const Inputs& inputs) {
  return Resampling::of(inputs.f, inputs.up, inputs.down, {inputs.padding[0], inputs.padding[2]}, inputs.flip_filter,
                        inputs.gain);
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Lanes lanes = resample<T>(launch, {arguments.x, arguments.output, resampling_of(arguments)});
  return lanes == Lanes::pixels ? "upfirdn2d_pixels" : "upfirdn2d_channels";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Lanes lanes =
      resample<T>(launch, {arguments.grad_output, arguments.grad_x, resampling_of(arguments).transposed()});
  return lanes == Lanes::pixels ? "upfirdn2d_backward_pixels" : "upfirdn2d_backward_channels";
}

}  // namespace accelops::upfirdn2d

ACCELOPS_ENTRY_POINTS(upfirdn2d)
