// Correlation's entry points: which kernels a call gets, and their arguments.
#include <climits>
#include <map>

#include "correlation_general.h"
#include "correlation_matrices.h"
#include "correlation_tiles.h"
#include "ops/correlation/arguments.h"

namespace accelops::correlation {
namespace {

constexpr Index kMostStep = 8;         // lattices any sparser leave tiles and cache lines mostly empty
constexpr int kUsualBytes = 48 << 10;  // of shared memory, for a kernel that has not asked for more

// `volume` is the output or its gradient.
Geometry geometry(const Inputs& arguments, const TensorArgument& volume) {
  const Index* shape = arguments.input1.shape;
  const auto axis = [&](int i) {
    const Window window = window_axis<Count>(arguments, i, shape[2 + i], volume.shape[3 + i], arguments.kernel_size[i]);
    return PatchAxis{window, arguments.patch_size[i], arguments.dilation_patch[i]};
  };
  return {shape[0], shape[1], axis(0), axis(1)};
}

template <class S>
Features<S> features(const Geometry& g, const TensorArgument& tensor) {
  const Index area = g.y.size * g.x.size;
  return is_contiguous(tensor) ? Features<S>{scalars<S>(tensor), area, 1}
                               : Features<S>{scalars<S>(tensor), 1, g.channels};
}

// With a stride that divides the step, every pixel that is read lies on the lattice of some output. Every place in a
// sample must also be an `Offset`.
bool tiles_fit(const Geometry& g) {
  const auto fits = [](const PatchAxis& a) {
    return a.kernel == 1 && a.padding == 0 && a.step <= kMostStep && a.step % a.stride == 0 && a.size < kMostSide;
  };
  const Index largest_sample =
      greater(g.channels * g.y.size * g.x.size, g.y.patch * g.x.patch * g.y.outputs * g.x.outputs);
  return fits(g.y) && fits(g.x) && g.channels < kMostSide && largest_sample <= UINT_MAX;
}

// Calls body(Constant<Dilation>()).
template <class S, class Body>
bool with_dilation(const Geometry& g, Body body) {
  if constexpr (sizeof(S) == 4) {
    if (g.x.step == 2 && g.x.stride == 1) return body(Constant<2>());
  }
  return body(Constant<1>());
}

// Calls body(T(), Constant<Dilation>()) for the call's dtype.
template <class S, class Body>
bool with_type_and_dilation(const Launch& launch, const Geometry& g, Body body) {
  return with_dilation<S>(g, [&](auto dilation) {
    if constexpr (sizeof(S) == 4) {
      return with_element(launch.call.dtype, [&](auto type) { return body(type, dilation); });
    } else {
      return body(S(), dilation);
    }
  });
}

// The outputs from one pixel of a lattice to the next.
template <int Dilation>
Point lattice_step(const Geometry& g) {
  return {int(g.y.step / g.y.stride), int(g.x.step / g.x.stride / Dilation)};
}

template <class S, int Dilation>
Map<S> feature_map(const Geometry& g, const TensorArgument& tensor) {
  const Features<S> f = features<S>(g, tensor);
  const bool along_rows = f.pixel == 1 && g.x.step == Dilation && g.x.size % kQuad == 0;
  const bool along_channels = f.pixel > 1 && g.channels % kQuad == 0;
  const Quads quads = along_rows ? Quads::kAlongRows : along_channels ? Quads::kAlongChannels : Quads::kNone;
  const Offset row = Offset(g.y.stride * g.x.size * f.pixel), column = Offset(g.x.stride * f.pixel);
  const Point step = lattice_step<Dilation>(g);
  const Index sample = g.channels * g.y.size * g.x.size;
  return {f.tensor, sample, 0, Offset(f.plane), step.y * row, step.x * column, row, column, quads};
}

template <class S, int Dilation>
Map<S> volume_map(const Geometry& g, const TensorArgument& tensor) {
  const Offset row = Offset(g.x.outputs), plane = Offset(g.y.outputs) * row;
  const Point step = lattice_step<Dilation>(g);
  const Quads quads = step.x == 1 && row % kQuad == 0 ? Quads::kAlongRows : Quads::kNone;
  return {scalars<S>(tensor), g.y.patch * g.x.patch * plane, 0, plane, step.y * row, Offset(step.x), row, 1, quads};
}

template <class Kernel, int Dilation>
Sites sites_of(const Geometry& g) {
  return {{int(g.y.outputs), int(g.x.outputs)}, lattice_step<Dilation>(g), {Kernel::kRows, Kernel::kColumns}};
}

template <class Kernel, int Dilation>
Patch<Kernel::kSteps, Dilation> patch_of(const Geometry& g) {
  return {{int(g.y.patch), int(g.x.patch)}, {-int(g.y.centre()), -int(g.x.centre())}};
}

// It is false, and nothing runs, if the tasks outnumber an int or the device lacks the shared memory.
template <class Kernel>
bool launch_tiles(Launch& launch, const Kernel& kernel, Index tasks) {
  static_assert(Kernel::kBytes <= 64 << 10, "Turing and AMD's devices have no more");
  if (tasks > INT_MAX) return false;
  constexpr auto kLimit = cudaFuncAttributeMaxDynamicSharedMemorySize;
  if (Kernel::kBytes > kUsualBytes && cudaFuncSetAttribute(run_task<Kernel>, kLimit, Kernel::kBytes) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    return false;
  }
  launch.blocks(kernel, tasks, Kernel::kBytes);
  return true;
}

template <class Kernel, class S, int Dilation>
bool launch_volume(Launch& launch, const Geometry& g, const ForwardArguments& arguments) {
  const Sites sites = sites_of<Kernel, Dilation>(g);
  const auto patch = patch_of<Kernel, Dilation>(g);
  const Index bands = Kernel::bands(patch.size.y);
  const Kernel kernel{{feature_map<S, Dilation>(g, arguments.input1), feature_map<S, Dilation>(g, arguments.input2),
                       volume_map<S, Dilation>(g, arguments.output), sites, patch, patch.chunks(), bands,
                       int(g.channels)}};
  return launch_tiles(launch, kernel, g.batch * sites.in_a_sample() * bands * patch.chunks());
}

template <class Kernel, class S, int Dilation>
auto side_of(const Geometry& g, const BackwardArguments& arguments, bool second) {
  typename Gathers<S, Kernel::kSteps, Dilation>::Side side;
  Map<S>& weights = side.weights;
  weights = volume_map<S, Dilation>(g, arguments.grad_output);
  side.weight_rows = Offset(g.x.patch) * weights.plane;
  side.other = feature_map<S, Dilation>(g, second ? arguments.input1 : arguments.input2);
  side.result = feature_map<S, Dilation>(g, second ? arguments.grad_input2 : arguments.grad_input1);
  side.patch = patch_of<Kernel, Dilation>(g);
  side.shifted = second;
  if (!second) return side;

  // Displacement 0 is then the last plane, and each further one also moves by a pixel.
  Point& lowest = side.patch.lowest;
  lowest = {1 - side.patch.size.y - lowest.y, 1 - side.patch.size.x - lowest.x};
  weights.origin =
      Offset(weights.sample) - weights.plane + lowest.y * weights.row + lowest.x * Dilation * weights.column;
  weights.plane = Dilation * weights.column - weights.plane;
  side.weight_rows = weights.row - side.weight_rows;
  return side;
}

template <class Kernel, class S, int Dilation>
bool launch_gathers(Launch& launch, const Geometry& g, const BackwardArguments& arguments) {
  const Sites sites = sites_of<Kernel, Dilation>(g);
  const Index sides = bool(arguments.grad_input1) + bool(arguments.grad_input2);
  const Index chunks = ceil_div(g.channels, Kernel::kChannels);
  const auto first = side_of<Kernel, S, Dilation>(g, arguments, /*second=*/!arguments.grad_input1);
  const auto last = side_of<Kernel, S, Dilation>(g, arguments, /*second=*/bool(arguments.grad_input2));
  const Kernel kernel{{{first, last}, sides, chunks, sites, int(g.channels)}};
  return launch_tiles(launch, kernel, g.batch * sites.in_a_sample() * chunks * sides);
}

bool takes_matrix_units(const Launch& launch) {
  const int dtype = int(launch.call.dtype), device = int(launch.call.device);
  if (dtype != ACCELOPS_FLOAT16 && dtype != ACCELOPS_BFLOAT16) return false;
  static thread_local std::map<int, matrix::Dtypes> known;
  if (!known.count(device)) known[device] = matrix::multiplied(run_task<MatrixVolume<1>>, device);
  const bool multiplies = dtype == ACCELOPS_FLOAT16 ? known[device].float16 : known[device].bfloat16;
  return multiplies && launch.chooses("matrix_units", true);
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Geometry g = geometry(arguments, arguments.output);
  const auto matrices = [&](auto dilation) {
    return launch_volume<MatrixVolume<dilation>, float, dilation>(launch, g, arguments);
  };
  const auto tiles = [&](auto type, auto dilation) {
    return launch_volume<TiledVolume<decltype(type), dilation>, S, dilation>(launch, g, arguments);
  };
  if (tiles_fit(g) && takes_matrix_units(launch) && with_dilation<S>(g, matrices)) return "correlation_matrices";
  if (tiles_fit(g) && with_type_and_dilation<S>(launch, g, tiles)) return "correlation_tiles";
  const auto input1 = features<S>(g, arguments.input1), input2 = features<S>(g, arguments.input2);
  launch.threads(GeneralVolume<S>{{}, g, input1, input2, scalars<S>(arguments.output)}, arguments.output.elements());
  return "correlation_general";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Geometry g = geometry(arguments, arguments.grad_output);
  const auto matrices = [&](auto dilation) {
    return launch_gathers<MatrixGather<dilation>, float, dilation>(launch, g, arguments);
  };
  const auto tiles = [&](auto type, auto dilation) {
    return launch_gathers<TiledGather<decltype(type), dilation>, S, dilation>(launch, g, arguments);
  };
  if (tiles_fit(g) && (arguments.grad_input1 || arguments.grad_input2)) {
    for (const TensorArgument* grad_input : {&arguments.grad_input1, &arguments.grad_input2}) {
      if (*grad_input && g.y.stride * g.x.stride > 1) launch.clear(*grad_input);  // the pixels between the lattices
    }
    if (takes_matrix_units(launch) && with_dilation<S>(g, matrices)) return "correlation_backward_matrices";
    if (with_type_and_dilation<S>(launch, g, tiles)) return "correlation_backward_tiles";
  }
  for (const bool second : {false, true}) {
    const TensorArgument& grad_input = second ? arguments.grad_input2 : arguments.grad_input1;
    if (!grad_input) continue;
    const auto grad = scalars<S>(arguments.grad_output);
    const auto other = features<S>(g, second ? arguments.input1 : arguments.input2);
    launch.threads(GeneralGather<S>{{}, g, grad, other, scalars<S>(grad_input), second}, grad_input.elements());
  }
  return "correlation_backward_general";
}

// The inputs may have either layout.
void choose_layouts(const ForwardArguments&) {}

void choose_layouts(const BackwardArguments& arguments) {
  ask_for(Layout::kContiguous, {arguments.grad_input1, arguments.grad_input2});
}

}  // namespace
}  // namespace accelops::correlation

ACCELOPS_ENTRY_POINTS(correlation)
ACCELOPS_CHANNELS_LAST(correlation)
