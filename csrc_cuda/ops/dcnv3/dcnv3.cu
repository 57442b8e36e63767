// DCNv3: where its taps are, for the bilinear sampler.
#include "dcnv3.h"
#include "ops/dcnv3/arguments.h"
#include "sampler.h"

namespace accelops::dcnv3 {

// A `WindowAxis` in 32 bits, with its centre worked out on the host, since every tap pays for this arithmetic.
struct NarrowAxis {
  Count outputs;
  SmallCount kernel;
  int stride, padding, dilation, centre;

  DEVICE int anchor(Index output) const { return int(output) * stride - padding + centre; }
  DEVICE int step(int tap) const { return tap * dilation - centre; }
};

template <class S>
struct Sites {
  using Sum = S;
  static constexpr bool kLevels = false;

  struct Slot {
    Index sample, group, index;  // `index` counts slots as the output does
    int anchor_y, anchor_x;
    bool live;
  };

  bilinear::Map map;
  Index batch, row_stride;
  int height, width;
  NarrowAxis y, x;
  int taps, skipped;  // the tap that remove_center drops, or else one past the last
  S scale;
  Scalars<S> offset, mask, grad_offset, grad_mask;
  int padding;  // after each pixel's groups, if one tensor has both offsets and masks; or else -1

  // Blocks take the slots in another order, so that theirs share cache lines of the map: the few groups that lie in one
  // line come first, and then the pixels of a narrow column of the output, row by row.
  Count near_groups, column_width, columns, far_groups;

  Index slots() const { return batch * y.outputs * x.outputs * map.groups; }
  Index places() const { return batch * y.outputs * columns * column_width * map.groups; }

  DEVICE Slot slot(Index index) const {
    Index sample = index;
    const Index group = map.groups.peel(sample);
    const Index wo = x.outputs.peel(sample);
    const Index ho = y.outputs.peel(sample);
    return {sample, group, index, y.anchor(ho), x.anchor(wo), true};
  }

  DEVICE Slot slot_at(Index place) const {
    Index group = near_groups.peel(place);
    Index wo = column_width.peel(place);
    const Index ho = y.outputs.peel(place);
    wo += columns.peel(place) * column_width;
    group += far_groups.peel(place) * near_groups;
    if (place >= batch || wo >= x.outputs) return {};
    const Index index = ((place * y.outputs + ho) * x.outputs + wo) * map.groups + group;
    return {place, group, index, y.anchor(ho), x.anchor(wo), true};
  }

  DEVICE bilinear::Level level_of(Index) const { return {0, width}; }

  // Where the slot's offsets start in a packed tensor. They are not aligned as pairs there.
  DEVICE Index packed(const Slot& slot) const {
    return slot.index * 3 * taps + map.groups.quotient(slot.index) * padding;
  }

  DEVICE bilinear::Tap<S> tap(const Slot& slot, int position) const {
    using Neighbours = bilinear::Neighbours<S>;
    Index index = slot.index * taps + position;
    Array<S, 2> moved;
    if (padding < 0) {
      offset.template typed<2>([&](auto pairs) { moved = pairs.widen((pairs + 2 * index).load()); });
    } else {
      index = packed(slot) + 2 * Index(position);
      moved = {offset[index], offset[index + 1]};
      index += 2 * Index(taps) - position;
    }
    int column = position + (position >= skipped);
    const int row = y.kernel.peel(column);
    return {Neighbours::locate(slot.anchor_y, (S(y.step(row)) + moved[1]) * scale, height),
            Neighbours::locate(slot.anchor_x, (S(x.step(column)) + moved[0]) * scale, width),
            mask[index],
            {0, width}};
  }

