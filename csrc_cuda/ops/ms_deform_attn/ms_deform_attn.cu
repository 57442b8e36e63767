// Deformable attention: where its taps are, for the bilinear sampler.
//
// A small kernel first writes each tap's level into workspace, so the levels may be any number, and their sizes may be
// on the device. Sizes there that are not the value's leave every level empty, and a last kernel makes the results NaN.
#include "ops/ms_deform_attn/levels.h"
#include "sampler.h"

namespace accelops::ms_deform_attn {

// The table has one of these for each tap of a slot.
struct alignas(16) Entry {
  int start, height, width, unused;
};

template <class S>
struct Sites {
  using Sum = S;
  static constexpr bool kLevels = true;

  struct Slot {
    Index sample, group, index;  // `index` counts slots as the output does
    bool live;
  };

  bilinear::Map map;
  Index batch;
  Count queries;
  int taps;
  const Entry* table;
  Scalars<S> offset, mask, grad_offset, grad_mask;  // the locations and the weights

  // A block takes neighbouring queries of the few heads that share a line: in an encoder, their taps overlap.
  Count near_groups, far_groups;

  Index slots() const { return batch * queries * map.groups; }
  Index places() const { return slots(); }

  DEVICE Slot slot(Index index) const {
    Index rest = index;
    const Index group = map.groups.peel(rest);
    return {queries.quotient(rest), group, index, true};
  }

  DEVICE Slot slot_at(Index place) const {
    Index group = near_groups.peel(place);
    const Index query = queries.peel(place);
    group += far_groups.peel(place) * near_groups;
    if (place >= batch) return {};
    return {place, group, (place * queries + query) * map.groups + group, true};
  }

  DEVICE Entry entry(int position) const {
    const uint4 bits = read_only(reinterpret_cast<const uint4*>(table) + position);
    return {int(bits.x), int(bits.y), int(bits.z), 0};
  }

  DEVICE bilinear::Level level_of(Index pixel) const {
    int position = taps - 1;
    while (position && entry(position).start > pixel) --position;
    return {entry(position).start, entry(position).width};
  }

  DEVICE bilinear::Tap<S> tap(const Slot& slot, int position) const {
    using Neighbours = bilinear::Neighbours<S>;
    const Index index = slot.index * taps + position;
    const Entry level = entry(position);
    Array<S, 2> location;
    offset.template typed<2>([&](auto pairs) { location = pairs.widen((pairs + 2 * index).load()); });
    return {Neighbours::locate(0, location[1] * S(level.height) - S(0.5), level.height),
            Neighbours::locate(0, location[0] * S(level.width) - S(0.5), level.width),
            mask[index],
            {level.start, level.width}};
  }

  // `by_y` and `by_x` are by the position.
  DEVICE void set_gradients(const Slot& slot, int position, S by_y, S by_x, S by_mask) const {
    const Index index = slot.index * taps + position;
    const Entry level = entry(position);
    if (grad_offset.data) {
      grad_offset.template typed<2>(
          [&](auto pairs) { (pairs + 2 * index).store({by_x * S(level.width), by_y * S(level.height)}); });
    }
    if (grad_mask.data) grad_mask.set(index, by_mask);
  }
};

// For a few levels, whose options travel as arguments. Threads take each one's points in turn.
struct Tabulate : PerThread {
  static constexpr int kLevels = 8, kItems = 32;
  struct Known {
    int first_tap, points;
    Entry entry;  // empty if `shapes` has the sizes
  } known[kLevels];
  Entry* table;
  const Index* shapes;
  Index first, levels, pixels;

  DEVICE void operator()(Index item) const {
    Index start = 0, total = 0;
#pragma unroll 1
    for (Index level = 0; shapes && level < levels; ++level) {
      if (level == first) start = total;
      total = after_level(total, shapes[2 * level], shapes[2 * level + 1], pixels);
    }
    UNROLLED(i, kLevels) {  // a computed index would move the arguments to local memory
      Entry entry = known[i].entry;
      if (shapes && total == pixels && known[i].points) {
        entry = {int(start), int(shapes[2 * (first + i)]), int(shapes[2 * (first + i) + 1]), 0};
        start += entry.height * entry.width;
      }
#pragma unroll 1
      for (int point = int(item); point < known[i].points; point += kItems) table[known[i].first_tap + point] = entry;
    }
  }
};

// One block, which has work only if the table is empty.
struct Spoil {
  static constexpr int kThreads = 1024, kBlocks = 1, kResults = 3;
  const Entry* table;
  unsigned short* results[kResults];
  Index halves[kResults];

