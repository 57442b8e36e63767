// upfirdn2d's entry points, and the kernel for all that `upfirdn2d_direct.h` does not serve.
//
// A task owns one tile of the output. It copies what that reads into its own memory, with zeros for the padding,
// resamples it there, and copies the result out. A large output whose rows are whole cache lines is instead written
// straight from the registers, past the caches.
//
// Channels are in the lanes for a channels-last tensor and for narrow maps, if they fill a vector. Otherwise pixels
// are.
#include "ops/upfirdn2d/arguments.h"
#include "upfirdn2d_direct.h"

namespace accelops::upfirdn2d {

using namespace fir;

constexpr Index kTilePixels = 8192;         // A tile then takes far longer than starting it, and stays in L2.
constexpr Index kMostColumns = 1100;        // Whole rows, up to StyleGAN's largest, are one run of memory.
constexpr Index kNarrow = 40;               // Rows up to this width waste more lanes than a transposition costs.
constexpr Index kInterleavedChannels = 64;  // Fewer cache lines of each pixel would be fetched too slowly.

template <class T, Lanes L>
class Worker {
 public:
  Worker(const Problem& problem, const Tiling& tiling)
      : problem_(problem),
        tiling_(tiling),
        source_(memory_for(most_reach(problem.resampling, tiling.size))),
        resampler_(problem.resampling, L, tiling.size, source_.pitch, stream_pitch()),
        target_(memory_for(resampler_.streams() ? Size{} : tiling.size)) {}
  ~Worker() { finish_streaming(); }

  void operator()(Index task) {
    const auto& [source, target, resampling] = problem_;
    const Patch tile = tiling_.tile(task), reach = resampling.reach(tile);
    source_.read(source, reach);
    traffic_.start_tile({source, resampling.reach(tiling_.tile(task + 1))}, {target, tile}, resampler_.streams());
    for (Index i = 0; i < sheets(tile.channels); ++i) {
      const Sheet<T> from{source_.sheet(i), source_.pitch, reach.ys.begin, reach.xs.begin};
      resampler_.run(from, target_sheet(tile, i), tile.ys, tile.xs, traffic_);
    }
    if (!resampler_.streams()) target_.write(target, tile);
  }

 private:
  using Memory = std::conditional_t<L == Lanes::pixels, Planes<T>, Canvas<T>>;

  static Index sheets(Index channels) { return ceil_div(channels, depth_of<T>(L)); }
  Memory memory_for(Size size) const { return Memory(size.rows, size.columns, sheets(tiling_.channels)); }

  Index stream_pitch() const {
    const Tensor& target = problem_.target;
    const bool whole = target.shape[3] % Planes<T>::kSpill == 0 && tiling_.size.columns % Planes<T>::kSpill == 0;
    const bool planar = L == Lanes::pixels && target.holds<T>() && target.strides[3] == 1;
    return planar && whole && problem_.may_stream() ? target.strides[2] : 0;
  }

  Sheet<T> target_sheet(const Patch& tile, Index i) const {
    const Tensor& target = problem_.target;
    if (!resampler_.streams()) return {target_.sheet(i), target_.pitch, tile.ys.begin, tile.xs.begin};
    return {static_cast<T*>(target.data) + target.at(tile.n, tile.channel + i), target.strides[2], 0, 0};
  }

  const Problem& problem_;
  const Tiling& tiling_;
  Memory source_;
  Resampler<T> resampler_;
  Memory target_;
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

enum Variant { kDirect, kChannels, kPixels };

template <class T>
Variant resample(Launch& launch, const Problem& problem) {
  const auto& [source, target, resampling] = problem;
  launch.expect_work(target.elements() * std::max(resampling.multiply_adds(), 4.0));
  if (Direct<T>::serves(problem)) {
    Direct<T>::run(launch, problem);
    return kDirect;
  }
  const Size map{std::max(source.shape[2], target.shape[2]), std::max(source.shape[3], target.shape[3])};
  const Index channels = target.shape[1];
  const bool interleaved = is_interleaved(source) || is_interleaved(target);
  // A block of sums for each phase; and more for a separable filter, whose first pass repeats the rows that tiles
  // share.
  const Index rows = (resampling.separable ? 4 : 1) * kSums * resampling.y.period();
  if (channels >= kLanes<T> && interleaved) {
    run_tiles<T, Lanes::channels>(launch, problem, kInterleavedChannels, {rows, 2 * kSums * resampling.x.period()});
    return kChannels;
  }
  if (channels >= kLanes<T> && map.columns <= kNarrow) {
    run_tiles<T, Lanes::channels>(launch, problem, 2 * kLanes<T>, {kNarrow, kNarrow});
    return kChannels;
  }
  const Index planes = interleaved ? channels : std::max<Index>(kTilePixels / map.pixels(), 1);
  run_tiles<T, Lanes::pixels>(launch, problem, planes, {std::max(rows, kTilePixels / source.shape[3]), kMostColumns});
  return kPixels;
}

Resampling resampling_of(const Inputs& inputs) {
  const auto [left, right, top, bottom] = inputs.padding;
  return Resampling::of(inputs.f, inputs.up, inputs.down, {left, top}, inputs.flip_filter, inputs.gain);
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem problem{arguments.x, arguments.output, resampling_of(arguments)};
  constexpr const char* kNames[] = {"upfirdn2d_direct", "upfirdn2d_channels", "upfirdn2d_pixels"};
  return kNames[resample<T>(launch, problem)];
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem problem{arguments.grad_output, arguments.grad_x, resampling_of(arguments).transposed()};
  constexpr const char* kNames[] = {"upfirdn2d_backward_direct", "upfirdn2d_backward_channels",
                                    "upfirdn2d_backward_pixels"};
  return kNames[resample<T>(launch, problem)];
}

}  // namespace accelops::upfirdn2d

ACCELOPS_ENTRY_POINTS(upfirdn2d)