  // `by_y` and `by_x` are by the position.
  DEVICE void set_gradients(const Slot& slot, int position, S by_y, S by_x, S by_mask) const {
    if (padding >= 0) {
      const Scalars<S> own = grad_offset + packed(slot);
      own.set(2 * Index(position), by_x * scale);
      own.set(2 * Index(position) + 1, by_y * scale);
      own.set(2 * Index(taps) + position, by_mask);
      if (position || slot.group + 1 < map.groups) return;
#pragma unroll 1
      for (int i = 0; i < padding; ++i) own.set(3 * Index(taps) + i, 0);
      return;
    }
    const Index index = slot.index * taps + position;
    if (grad_offset.data) {
      grad_offset.template typed<2>([&](auto pairs) { (pairs + 2 * index).store({by_x * scale, by_y * scale}); });
    }
    if (grad_mask.data) grad_mask.set(index, by_mask);
  }
};

constexpr int kColumnWidth = 8;

static NarrowAxis narrowed(const WindowAxis<Index>& axis) {
  const int dilation = axis.kernel > 1 ? int(axis.dilation) : 1;
  return {axis.outputs, axis.kernel, int(axis.stride), int(axis.padding), dilation, int(axis.span() / 2)};
}

template <class S>
static Sites<S> sites_of(const Problem& problem) {
  const Index* shape = problem.input.shape;
  const Index groups = problem.groups, grid = problem.y.kernel * problem.x.kernel;
  if (grid > 1 << 30) throw Failure{"kernel_size has more than 2^30 taps; use a smaller kernel"};

  Sites<S> sites{};
  sites.map = {shape[1] * shape[2], groups, shape[3] / groups, shape[3]};
  sites.batch = shape[0];
  sites.height = int(shape[1]);
  sites.width = int(shape[2]);
  sites.row_stride = shape[2] * shape[3];
  sites.y = narrowed(problem.y);
  sites.x = narrowed(problem.x);
  sites.taps = int(grid - problem.remove_center);
  sites.skipped = int(problem.remove_center ? grid / 2 : grid);
  sites.scale = S(problem.scale);
  sites.offset = scalars<S>(problem.offset);
  sites.mask = scalars<S>(problem.mask);
  sites.padding = problem.packed() ? int(problem.offset.shape[3] - 3 * groups * sites.taps) : -1;
  sites.near_groups = bilinear::groups_in_a_line(sites.map, problem.input.element_bytes());
  sites.far_groups = groups / sites.near_groups;
  sites.column_width = even_size(problem.x.outputs, kColumnWidth);
  sites.columns = ceil_div(problem.x.outputs, sites.column_width);
  return sites;
}

template <class S>
bool sample(Launch& launch, const Problem& problem, const TensorArgument& output) {
  return bilinear::sample(launch, sites_of<S>(problem), scalars<S>(problem.input), scalars<S>(output));
}

template <class S>
void gradients(Launch& launch, const Problem& problem, const TensorArgument& grad_output, const Operands& grads) {
  Sites<S> sites = sites_of<S>(problem);
  sites.grad_offset = scalars<S>(grads.offset);
  sites.grad_mask = scalars<S>(grads.mask);
  const Scalars<S> grad_input = scalars<S>(grads.input);
  char* const workspace = launch.workspace<char>(bilinear::gradient_workspace(launch, sites, grad_input));
  bilinear::gradients(launch, sites, scalars<S>(grad_output), scalars<S>(problem.input), grad_input, workspace);
}

template bool sample<float>(Launch&, const Problem&, const TensorArgument&);
template bool sample<double>(Launch&, const Problem&, const TensorArgument&);
template void gradients<float>(Launch&, const Problem&, const TensorArgument&, const Operands&);
template void gradients<double>(Launch&, const Problem&, const TensorArgument&, const Operands&);

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem problem(arguments, arguments.offset, arguments.mask);
  return sample<S>(launch, problem, arguments.output) ? "dcnv3_vectors" : "dcnv3_scalars";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem problem(arguments, arguments.offset, arguments.mask);
  const Operands grads{arguments.grad_input, arguments.grad_offset, arguments.grad_mask};
  gradients<S>(launch, problem, arguments.grad_output, grads);
  return launch.call.deterministic ? "dcnv3_backward_lists" : "dcnv3_backward_atomics";
}

}  // namespace accelops::dcnv3

ACCELOPS_ENTRY_POINTS(dcnv3)
