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

template <class Sites, class S>
void scatter(Launch& launch, const Sites& sites, Scalars<S> grad, Scalars<S> result, Index elements) {
  const bool half = result.dtype == ACCELOPS_FLOAT16 || result.dtype == ACCELOPS_BFLOAT16;
  S* const sums = half ? launch.workspace<S>(elements) : static_cast<S*>(result.data);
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
void gather(Launch& launch, const Sites& sites, Scalars<S> grad, Scalars<S> result, Index elements) {
  const Map& map = sites.map;
  const Index cells = Lists::cells(map, sites.batch), taps = sites.slots() * sites.taps;
  Index* const words = launch.workspace<Index>(cells + taps);
  const Lists lists{words, words + cells};
  launch.fill(lists.heads, 0xff, cells * sizeof(Index));
  launch.threads(Chain<Sites>{{}, sites, lists, sites.taps}, taps);
  launch.threads(SortLists{{}, lists}, cells);
  with_widest(result, map.depth, [&](auto access) {
    using V = decltype(access(result));
    const Index vectors = map.depth / V::kWidth;
    launch.threads(
        GatherLists<Sites, V>{
            {}, sites, lists, access(grad), access(result), sites.taps, vectors, map.width, map.height},
        elements / V::kWidth);
  });
}

}  // namespace accelops::bilinear
