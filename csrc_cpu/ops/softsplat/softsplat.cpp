// Softmax splatting, with channels in the lanes.
//
// Forward, a task owns a slab of the channels of one tile of targets: see `softsplat_tiles.h`.
//
// Backward, a task owns runs of sources, which gather from a channels-last gradient. A mode that divides first splats
// the totals again. The flow and the metric also change those totals, whose gradient is a second splat of one plane.
#include "softsplat_tiles.h"

namespace accelops::softsplat {
namespace {

template <class T>
class Backward {
 public:
  Backward(Launch& launch, const Problem<T>& problem, const BackwardArguments& arguments)
      : launch_(launch),
        problem_(problem),
        grad_input_(arguments.grad_input),
        grad_flow_(arguments.grad_flow),
        grad_metric_(arguments.grad_metric),
        grad_(arguments.grad_output) {}

  // It returns whether the output's gradient was read in place.
  bool run() {
    const Weighting<T> weighting = problem_.weighting;
    const bool direct = grad_.holds<T>() && depth_ == problem_.channels && (grad_.strides[1] == 1 || depth_ == 1);
    const bool through_totals = weighting.divides && moves();
    Bins<T> bins(launch_, problem_, 1, 1);
    const Index pixels = problem_.batch * problem_.height * problem_.width;
    const Index planes = !direct * depth_ + 5 * through_totals + weighting.divides;
    const Index bin_count = weighting.divides * ceil_div(bins.words() * sizeof(int32_t), sizeof(T));
    T* free = launch_.workspace<T>(planes * pixels + bin_count);
    const auto take = [&](Index count) { return count ? std::exchange(free, free + count * pixels) : nullptr; };
    T* const staged = take(!direct * depth_);
    dots_ = take(4 * through_totals);
    means_ = take(through_totals);
    divisors_ = take(weighting.divides);

    if (weighting.divides) {
      bins.fill(launch_, reinterpret_cast<int32_t*>(free));
      splat_plane(bins, nullptr, [&](Index place, T total) {
        divisors_[place] = weighting.divisor(total);
        if (through_totals) means_[place] = total;
      });
    }
    if (staged) stage(staged);
    launch_.parallel_runs(problem_.batch * problem_.runs, [&] {
      return [&, values = Buffer<T>(lesser(kRun, problem_.width) * depth_)](Index index) {
        gather(problem_.run(index), problem_.run(index + 1), values);
      };
    });
    if (!through_totals) return direct;

    splat_plane(bins, dots_, [&](Index place, T dot) {
      means_[place] = weighting.times_slope(means_[place], dot / divisors_[place]);
    });
    each_run([&](const Run& run, const Run&) {
      alignas(kCacheLine) T dots[4 * kRun] = {};
      std::copy_n(dots_ + 4 * problem_.place(run), 4 * run.xs.size(), dots);
      differentiate(run, dots);
    });
    return direct;
  }

 private:
  bool moves() const { return grad_flow_ || grad_metric_; }
  Range channels() const { return {0, problem_.channels}; }

  Map<const T> map_at(const void* data, Index row_stride, Index pixel_stride) const {
    return {static_cast<const T*>(data), row_stride, pixel_stride, {0, problem_.height}, {0, problem_.width}};
  }

  // Calls body(run, the next one).
  template <class F>
  void each_run(F body) {
    launch_.parallel_runs(problem_.batch * problem_.runs,
                          [&] { return [&](Index index) { body(problem_.run(index), problem_.run(index + 1)); }; });
  }

  template <class F>
  void splat_plane(const Bins<T>& bins, const T* dots, F body) {
    launch_.parallel(bins.tiles(), [&] {
      return [&, canvases = Canvases<T>(bins, 0)](Index tile) mutable {
        canvases.splat(tile, {}, dots);
        canvases.each_total(body);
      };
    });
  }

