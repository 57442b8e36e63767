// Launching the bilinear kernels, for any operator that says where its taps are.
#pragma once

#include "bilinear_lists.h"

namespace accelops::bilinear {

template <class Kernel>
void by_slot(Launch& launch, const Kernel& kernel) {
  launch.blocks(kernel, ceil_div(kernel.sites.places(), Kernel::kThreads / kernel.lanes));
}

// Returns whether its lanes had whole vectors of channels.
template <class Sites, class S>
bool sample(Launch& launch, const Sites& sites, Scalars<S> input, Scalars<S> output) {
  return with_widest(input, sites.map.depth, [&](auto access) {
    using V = decltype(access(input));
    by_slot(launch, Sample<Sites, V>{{sites, V::kWidth}, access(input), access(output)});
    return V::kWidth > 1;
  });
}

template <class Sites, class S>
void tap_gradients(Launch& launch, const Sites& sites, Scalars<S> grad, Scalars<S> input) {
  with_widest(input, sites.map.depth, [&](auto access) {
    using V = decltype(access(input));
    by_slot(launch, TapGradients<Sites, V>{{sites, V::kWidth}, access(grad), access(input)});
  });
}

template <class S>
bool is_half(const Scalars<S>& tensor) {
  return tensor.dtype == ACCELOPS_FLOAT16 || tensor.dtype == ACCELOPS_BFLOAT16;
}

template <class Sites, class S>
void scatter(Launch& launch, const Sites& sites, Scalars<S> grad, Scalars<S> result, void* workspace) {
  const Index elements = sites.batch * sites.map.pixels * sites.map.pixel_stride;
  const bool half = is_half(result);
  S* const sums = static_cast<S*>(half ? workspace : result.data);
  launch.fill(sums, 0, elements * sizeof(S));
  const auto add = [&](auto grads) {
    by_slot(launch, Scatter<Sites, decltype(grads)>{{sites, grads.kWidth}, grads, sums});
  };
  if constexpr (sizeof(S) == 4 && hardware::kVectorAtomicsFrom) {
    if (sites.map.depth % 4 || launch.attribute(cudaDevAttrComputeCapabilityMajor) < hardware::kVectorAtomicsFrom) {
      add(grad);
    } else if (half) {
      grad.dtype == ACCELOPS_FLOAT16 ? add(grad.template as<Float16, 4>()) : add(grad.template as<BFloat16, 4>());
    } else {
      add(grad.template as<float>());
    }
  } else {
    add(grad);
  }
  if constexpr (sizeof(S) == 4) {
    if (!half) return;
    with_widest(result, elements, [&](auto access) {
      using V = decltype(access(result));
      if constexpr (!std::is_same_v<V, Vectors<float>>) {
        launch.threads(Narrow<V>{{}, sums, access(result)}, elements / V::kWidth);
      }
    });
  }
}

template <class Sites, class S>
void gather(Launch& launch, const Sites& sites, Scalars<S> grad, Scalars<S> result, void* workspace) {
  const Map& map = sites.map;
  const Index heads = sites.batch * map.pixels * map.groups;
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
template <class Sites, class S>
Index gradient_workspace(const Launch& launch, const Sites& sites, Scalars<S> grad_input) {
  const Index heads = sites.batch * sites.map.pixels * sites.map.groups;
  if (!grad_input.data) return 0;
  if (launch.call.deterministic) return (heads + sites.slots() * sites.taps) * sizeof(Index);
  return is_half(grad_input) * heads * sites.map.depth * sizeof(S);
}

// The map's, if it has data, and those of the taps that `sites` has room for.
template <class Sites, class S>
void gradients(Launch& launch, const Sites& sites, Scalars<S> grad, Scalars<S> input, Scalars<S> grad_input,
               void* workspace) {
  const auto method = launch.call.deterministic ? gather<Sites, S> : scatter<Sites, S>;
  if (grad_input.data) method(launch, sites, grad, grad_input, workspace);
  if (sites.grad_offset.data || sites.grad_mask.data) tap_gradients(launch, sites, grad, input);
}

// How many groups share a line of the cache. Blocks take those together.
inline Index groups_in_a_line(const Map& map, Index element_bytes) {
  constexpr int kLineBytes = 128;
  Index near = 1;
  while (map.groups % (2 * near) == 0 && 2 * near * map.depth * element_bytes <= kLineBytes) near *= 2;
  return near;
}

}  // namespace accelops::bilinear