  DEVICE void operator()(Index) const {
    if (table->height) return;
    UNROLLED(i, kResults) {
      for (Index at = threadIdx.x; at < halves[i]; at += kThreads) results[i][at] = 0xffff;
    }
  }
};

namespace {

template <class S>
Sites<S> sites_of(const Inputs& arguments) {
  const Index *shape = arguments.value.shape, *taps = arguments.attention_weights.shape;
  if (taps[3] > 1 << 30) throw Failure{"a query has more than 2^30 points; use fewer"};
  Sites<S> sites{};
  sites.map = {shape[1], shape[2], shape[3], shape[2] * shape[3]};
  sites.batch = shape[0];
  sites.queries = taps[1];
  sites.taps = int(taps[3]);
  sites.offset = scalars<S>(arguments.sampling_locations);
  sites.mask = scalars<S>(arguments.attention_weights);
  sites.near_groups = bilinear::groups_in_a_line(sites.map, arguments.value.element_bytes());
  sites.far_groups = shape[2] / sites.near_groups;
  return sites;
}

void tabulate(Launch& launch, const Inputs& arguments, Entry* table) {
  Tabulate kernel{};
  kernel.table = table;
  kernel.shapes = static_cast<const Index*>(arguments.shapes.data);
  kernel.levels = arguments.points_per_level.size();
  kernel.pixels = arguments.value.shape[1];
  for (int tap = 0, start = 0; kernel.first < kernel.levels; kernel.first += Tabulate::kLevels) {
    for (int i = 0; i < Tabulate::kLevels; ++i) {
      const Index level = kernel.first + i;
      const auto side = [&](int axis) { return kernel.shapes ? 0 : int(arguments.spatial_shapes[2 * level + axis]); };
      kernel.known[i] = {};
      if (level >= kernel.levels) continue;
      kernel.known[i] = {tap, int(arguments.points_per_level[level]), {start, side(0), side(1), 0}};
      tap += kernel.known[i].points;
      start += side(0) * side(1);
    }
    launch.threads(kernel, Tabulate::kItems);
  }
}

void spoil_if_wrong(Launch& launch, const Entry* table, const TensorArgument (&results)[Spoil::kResults]) {
  Spoil kernel{table, {}, {}};
  for (int i = 0; i < Spoil::kResults; ++i) {
    kernel.results[i] = static_cast<unsigned short*>(results[i].data);
    kernel.halves[i] = results[i].bytes() / 2;
  }
  launch.blocks(kernel, 1);
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  Sites<S> sites = sites_of<S>(arguments);
  Entry* const table = launch.workspace<Entry>(sites.taps);
  tabulate(launch, arguments, table);
  sites.table = table;
  const bool vectors = bilinear::sample(launch, sites, scalars<S>(arguments.value), scalars<S>(arguments.output));
  if (arguments.shapes) spoil_if_wrong(launch, table, {arguments.output});
  return vectors ? "ms_deform_attn_vectors" : "ms_deform_attn_scalars";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  Sites<S> sites = sites_of<S>(arguments);
  sites.grad_offset = scalars<S>(arguments.grad_sampling_locations);
  sites.grad_mask = scalars<S>(arguments.grad_attention_weights);
  const Scalars<S> grad_value = scalars<S>(arguments.grad_value);
  const Index bytes = bilinear::gradient_workspace(launch, sites, grad_value);
  Entry* const table = launch.workspace<Entry>(sites.taps + ceil_div(bytes, sizeof(Entry)));
  tabulate(launch, arguments, table);
  sites.table = table;
  bilinear::gradients(launch, sites, scalars<S>(arguments.grad_output), scalars<S>(arguments.value), grad_value,
                      table + sites.taps);
  if (arguments.shapes) {
    spoil_if_wrong(launch, table,
                   {arguments.grad_value, arguments.grad_sampling_locations, arguments.grad_attention_weights});
  }
  return launch.call.deterministic ? "ms_deform_attn_backward_lists" : "ms_deform_attn_backward_atomics";
}

}  // namespace
}  // namespace accelops::ms_deform_attn

ACCELOPS_ENTRY_POINTS(ms_deform_attn)