  void read_padded(const Run& run, const Tensor& tensor, T* pixels) const {
    if (depth_ > problem_.channels) std::fill_n(pixels, run.xs.size() * depth_, 0);
    run.read(tensor, channels(), pixels, depth_);
  }

  // Replaces the output's gradient with a dense channels-last copy.
  void stage(T* staged) {
    each_run([&](const Run& run, const Run& next) {
      next.prefetch(grad_, channels());
      read_padded(run, grad_, staged + problem_.place(run) * depth_);
    });
    grad_.data = staged;
    grad_.dtype = kDtype<T>;
    grad_.strides[0] = problem_.height * problem_.width * depth_;
    grad_.strides[2] = problem_.width * depth_;
    grad_.strides[3] = depth_;
  }

  // values[tap * TapStride + corner * CornerStride] = the sample's plane at that corner.
  template <int TapStride, int CornerStride>
  ACCELOPS_INLINE void read_corners(const T* plane, Index n, const Taps<T>& taps, Index count, T* values) const {
    const Corners<const T> corners(map_at(plane + problem_.place({n, 0, {}}), problem_.width, 1), 0);
    for (Index tap = 0; tap < count; ++tap) {
      corners.template each<false>(taps, tap, 0, [&](int corner, auto pixel) ACCELOPS_LAMBDA {
        values[tap * TapStride + corner * CornerStride] = *pixel(0);
      });
    }
  }

  ACCELOPS_INLINE void divide_weights(const Run& run, const Taps<T>& taps) const {
    const Index count = round_up(run.xs.size(), kLanes<T>);
    alignas(kCacheLine) T divisors[4 * kRun];
    read_corners<1, kRun>(divisors_, run.n, taps, count, divisors);
    for (Index first = 0; first < count; first += kLanes<T>) {
      for (Index i = first; i < 4 * kRun; i += kRun)
        store(taps.weights + i, load(taps.weights + i) / load(divisors + i));
    }
  }

  // Takes the run's dots and the input's gradient, which replaces the input in `values`.
  void gather(const Run& run, const Run& next, T* values) const {
    const Index count = run.xs.size(), depth = depth_;
    const bool has_dots = moves(), has_sums = bool(grad_input_);
    const Map<const T> map = map_at(grad_.address(grad_.at(run.n)), grad_.strides[2], grad_.strides[3]);
    const Map<const T> plane = map_at(nullptr, problem_.width, 1);
    RunTaps<T> taps;
    each_vector(problem_, run,
                [&](Index first, const Placed<T>& placed) ACCELOPS_LAMBDA { taps.set(first, placed, map, plane); });
    if (divisors_ && has_sums) divide_weights(run, taps.in_plane());

    Lookahead lookahead;
    lookahead.restart(ceil_div(count, kPrefetchTaps));
    if (has_dots) {
      read_padded(run, problem_.input, values);
      lookahead.add(problem_.input, next.pixels_of(problem_.input, channels()));
    }
    alignas(kCacheLine) T dots[4 * kRun] = {};
    const Taps<T> in_map = taps.in_map();
    each_width<Channels, T, 4>(depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      const Corners<const T> corners(map, channel);
      for (Index tap = 0; tap < count; ++tap) {
        if (tap % kPrefetchTaps == 0) lookahead.step();
        T* const own = values + tap * depth + channel;
        if (has_dots) width.dot(map, channel, in_map, {tap, tap + 1}, own, dots);
        if (!has_sums) continue;
        with_guard(in_map, tap,
                   [&](auto guarded) ACCELOPS_LAMBDA { width.template sample<guarded>(corners, in_map, tap, own); });
      }
    });
    if (has_sums) run.write(grad_input_, channels(), values, depth);
    if (dots_) {
      std::copy_n(dots, 4 * count, dots_ + 4 * problem_.place(run));
    } else if (has_dots) {
      differentiate(run, dots);
    }
  }

