// Deformable attention: where its taps are, for the bilinear sampler.
//
// The levels' sizes may be on the device, where the host cannot check them. If they are not the value's, no block
// samples anything, and the first one makes the results NaN.
#include "ms_deform_attn_levels.h"
#include "sampler.h"

namespace accelops::ms_deform_attn {

// A result of any dtype, in which all bits set are NaN.
struct Spoilable {
  unsigned short* data;
  Index halves;

  DEVICE void spoil() const {
#pragma unroll 1
    for (Index at = threadIdx.x; at < halves; at += blockDim.x) data[at] = 0xffff;
  }
};

using Results = Array<Spoilable, 3>;

template <class P>
struct Sites {
  using Path = P;
  using S = typename Path::Sum;
  using I = typename Path::I;
  using Slot = bilinear::Slot<I>;
  static constexpr bool kLevels = true, kGrid = false;
  static constexpr int kUsualTaps = 0;

  bilinear::Map<I> map;
  Divisor<I> queries;
  int taps;
  std::conditional_t<Path::kTuned, FewLevels, Table> levels;
  bilinear::TapTensors<S> tensors;  // the locations and the weights
  Results results;

  // A block takes neighbouring queries of the few heads that share a line: in an encoder, their taps overlap.
  Divisor<I> near_groups, far_groups;

  Index slots() const { return Index(map.batch) * queries * map.groups; }
  Index places() const { return slots(); }

  DEVICE bool admits(Index task) const {
    if (levels.fit(map.pixels)) return true;
    if (task == 0) {
      UNROLLED(i, 3) results[i].spoil();
    }
    return false;
  }

  DEVICE Slot slot(I index) const {
    I rest = index;
    const I group = map.groups.peel(rest);
    return {queries.quotient(rest), group, index, true};
  }

  DEVICE Slot slot_at(I place) const {
    I group = near_groups.peel(place);
    const I query = queries.peel(place);
    group += far_groups.peel(place) * near_groups;
    const I sample = lesser(place, map.batch - 1);
    return {sample, group, (sample * queries + query) * map.groups + group, place < map.batch};
  }

  DEVICE Level level_of(Index pixel) const {
    int position = taps - 1;
    while (position && levels.of_tap(position).start > pixel) --position;
    return levels.of_tap(position);
  }

  DEVICE bilinear::Tap<S> tap(const Slot& slot, int position) const {
    using Neighbours = bilinear::Neighbours<S>;
    const I index = slot.index * taps + position;
    const bilinear::TapValues<S> given = Path::load(tensors, 2 * index, index);
    const Level level = levels.of_tap(position);
    return {Neighbours::locate(0, given.y * S(level.height) - S(0.5), level.height),
            Neighbours::locate(0, given.x * S(level.width) - S(0.5), level.width), given.mask, level};
  }

  DEVICE void set_gradients(const Slot& slot, int position, const bilinear::Tap<S>& tap,
                            bilinear::TapValues<S> by) const {
    const I index = slot.index * taps + position;
    Path::store(tensors, 2 * index, index, {by.x * S(tap.level.width), by.y * S(tap.level.height), by.mask});
  }
};

namespace {

template <class I>
bilinear::Map<I> map_of(const Inputs& arguments) {
  const Index* shape = arguments.value.shape;
  return bilinear::map_of<I>(shape[0], shape[1], shape[2], shape[3]);
}

int taps_of(const Inputs& arguments) {
  const Index taps = arguments.attention_weights.shape[3];
  if (taps > 1 << 30) throw Failure{"a query has more than 2^30 points; use fewer"};
  return int(taps);
}

template <class S>
bilinear::Features<S> features_of(const Inputs& arguments, const TensorArgument& output) {
  const bilinear::Map<Index> map = map_of<Index>(arguments);
  const bool is_small = arguments.points_per_level.size() <= FewLevels::kMost &&
                        bilinear::has_small_indices(map, output, arguments.sampling_locations);
  return {map, scalars<S>(arguments.value), scalars<S>(output), is_small};
}

Spoilable spoilable(const TensorArgument& tensor) {
  return {static_cast<unsigned short*>(tensor.data), tensor.bytes() / 2};
}

// Only the general path reads the table.
template <class Path>
Sites<Path> sites_of(Path, const Inputs& arguments, Table table, const Results& results) {
  using S = typename Path::Sum;
  Sites<Path> sites{};
  sites.map = map_of<typename Path::I>(arguments);
  sites.queries = arguments.attention_weights.shape[1];
  sites.taps = taps_of(arguments);
  if constexpr (Path::kTuned) {
    sites.levels = FewLevels(arguments, 0, 0);
  } else {
    sites.levels = table;
  }
  sites.tensors.offset = scalars<S>(arguments.sampling_locations);
  sites.tensors.mask = scalars<S>(arguments.attention_weights);
  sites.results = results;
  sites.near_groups = bilinear::groups_in_a_line(sites.map, arguments.value.element_bytes());
  sites.far_groups = sites.map.groups / sites.near_groups;
  return sites;
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const bilinear::Features<S> features = features_of<S>(arguments, arguments.output);
  const Index entries = features.samples_vectors() ? 0 : taps_of(arguments);
  const Table table{launch.workspace<uint4>(entries)};
  if (entries) tabulate(launch, arguments, table);
  const Results results{spoilable(arguments.output)};
  bilinear::sample(launch, [&](auto path) { return sites_of(path, arguments, table, results); }, features);
  return features.samples_vectors() ? "ms_deform_attn_vectors" : "ms_deform_attn_scalars";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const bilinear::Features<S> features = features_of<S>(arguments, arguments.grad_output);
  const Scalars<S> grad_value = scalars<S>(arguments.grad_value);
  const Index entries = features.differentiates_vectors() && !launch.call.deterministic ? 0 : taps_of(arguments);
  const Index taps = arguments.attention_weights.elements();
  const Index bytes = bilinear::gradient_workspace(launch, features.map, taps, grad_value);
  const Table table{launch.workspace<uint4>(entries + ceil_div(bytes, sizeof(uint4)))};
  void* const workspace = table.entries + entries;
  if (entries) tabulate(launch, arguments, table);

  const Spoilable sums{static_cast<unsigned short*>(workspace), bytes / 2};
  const Results results{bilinear::sums_in_workspace(launch, grad_value) ? sums : spoilable(arguments.grad_value),
                        spoilable(arguments.grad_sampling_locations), spoilable(arguments.grad_attention_weights)};
  const auto with_gradients = [&](auto path) {
    auto sites = sites_of(path, arguments, table, results);
    sites.tensors.grad_offset = arguments.grad_sampling_locations.data;
    sites.tensors.grad_mask = arguments.grad_attention_weights.data;
    return sites;
  };
  bilinear::gradients(launch, with_gradients, features, grad_value, workspace);
  return launch.call.deterministic ? "ms_deform_attn_backward_lists" : "ms_deform_attn_backward_atomics";
}

}  // namespace
}  // namespace accelops::ms_deform_attn

ACCELOPS_ENTRY_POINTS(ms_deform_attn)
