// DCNv3: where its taps are, for the bilinear sampler.
#include "dcnv3.h"
#include "sampler.h"

namespace accelops::dcnv3 {

struct Axis {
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
  Axis y, x;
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

template <class S>
static Sites<S> sites_of(const Launch& launch, Operands operands) {
  const int64_t *shape = launch.shape(operands.input), *outputs = launch.shape(operands.offset) + 1;
  const int64_t* options = launch.call.integers;
  const auto axis = [&](int i) {
    const int kernel = int(options[i]), dilation = kernel > 1 ? int(options[6 + i]) : 1;
    return Axis{outputs[i], kernel, int(options[2 + i]), int(options[4 + i]), dilation, dilation * (kernel - 1) / 2};
  };
  const Index groups = options[8], remove_center = options[9], grid = options[0] * options[1];
  if (grid > 1 << 30) throw Failure{"kernel_size has more than 2^30 taps; use a smaller kernel"};

  Sites<S> sites{};
  sites.map = {shape[1] * shape[2], groups, shape[3] / groups, shape[3]};
  sites.batch = shape[0];
  sites.height = int(shape[1]);
  sites.width = int(shape[2]);
  sites.row_stride = shape[2] * shape[3];
  sites.y = axis(0);
  sites.x = axis(1);
  sites.taps = int(grid - remove_center);
  sites.skipped = int(remove_center ? grid / 2 : grid);
  sites.scale = S(launch.call.reals[0]);
  sites.offset = launch.tensor<S>(operands.offset);
  sites.mask = launch.tensor<S>(operands.mask);
  sites.padding = operands.offset == operands.mask ? int(outputs[2] - 3 * groups * sites.taps) : -1;
  sites.near_groups = bilinear::groups_in_a_line(sites.map, launch.element_bytes(operands.input));
  sites.far_groups = groups / sites.near_groups;
  sites.column_width = even_size(outputs[1], kColumnWidth);
  sites.columns = ceil_div(outputs[1], sites.column_width);
  return sites;
}

template <class S>
bool sample(Launch& launch, Operands operands, int output) {
  return bilinear::sample(launch, sites_of<S>(launch, operands), launch.tensor<S>(operands.input),
                          launch.tensor<S>(output));
}

template <class S>
void gradients(Launch& launch, Operands operands, Operands grads) {
  Sites<S> sites = sites_of<S>(launch, operands);
  sites.grad_offset = launch.tensor<S>(grads.offset);
  sites.grad_mask = launch.tensor<S>(grads.mask);
  const Scalars<S> grad_input = launch.tensor<S>(grads.input);
  char* const workspace = launch.workspace<char>(bilinear::gradient_workspace(launch, sites, grad_input));
  bilinear::gradients(launch, sites, launch.tensor<S>(0), launch.tensor<S>(operands.input), grad_input, workspace);
}

template bool sample<float>(Launch&, Operands, int);
template bool sample<double>(Launch&, Operands, int);
template void gradients<float>(Launch&, Operands, Operands);
template void gradients<double>(Launch&, Operands, Operands);

template <class S>
const char* forward(Launch& launch) {
  return sample<S>(launch, {0, 1, 2}, 3) ? "dcnv3_vectors" : "dcnv3_scalars";
}

template <class S>
const char* backward(Launch& launch) {
  gradients<S>(launch, {1, 2, 3}, {4, 5, 6});
  return launch.call.deterministic ? "dcnv3_backward_lists" : "dcnv3_backward_atomics";
}

}  // namespace accelops::dcnv3

ACCELOPS_ENTRY_POINTS(dcnv3)