  // Turns a vector of sources' dots into the gradients of their corners' weights, in a mode that divides.
  ACCELOPS_INLINE void normalise(Index n, const Placed<T>& placed, T* dots) const {
    constexpr int kN = kLanes<T>;
    Index cells[kN];
    const Taps<T> taps{cells, nullptr, nullptr, 0};
    taps.place(0, placed.ys, placed.xs, map_at(nullptr, problem_.width, 1));
    alignas(kCacheLine) T divisors[4 * kN], means[4 * kN];
    read_corners<4, 1>(divisors_, n, taps, kN, divisors);
    read_corners<4, 1>(means_, n, taps, kN, means);
    for (Index i = 0; i < 4 * kN; i += kN) store(dots + i, (load(dots + i) - load(means + i)) / load(divisors + i));
  }

  // Writes the gradients of a run's flow and metric. It changes `dots`.
  ACCELOPS_NOINLINE void differentiate(const Run& run, T* dots) const {
    alignas(kCacheLine) T by_flow[2 * kRun], by_metric[kRun];
    each_vector(problem_, run, [&](Index first, const Placed<T>& placed) ACCELOPS_LAMBDA {
      if (divisors_) normalise(run.n, placed, dots + 4 * first);
      const auto by = bilinear::tap_gradients<T>(dots + 4 * first, placed.ys, placed.xs, placed.importance);
      const Vec<T> slope = problem_.weighting.exponential ? keep(placed.lands(), placed.importance) : Vec<T>{} + 1;
      store(by_flow + first, by.x);
      store(by_flow + kRun + first, by.y);
      store(by_metric + first, by.mask * slope);
    });
    if (grad_flow_) grad_flow_.write(run.planes_of(grad_flow_, {0, 2}), by_flow, kRun);
    if (grad_metric_) grad_metric_.write(run.planes_of(grad_metric_, {0, 1}), by_metric, kRun);
  }

  Launch& launch_;
  const Problem<T>& problem_;
  const Tensor grad_input_, grad_flow_, grad_metric_;
  Tensor grad_;  // of the output; once it is staged, of T and with `depth_` adjacent channels
  // The channels are padded with zeros to a multiple of four, where the flow's size leaves room for that.
  const Index depth_ = problem_.channels % 4 == 1 ? problem_.channels : round_up(problem_.channels, 4);

  // These planes of workspace are null where the call needs none.
  T* divisors_ = nullptr;
  T* means_ = nullptr;  // of the dots, times the divisor's slope; until those are known, the totals
  T* dots_ = nullptr;   // of each source's channels with the gradient at its four corners
};

}  // namespace

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem<T> problem(arguments);
  const Tensor output = arguments.output;
  launch.expect_work(16.0 * output.elements());
  // Each plane is a stream of its own from memory, and a channels-last pixel is best read whole.
  const Index most = problem.input.strides[1] == 1 ? 128 : 32;
  const Index slab = lesser(round_up(even_size(problem.channels, most), kLanes<T>), problem.channels);
  const Index slabs = ceil_div(problem.channels, slab), depth = depth_for<T>(slab);
  Bins<T> bins(launch, problem, depth, slabs);
  bins.fill(launch, launch.workspace<int32_t>(bins.words()));
  launch.parallel(bins.tiles() * slabs, [&] {
    return [&, canvases = Canvases<T>(bins, depth)](Index task) mutable {
      const Index tile = peel(task, bins.tiles());
      canvases.splat(tile, next_piece(task, problem.channels, slab));
      canvases.write(output);
    };
  });
  return "softsplat_tiles";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem<T> problem(arguments);
  launch.expect_work(32.0 * problem.input.elements());
  const bool direct = Backward<T>(launch, problem, arguments).run();
  return direct ? "softsplat_backward_direct" : "softsplat_backward_staged";
}

}  // namespace accelops::softsplat

ACCELOPS_ENTRY_POINTS(softsplat)
