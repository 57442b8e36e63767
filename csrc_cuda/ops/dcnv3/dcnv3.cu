// DCNv3 on the bilinear sampler.
#include "dcnv3.h"
#include "dcnv3_sites.h"
#include "ops/dcnv3/arguments.h"

namespace accelops::dcnv3 {

constexpr int kColumnWidth = 8;

template <class I>
static NarrowAxis<I> narrowed(const WindowAxis<Index>& axis) {
  const int stride = axis.outputs > 1 ? int(axis.stride) : 1;
  const int dilation = axis.kernel > 1 ? int(axis.dilation) : 1;
  return {axis.outputs, stride, int(axis.anchor(0)), dilation, int(axis.span() / 2)};
}

template <class I>
static bilinear::Map<I> map_of(const Problem& problem) {
  const Index* shape = problem.input.shape;
  return bilinear::map_of<I>(shape[0], shape[1] * shape[2], problem.groups, shape[3] / problem.groups);
}

static int taps_of(const Problem& problem) {
  const Index grid = problem.y.kernel * problem.x.kernel;
  if (grid > 1 << 30) throw Failure{"kernel_size has more than 2^30 taps; use a smaller kernel"};
  return int(grid - problem.remove_center);
}

// In a packed tensor, a group's masks follow its offsets.
static void* first_mask(const Operands& tensors, Index taps) {
  if (!tensors.mask || !tensors.packed()) return tensors.mask.data;
  return static_cast<char*>(tensors.mask.data) + 2 * taps * tensors.mask.element_bytes();
}

template <class Path>
static Sites<Path> sites_of(Path, const Problem& problem) {
  using S = typename Path::Sum;
  using I = typename Path::I;
  const I taps = taps_of(problem);
  Sites<Path> sites{};
  sites.map = map_of<I>(problem);
  sites.height = int(problem.y.size);
  sites.width = int(problem.x.size);
  sites.y = narrowed<I>(problem.y);
  sites.x = narrowed<I>(problem.x);
  sites.kernel_height = problem.y.kernel;
  sites.taps = int(taps);
  sites.skipped = int(problem.remove_center ? taps / 2 : taps);
  sites.scale = S(problem.scale);
  sites.tensors.offset = scalars<S>(problem.offset);
  sites.tensors.mask = {first_mask(problem, taps), int(problem.mask.dtype)};
  sites.offset_strides = {I(problem.offset.shape[3]), (problem.packed() ? 3 : 2) * taps};
  sites.mask_strides = {I(problem.mask.shape[3]), (problem.packed() ? 3 : 1) * taps};
  sites.padding = int(sites.mask_strides.pixel - problem.groups * sites.mask_strides.group);
  sites.near_groups = bilinear::groups_in_a_line(sites.map, problem.input.element_bytes());
  sites.far_groups = problem.groups / sites.near_groups;
  sites.column_width = even_size(problem.x.outputs, kColumnWidth);
  sites.columns = ceil_div(problem.x.outputs, sites.column_width);
  return sites;
}

template <class S>
static bilinear::Features<S> features_of(const Problem& problem, const TensorArgument& output) {
  const bilinear::Map<Index> map = map_of<Index>(problem);
  return {map, scalars<S>(problem.input), scalars<S>(output), bilinear::has_small_indices(map, output, problem.offset)};
}

template <class S>
bool sample(Launch& launch, const Problem& problem, const TensorArgument& output) {
  const bilinear::Features<S> features = features_of<S>(problem, output);
  bilinear::sample(launch, [&](auto path) { return sites_of(path, problem); }, features);
  return features.samples_vectors();
}

template <class S>
bilinear::Method gradients(Launch& launch, const Problem& problem, const TensorArgument& grad_output,
                           const Operands& grads) {
  const bilinear::Features<S> features = features_of<S>(problem, grad_output);
  const Scalars<S> grad_input = scalars<S>(grads.input);
  const Index taps = grad_output.elements() / features.map.depth * taps_of(problem);
  char* const workspace = launch.workspace<char>(bilinear::gradient_workspace(launch, features.map, taps, grad_input));
  const auto with_gradients = [&](auto path) {
    auto sites = sites_of(path, problem);
    sites.tensors.grad_offset = grads.offset.data;
    sites.tensors.grad_mask = first_mask(grads, sites.taps);
    return sites;
  };
  return bilinear::gradients(launch, with_gradients, features, grad_input, workspace);
}

template bool sample<float>(Launch&, const Problem&, const TensorArgument&);
template bool sample<double>(Launch&, const Problem&, const TensorArgument&);
template bilinear::Method gradients<float>(Launch&, const Problem&, const TensorArgument&, const Operands&);
template bilinear::Method gradients<double>(Launch&, const Problem&, const TensorArgument&, const Operands&);

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem problem(arguments, arguments.offset, arguments.mask);
  return sample<S>(launch, problem, arguments.output) ? "dcnv3_vectors" : "dcnv3_scalars";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem problem(arguments, arguments.offset, arguments.mask);
  const Operands grads{arguments.grad_input, arguments.grad_offset, arguments.grad_mask};
  const bilinear::Method method = gradients<S>(launch, problem, arguments.grad_output, grads);
  if (method == bilinear::Method::kLists) return "dcnv3_backward_lists";
  return method == bilinear::Method::kTiles ? "dcnv3_backward_tiles" : "dcnv3_backward_atomics";
}

}  // namespace accelops::dcnv3

ACCELOPS_ENTRY_POINTS(dcnv3)
