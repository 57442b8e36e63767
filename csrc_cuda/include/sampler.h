// Launching the bilinear kernels, for any operator that says where its taps are.
//
// Its `sites_of(path)` gives the `Sites` of the call for a path, which is `General` or `Tuned`.
#pragma once

#include <climits>

#include "bilinear_lists.h"
#include "bilinear_tiles.h"

namespace accelops::bilinear {

template <class I>
Map<I> map_of(Index batch, Index pixels, Index groups, Index depth) {
  return {I(batch), I(pixels), groups, I(depth), I(groups * depth), I(pixels * groups * depth)};
}

// Whether an `int` holds every index, with room for those that are computed but not used: the corners outside the
// map, and the channels past a group's last. A `Cell` has fewer bits than that for a pixel.
inline bool has_small_indices(const Map<Index>& map, const TensorArgument& output, const TensorArgument& offset) {
  constexpr Index kMost = INT_MAX - kMostChannels;
  const Index overhang = lesser(map.pixels, 1 << 24) + 1;  // a row and a pixel
  return map.pixels + overhang < kMost >> Cell<int>::kCornerBits &&
         (map.batch * map.pixels + overhang) * map.pixel_stride < kMost &&
         greater(output.elements(), offset.elements()) < kMost;
}

// How many groups share a line of the cache. Blocks take those together.
template <class I>
I groups_in_a_line(const Map<I>& map, Index element_bytes) {
  constexpr int kLineBytes = 128;
  I near = 1;
  while (map.groups % (2 * near) == 0 && 2 * near * element_bytes * map.depth <= kLineBytes) near *= 2;
  return near;
}

template <class S>
bool is_half(const Scalars<S>& tensor) {
  return tensor.dtype == ACCELOPS_FLOAT16 || tensor.dtype == ACCELOPS_BFLOAT16;
}

template <class T, class Body>
auto with_tuned_path(Index depth, Body body) {
  return depth <= kFewChannels ? body(Tuned<T, kFewChannels>{}) : body(Tuned<T, kMostChannels>{});
}

// Returns body(path), for the tuned path of these features if the call is `tunable`.
template <class S, class Body>
auto with_path(const Scalars<S>& features, Index depth, bool tunable, Body body) {
  if constexpr (sizeof(S) == 4) {
    const auto tuned = [&](auto element) { return with_tuned_path<decltype(element)>(depth, body); };
    if (tunable) return with_element(features.dtype, tuned);
  }
  return body(General<S>{});
}

template <class Kernel>
void by_slot(Launch& launch, const Kernel& kernel) {
  launch.blocks(kernel, ceil_div(kernel.sites.places(), Kernel::kThreads / kernel.lanes()));
}

// The tensors of a call that have the features' dtype. In the backward pass, `output` is the output's gradient.
template <class S>
struct Features {
  Map<Index> map;
  Scalars<S> input, output;
  bool is_small;  // `has_small_indices`, and any limit of the operator's own tuned `Sites`

