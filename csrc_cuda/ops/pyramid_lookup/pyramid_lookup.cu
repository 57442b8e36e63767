// The lookup's entry points. Neither needs workspace.
#include "pyramid_lookup_gradients.h"
#include "pyramid_lookup_products.h"

namespace accelops::pyramid_lookup {
namespace {

template <class S>
S* data_of(const TensorArgument& tensor) {
  return static_cast<S*>(tensor.data);
}

template <class S>
Levels<S> levels_of(const TensorArgument& fine, const TensorArgument& coarse) {
  return {data_of<S>(fine), data_of<S>(coarse)};
}

// Calls body(V{}) with accesses of 16 bytes if they are `wanted` and the float32 channels divide into them, and
// otherwise of one element. It says which.
template <class S, class Body>
bool with_access(const Problem<S>& problem, bool wanted, Body body) {
  if constexpr (sizeof(S) == 4) {
    if (wanted && problem.channels % kSpan<S> == 0) {
      body(Vectors<S>{});
      return true;
    }
  }
  body(Vectors<S, 1>{});
  return false;
}

template <class Kernel>
void run(Launch& launch, const Kernel& kernel, Index tasks) {
  launch.blocks(kernel, tasks, sizeof(typename Kernel::Shared));
}

template <class V, class S>
Products<V> products(const Problem<S>& problem, const Inputs& inputs) {
  return {problem, levels_of<S>(inputs.fine, inputs.coarse), Tiles(problem.size)};
}

template <class S>
void sum_by_tiles(Launch& launch, const BackwardArguments& arguments, const Problem<S>& problem, Levels<S> grads) {
  const bool adds = grads.fine || grads.coarse;
  if (!adds && !arguments.grad_queries) return;
  if (grads.fine) launch.clear(arguments.grad_fine);
  if (grads.coarse) launch.clear(arguments.grad_coarse);
  // Where an atomic adds one element, neighbouring lanes should have neighbouring channels.
  with_access(problem, !adds || launch.has_vector_atomics(), [&](auto access) {
    using V = decltype(access);
    const Tiles tiles(problem.size);
    const Index slabs = ceil_div(problem.channels, Slab<V>::kSlab);
    const TileGradients<V> kernel{.problem = problem,
                                  .levels = levels_of<S>(arguments.fine, arguments.coarse),
                                  .grad_levels = grads,
                                  .tiles = tiles,
                                  .slabs = slabs,
                                  .grad = data_of<S>(arguments.grad_output),
                                  .grad_queries = data_of<S>(arguments.grad_queries)};
    run(launch, kernel, arguments.queries.shape[0] * tiles.count() * slabs);
  });
}

template <class S>
void gather_levels(Launch& launch, const BackwardArguments& arguments, const Problem<S>& problem, Levels<S> grads) {
  for (int level = 0; level < problem.levels; ++level) {
    S* const grad_level = level ? grads.coarse : grads.fine;
    if (!grad_level) continue;
    with_access(problem, /*wanted=*/true, [&](auto access) {
      using V = decltype(access);
      const Tiles tiles(problem.size_of(level));
      const Index slabs = ceil_div(problem.channels, Slab<V>::kSlab);
      const GatherLevel<V> kernel{problem, tiles, slabs, level, data_of<S>(arguments.grad_output), grad_level};
      run(launch, kernel, arguments.queries.shape[0] * tiles.count() * slabs);
    });
  }
}

}  // namespace

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem<S> problem(arguments);
  const Index panes = problem.panes_across();
  const bool vectors = with_access(problem, /*wanted=*/true, [&](auto access) {
    using V = decltype(access);
    const LookUp<V> kernel{products<V>(problem, arguments), problem.levels, panes, data_of<S>(arguments.output)};
    run(launch, kernel, arguments.queries.shape[0] * kernel.tiles.count() * panes * panes * problem.levels);
  });
  return vectors ? "pyramid_lookup_vectors" : "pyramid_lookup_scalars";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem<S> problem(arguments);
  if (arguments.grad_coords) {
    with_access(problem, /*wanted=*/true, [&](auto access) {
      using V = decltype(access);
      const CoordsGradient<V> kernel{products<V>(problem, arguments), data_of<S>(arguments.grad_output),
                                     data_of<S>(arguments.grad_coords)};
      run(launch, kernel, arguments.queries.shape[0] * kernel.tiles.count());
    });
  }
  const Levels<S> grads = levels_of<S>(arguments.grad_fine, arguments.grad_coarse);
  if (!launch.call.deterministic) {
    sum_by_tiles(launch, arguments, problem, grads);
    return "pyramid_lookup_backward_atomics";
  }
  sum_by_tiles(launch, arguments, problem, Levels<S>{});
  gather_levels(launch, arguments, problem, grads);
  return "pyramid_lookup_backward_gather";
}

}  // namespace accelops::pyramid_lookup

ACCELOPS_ENTRY_POINTS(pyramid_lookup)
