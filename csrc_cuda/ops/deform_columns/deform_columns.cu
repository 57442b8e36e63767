// Launching the kernels for the columns of a deformable convolution.
#include "deform_columns_patches.h"
#include "ops/deform_columns/arguments.h"
#include "sampler.h"

namespace accelops::deform_columns {

constexpr int kListLanes = 32;    // The more lanes a list has, the fewer wait for a longer one.
constexpr int kBlocksToFill = 8;  // of a multiprocessor

template <class I>
static Axis<I> axis_of(const Inputs& arguments, int axis) {
  const Index outputs = arguments.offset.shape[2 + axis];
  const int stride = outputs > 1 ? int(arguments.stride[axis]) : 1;
  const int dilation = arguments.kernel_size[axis] > 1 ? int(arguments.dilation[axis]) : 1;
  return {outputs, int(arguments.origin[axis]), stride, dilation};
}

template <class I>
static bilinear::Map<I> map_of(const Inputs& arguments) {
  const Index* shape = arguments.input.shape;
  return bilinear::map_of<I>(shape[0] * shape[1], shape[2] * shape[3], 1, shape[4]);
}

template <class S, class I>
static Sites<S, I> sites_of(const Inputs& arguments) {
  const Index taps = arguments.kernel_size[0] * arguments.kernel_size[1];
  if (taps > 1 << 30) throw Failure{"weight has more than 2^30 taps; use a smaller kernel"};
  const Index* shape = arguments.offset.shape;
  const bool planar = is_contiguous(arguments.offset);
  Sites<S, I> sites{};
  sites.map = map_of<I>(arguments);
  sites.height = int(arguments.input.shape[2]);
  sites.width = int(arguments.input.shape[3]);
  sites.y = axis_of<I>(arguments, 0);
  sites.x = axis_of<I>(arguments, 1);
  sites.groups = arguments.input.shape[1];
  sites.kernel_taps = taps;
  sites.kernel_width = arguments.kernel_size[1];
  sites.open_border = arguments.open_border;
  sites.tensors.offset = scalars<S>(arguments.offset);
  sites.tensors.mask = scalars<S>(arguments.mask);
  sites.pixel_stride = I(planar ? 1 : shape[1] / 2);
  sites.tap_stride = I(planar ? shape[2] * shape[3] : 1);
  return sites;
}

// The patches of a call, and their number.
template <class V, class I>
struct Work {
  Patches<V, I> patches;
  Index tasks;
};

template <class I, class V>
static Work<V, I> work_of(const Launch& launch, const Inputs& arguments, V input, V columns) {
  const auto sites = sites_of<typename V::Sum, I>(arguments);
  const Index across = ceil_div(sites.x.outputs, kPatchWidth);
  const Index down = ceil_div(sites.y.outputs, kPatchHeight);
  const Index patches = sites.map.batch * down * across;
  const int lanes = power_of_two(sites.map.depth / V::kWidth, kTapLanes);
  // A small map of many channels has too few patches to fill the device, so a block takes fewer taps.
  Index run = even_size(sites.kernel_taps, kPatchTaps);
  const auto runs = [&] { return ceil_div(sites.kernel_taps, run); };
  while (run > 1 && lanes == kTapLanes && patches * runs() < kBlocksToFill * launch.processors()) {
    run = ceil_div(run, 3);
  }
  return {{sites, input, columns, run, runs(), across, down, lanes}, patches * runs()};
}

// Calls body(work): with vectors and 32-bit indices where they fit, and then returns true.
template <class S, class Body>
static bool with_work(const Launch& launch, const Inputs& arguments, const TensorArgument& columns, Body body) {
  const bilinear::Map<Index> map = map_of<Index>(arguments);
  const bool is_small = bilinear::has_small_indices(map, columns, arguments.offset);
  const bilinear::Features<S> features{map, scalars<S>(arguments.input), scalars<S>(columns), is_small};
  const auto on_path = [&](auto path) {
    using I = typename decltype(path)::I;
    body(work_of<I>(launch, arguments, path.features(features.input), path.features(features.output)));
  };
  if constexpr (sizeof(S) == 4) {
    if (features.samples_vectors()) {
      with_element(columns.dtype, [&](auto element) { on_path(TunedFor<decltype(element)>{}); });
      return true;
    }
  }
  on_path(bilinear::General<S>{});
  return false;
}

template <class V, class I>
static void sample(Launch& launch, const Work<V, I>& work) {
  launch.blocks(PatchColumns<V, I>{work.patches}, work.tasks, PatchColumns<V, I>::kBytes);
}

template <class V, class I>
static void differentiate(Launch& launch, const BackwardArguments& arguments, Work<V, I> work, typename V::Sum* sums) {
  auto& sites = work.patches.sites;
  sites.tensors.grad_offset = arguments.grad_offset.data;
  sites.tensors.grad_mask = arguments.grad_mask.data;
  const Index parts = ceil_div(sites.height, CornerLists::kRows) * ceil_div(sites.width, CornerLists::kColumns);
  const int list_lanes = power_of_two(sites.map.depth / V::kWidth, kListLanes);
  const unsigned same_pixel = parts <= CornerLists::kMostParts ? CornerLists::kEntries : 0;
  using Kernel = PatchGradients<V, I>;
  launch.blocks(Kernel{work.patches, sums, list_lanes, same_pixel}, work.tasks, Kernel::kBytes);
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const bool vectors = with_work<S>(launch, arguments, arguments.output, [&](auto work) { sample(launch, work); });
  return vectors ? "deform_columns_vectors" : "deform_columns_scalars";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Sites<S, Index> sites = sites_of<S, Index>(arguments);
  const Scalars<S> grad_input = scalars<S>(arguments.grad_input);
  void* const workspace =
      launch.workspace<char>(bilinear::gradient_workspace(launch, sites.map, sites.slots(), grad_input));
  const auto run = [&](S* sums) {
    if (!sums && !arguments.grad_offset && !arguments.grad_mask) return;
    with_work<S>(launch, arguments, arguments.grad_output,
                 [&](auto work) { differentiate(launch, arguments, work, sums); });
  };
  if (launch.call.deterministic) {
    if (grad_input.data) bilinear::gather(launch, sites, scalars<S>(arguments.grad_output), grad_input, workspace);
    run(nullptr);
    return "deform_columns_backward_lists";
  }
  bilinear::with_sums(launch, grad_input, arguments.input.elements(), workspace, run);
  return "deform_columns_backward_patches";
}

static Layout layout_of_offset(const Inputs& arguments) {
  return is_contiguous(arguments.offset) ? Layout::kContiguous : Layout::kChannelsLast;
}

// The mask and the gradients take the offsets' layout.
static void choose_layouts(const ForwardArguments& arguments) {
  ask_for(layout_of_offset(arguments), {arguments.mask});
}

static void choose_layouts(const BackwardArguments& arguments) {
  ask_for(layout_of_offset(arguments), {arguments.mask, arguments.grad_offset, arguments.grad_mask});
}

}  // namespace accelops::deform_columns

ACCELOPS_ENTRY_POINTS(deform_columns)
ACCELOPS_CHANNELS_LAST(deform_columns)
