// Softmax splatting: the launches. `softsplat_sources.h` says which threads own which elements.
#include "sampler.h"
#include "softsplat_gradients.h"
#include "softsplat_sums.h"

namespace accelops::softsplat {

// The maps of features of one call have one layout. The flow and its gradient may each have either.
void choose_layouts(const ForwardArguments& arguments) {
  ask_for(layout_of_results(arguments), {arguments.input, arguments.output});
}

void choose_layouts(const BackwardArguments& arguments) {
  ask_for(layout_of_results(arguments), {arguments.input, arguments.grad_output, arguments.grad_input});
}

// Returns body(V{}) for the way in which kernels access the features: by quads if those are adjacent and aligned.
template <class S, class Body>
const char* with_access(const TensorArgument& input, Body body) {
  if constexpr (sizeof(S) == 8) {
    return body(Vectors<S, 1>{});
  } else {
    return with_element(input.dtype, [&](auto element) {
      using T = decltype(element);
      if (is_channels_last(input) && input.shape[1] % kQuad == 0) return body(Vectors<T, kQuad>{});
      return body(Vectors<T, 1>{});
    });
  }
}

// The launches of one call.
template <class V>
class Passes {
  using S = typename V::Sum;

 public:
  Passes(Launch& launch, const Inputs& arguments)
      : launch_(launch), input_(arguments.input), sources_(arguments), pixels_(input_.shape[0] * sources_.pixels) {}

  const char* forward(const TensorArgument& output) {
    const Index channels = input_.shape[1];
    if (takes_lists()) {
      make_lists(launch_.workspace<Index>(2 * pixels_));
      collect(channels, features(output), nullptr, nullptr);
      return "softsplat_lists";
    }
    Sums<S> sums(channels, sources_.weighting.divides);
    const Index count = pixels_ * (sums.depth + sums.rest_depth);
    sums.quads = launch_.workspace<S>(count);
    sums.rest = sums.quads + pixels_ * sums.depth;
    launch_.fill(sums.quads, 0, count * sizeof(S));
    // In NCHW, a warp's pixels must fill a sector of each plane. Narrow atomics take eight lanes to fill one.
    const int lanes = is_planar() && input_.element_bytes() == 2 ? 2 : 4;
    run(Splat<V>{by_pixel(channels, has_wide_atomics() ? lanes : 8), features(input_), sums});
    run(Divide<V>{by_pixel(channels, lanes), features(output), sums});
    return "softsplat_atomics";
  }

  const char* backward(const BackwardArguments& arguments) {
    const Index channels = input_.shape[1];
    const bool divides = sources_.weighting.divides;
    const bool needs_dots = arguments.grad_flow || arguments.grad_metric;
    const bool twice = divides && needs_dots;  // A second launch finishes those two gradients.
    const bool listed = divides && launch_.call.deterministic;
    const bool keeps_dots = twice && (listed || channels > kQuad);  // A quad is as quickly read again.

    // The workspace has four dots for each pixel, a plane of totals, a plane of their dots, and then the lists.
    const Index dot_count = keeps_dots ? 4 * pixels_ : 0;
    const Index plane_count = round_up((divides + twice) * pixels_, 2);
    const Index list_count = listed ? 2 * pixels_ * sizeof(Index) / sizeof(S) : 0;
    S* const dots = launch_.workspace<S>(dot_count + plane_count + list_count);
    S* const totals = dots + dot_count;
    S* const total_dots = totals + pixels_;
    if (listed) {
      make_lists(reinterpret_cast<Index*>(totals + plane_count));
      collect(0, {}, nullptr, totals);
    } else if (divides) {
      Sums<S> sums(/*channels=*/0, /*divides=*/true);
      sums.quads = sums.rest = totals;
      launch_.fill(totals, 0, plane_count * sizeof(S));
      run(Splat<V>{by_pixel(0, 1), features(input_), sums});
    }

    const int lanes = is_planar() ? 1 : 4;
    Differentiate<V> kernel{by_pixel(channels, lanes),
                            needs_dots ? features(input_) : V{},
                            features(arguments.grad_output),
                            features(arguments.grad_input),
                            arguments.grad_flow.data,
                            arguments.grad_metric.data,
                            Strides(arguments.grad_flow),
                            divides ? totals : nullptr,
                            twice && !listed ? total_dots : nullptr,
                            keeps_dots ? dots : nullptr,
                            /*finishes=*/needs_dots && !twice};
    run(kernel);
    if (twice) {
      if (listed) collect(0, {}, dots, total_dots);
      static_cast<ByPixel<S>&>(kernel) = by_pixel(keeps_dots ? 0 : channels, lanes);
      kernel.grad_input = {};
      kernel.total_dots = total_dots;
      kernel.finishes = true;
      run(kernel);
    }
    return listed ? "softsplat_backward_lists" : "softsplat_backward_gather";
  }

 private:
  static V features(const TensorArgument& tensor) { return {static_cast<typename V::Element*>(tensor.data)}; }
  bool is_planar() const { return !is_channels_last(input_); }
  bool takes_lists() const { return launch_.call.deterministic || launch_.chooses("listed_sources", false); }
  bool has_wide_atomics() const { return sizeof(S) == 4 && launch_.has_vector_atomics(); }

  // A pixel gets more lanes than these where the device would otherwise lack threads, as far as it has quads for them.
  ByPixel<S> by_pixel(Index channels, int lanes) const {
    constexpr Index kProcessorThreads = 1024;
    const Index wanted = greater(lanes, launch_.processors() * kProcessorThreads / pixels_);
    const int lane_bits = __builtin_ctz(power_of_two(lesser(wanted, channels / kQuad), ByPixel<S>::kMostLanes));
    ByPixel<S> base{sources_, Strides(input_), channels, lane_bits, ceil_div(sources_.width, ByPixel<S>::kColumns)};
    base.down = ceil_div(sources_.height, base.rows());
    return base;
  }

  template <class Kernel>
  void run(const Kernel& kernel) {
    launch_.blocks(kernel, input_.shape[0] * kernel.down * kernel.across);
  }

  void make_lists(Index* workspace) {
    const auto map = bilinear::map_of<Index>(input_.shape[0], sources_.pixels, 1, 1);
    lists_ = {workspace, workspace + pixels_};
    launch_.fill(lists_.heads, 0xff, pixels_ * sizeof(Index));
    launch_.threads(bilinear::Chain<Listed<S>>{{}, {sources_, map, sources_.width, sources_.height}, lists_, 1},
                    pixels_);
    if (launch_.call.deterministic) launch_.threads(bilinear::SortLists{{}, lists_}, pixels_);
  }

  void collect(Index channels, V output, const S* dots, S* totals) {
    const ByPixel<S> base = by_pixel(channels, is_planar() ? 1 : 4);
    run(Collect<V>{base, features(input_), output, lists_, sources_.width, dots, totals});
  }

  Launch& launch_;
  const TensorArgument& input_;
  const Sources<S> sources_;
  const Index pixels_;  // of the batch
  bilinear::Lists lists_{};
};

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const auto run = [&](auto access) { return Passes<decltype(access)>(launch, arguments).forward(arguments.output); };
  return with_access<S>(arguments.input, run);
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const auto run = [&](auto access) { return Passes<decltype(access)>(launch, arguments).backward(arguments); };
  return with_access<S>(arguments.input, run);
}

}  // namespace accelops::softsplat

ACCELOPS_ENTRY_POINTS(softsplat)
ACCELOPS_CHANNELS_LAST(softsplat)