  // Whether the tuned path serves each direction.
  bool samples_vectors() const { return sizeof(S) == 4 && is_small && map.depth % (is_half(input) ? 8 : 4) == 0; }
  bool differentiates_vectors() const { return sizeof(S) == 4 && is_small && map.depth % kGradientWidth == 0; }
};

template <class SitesOf, class S>
void sample(Launch& launch, SitesOf sites_of, const Features<S>& features) {
  with_path(features.input, features.map.depth, features.samples_vectors(), [&](auto path) {
    using Kernel = Sample<decltype(sites_of(path))>;
    const typename Kernel::Base slots(sites_of(path));
    by_slot(launch, Kernel{slots, path.features(features.input), path.features(features.output)});
  });
}

// How the map's gradient is summed.
enum class Method { kAtomics, kTiles, kLists };

template <class Sites, class S>
Method differentiate(Launch& launch, const Sites& sites, const Features<S>& features, S* sums) {
  using Kernel = Gradients<Sites>;
  const Kernel kernel{typename Kernel::Base(sites), features.input, features.output.data, sums};
  if constexpr (Sites::kGrid && Sites::Path::kTuned) {
    const Tiling tiling(sites);
    if (sums && tiling.pays() && launch.chooses("summed_tiles", true)) {
      const Index tiles = sites.map.batch * tiling.down * tiling.across;
      launch.blocks(TiledGradients<Sites>{kernel, tiling}, tiles * sites.map.groups, tiling.bytes());
      return Method::kTiles;
    }
  }
  by_slot(launch, kernel);
  return Method::kAtomics;
}

template <class S>
void narrow(Launch& launch, S* sums, Scalars<S> result, Index elements) {
  const auto round = [&](auto rounded) {
    launch.threads(Narrow<decltype(rounded)>{{}, {sums}, rounded}, elements / rounded.kWidth);
  };
  if (elements % kGradientWidth) return round(result);
  if (result.dtype == ACCELOPS_FLOAT16) return round(result.template as<Float16, kGradientWidth>());
  round(result.template as<BFloat16, kGradientWidth>());
}

template <class Sites, class S>
void gather(Launch& launch, const Sites& sites, Scalars<S> grad, Scalars<S> result, void* workspace) {
  const Map<Index>& map = sites.map;
  const Index heads = map.batch * map.pixels * map.groups;
  const Lists lists{static_cast<Index*>(workspace), static_cast<Index*>(workspace) + heads};
  launch.fill(lists.heads, 0xff, heads * sizeof(Index));
  launch.threads(Chain<Sites>{{}, sites, lists, sites.taps}, sites.slots() * sites.taps);
  launch.threads(SortLists{{}, lists}, heads);
  with_widest(result, map.depth, [&](auto access) {
    using V = decltype(access(result));
    const Index vectors = map.depth / V::kWidth;
    launch.threads(
        GatherLists<Sites, V>{{}, sites, lists, access(grad), access(result), sites.taps, vectors, map.pixels},
        heads * vectors);
  });
}

// The bytes of workspace that `gradients` needs.
template <class S>
Index gradient_workspace(const Launch& launch, const Map<Index>& map, Index taps, Scalars<S> grad_input) {
  const Index heads = map.batch * map.pixels * map.groups;
  if (!grad_input.data) return 0;
  if (launch.call.deterministic) return (heads + taps) * sizeof(Index);
  return is_half(grad_input) ? heads * map.depth * sizeof(S) : 0;
}

// Whether `gradients` sums the map's in the workspace, and rounds it afterwards.
template <class S>
bool sums_in_workspace(const Launch& launch, Scalars<S> grad_input) {
  return grad_input.data && is_half(grad_input) && !launch.call.deterministic;
}

// Calls add(sums) to add the map's gradient to zeros, which are null if it is not wanted.
template <class S, class Add>
void with_sums(Launch& launch, Scalars<S> grad_input, Index elements, void* workspace, Add add) {
  const bool rounds = sums_in_workspace(launch, grad_input);
  S* const sums = static_cast<S*>(rounds ? workspace : grad_input.data);
  if (sums) launch.fill(sums, 0, elements * sizeof(S));
  add(sums);
  if constexpr (sizeof(S) == 4) {
    if (rounds) narrow(launch, sums, grad_input, elements);
  }
}

// The map's, if it has data, and those of the taps that the sites have room for.
template <class SitesOf, class S>
Method gradients(Launch& launch, SitesOf sites_of, const Features<S>& features, Scalars<S> grad_input,
                 void* workspace) {
  const auto run = [&](S* sums) {
    const auto on_path = [&](auto path) { return differentiate(launch, sites_of(path), features, sums); };
    return with_path(features.input, features.map.depth, features.differentiates_vectors(), on_path);
  };
  if (launch.call.deterministic) {
    if (grad_input.data) gather(launch, sites_of(General<S>{}), features.output, grad_input, workspace);
    run(nullptr);
    return Method::kLists;
  }
  Method method{};
  const Index elements = features.map.batch * features.map.sample_stride;
  with_sums(launch, grad_input, elements, workspace, [&](S* sums) { method = run(sums); });
  return method;
}

}  // namespace accelops::bilinear
