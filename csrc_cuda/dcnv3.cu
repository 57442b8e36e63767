// DCNv3: where its taps are, for the bilinear sampler.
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

  struct Slot {
    Index sample, group, index;  // `index` counts slots as the output does
    int anchor_y, anchor_x;
    bool live;
  };

  bilinear::Map map;
  Index batch;
  Axis y, x;
  int taps, skipped;  // the tap that remove_center drops, or else one past the last
  S scale;
  Scalars<S> offset, mask, grad_offset, grad_mask;

  // Blocks take the slots in another order, so that theirs share cache lines of the map: the few groups that lie in one
  // line come first, and then the pixels of a narrow column of the output, row by row.
  Count near_groups, column_width, columns, far_groups;

  Index slots() const { return batch * y.outputs * x.outputs * map.groups; }
  Index places() const { return batch * y.outputs * columns * column_width * map.groups; }

  DEVICE Slot slot(Index index) const {
    Index sample = index;
    const Index group = map.groups.peel(sample), wo = x.outputs.peel(sample), ho = y.outputs.peel(sample);
    return {sample, group, index, y.anchor(ho), x.anchor(wo), true};
  }

  DEVICE Slot slot_at(Index place) const {
    Index group = near_groups.peel(place), wo = column_width.peel(place);
    const Index ho = y.outputs.peel(place);
    wo += columns.peel(place) * column_width;
    group += far_groups.peel(place) * near_groups;
    if (place >= batch || wo >= x.outputs) return {};
    const Index index = ((place * y.outputs + ho) * x.outputs + wo) * map.groups + group;
    return {place, group, index, y.anchor(ho), x.anchor(wo), true};
  }

  DEVICE bilinear::Tap<S> tap(const Slot& slot, int position) const {
    using Neighbours = bilinear::Neighbours<S>;
    const Index index = slot.index * taps + position;
    const S weight = mask[index];
    Array<S, 2> moved;
    offset.template typed<2>([&](auto pairs) { moved = pairs.widen((pairs + 2 * index).load()); });
    int column = position + (position >= skipped);
    const int row = y.kernel.peel(column);
    return {Neighbours::locate(slot.anchor_y, (S(y.step(row)) + moved[1]) * scale, map.height),
            Neighbours::locate(slot.anchor_x, (S(x.step(column)) + moved[0]) * scale, map.width), weight};
  }

  // `by_y` and `by_x` are by the position.
  DEVICE void set_gradients(const Slot& slot, int position, S by_y, S by_x, S by_mask) const {
    const Index index = slot.index * taps + position;
    if (grad_offset.data) {
      grad_offset.template typed<2>([&](auto pairs) { (pairs + 2 * index).store({by_x * scale, by_y * scale}); });
    }
    if (grad_mask.data) grad_mask.set(index, by_mask);
  }
};

namespace {

constexpr int kLineBytes = 128, kColumnWidth = 8;

// The offset and the mask follow the input among the call's tensors.
template <class S>
Sites<S> sites_of(const Launch& launch, int input) {
  const int64_t *shape = launch.shape(input), *outputs = launch.shape(input + 1) + 1, *options = launch.call.integers;
  const auto axis = [&](int i) {
    const int kernel = int(options[i]), dilation = kernel > 1 ? int(options[6 + i]) : 1;
    return Axis{outputs[i], kernel, int(options[2 + i]), int(options[4 + i]), dilation, dilation * (kernel - 1) / 2};
  };
  const Index groups = options[8], remove_center = options[9], grid = options[0] * options[1];
  if (grid > 1 << 30) throw Failure{"kernel_size has more than 2^30 taps; use a smaller kernel"};

  Sites<S> sites{};
  sites.map = {int(shape[1]), int(shape[2]), groups, shape[3] / groups, shape[3], shape[2] * shape[3]};
  sites.batch = shape[0], sites.y = axis(0), sites.x = axis(1);
  sites.taps = int(grid - remove_center), sites.skipped = int(remove_center ? grid / 2 : grid);
  sites.scale = S(launch.call.reals[0]);
  sites.offset = launch.tensor<S>(input + 1), sites.mask = launch.tensor<S>(input + 2);

  Index near = 1;
  while (groups % (2 * near) == 0 && 2 * near * sites.map.depth * launch.element_bytes(input) <= kLineBytes) near *= 2;
  sites.near_groups = near, sites.far_groups = groups / near;
  sites.column_width = even_size(outputs[1], kColumnWidth), sites.columns = ceil_div(outputs[1], sites.column_width);
  return sites;
}

template <class S>
const char* forward(Launch& launch) {
  enum { kInput, kOffset, kMask, kOutput };
  const Sites<S> sites = sites_of<S>(launch, kInput);
  const bool vectors = bilinear::sample(launch, sites, launch.tensor<S>(kInput), launch.tensor<S>(kOutput));
  return vectors ? "dcnv3_vectors" : "dcnv3_scalars";
}

template <class S>
const char* backward(Launch& launch) {
  enum { kGrad, kInput, kOffset, kMask, kGradInput, kGradOffset, kGradMask };
  Sites<S> sites = sites_of<S>(launch, kInput);
  sites.grad_offset = launch.tensor<S>(kGradOffset), sites.grad_mask = launch.tensor<S>(kGradMask);
  const Scalars<S> grad = launch.tensor<S>(kGrad);
  if (launch.has(kGradInput)) {
    const auto method = launch.call.deterministic ? bilinear::gather<Sites<S>, S> : bilinear::scatter<Sites<S>, S>;
    method(launch, sites, grad, launch.tensor<S>(kGradInput), launch.elements(kInput));
  }
  if (launch.has(kGradOffset) || launch.has(kGradMask)) {
    bilinear::tap_gradients(launch, sites, grad, launch.tensor<S>(kInput));
  }
  return launch.call.deterministic ? "dcnv3_backward_lists" : "dcnv3_backward_atomics";
}

}  // namespace
}  // namespace accelops::dcnv3

ACCELOPS_ENTRY_POINTS(dcnv3)
