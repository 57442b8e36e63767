// filtered_lrelu's entry points. Backward is a pass with given signs, whose resamplings are forward's transposed.
#include <algorithm>
#include <utility>

#include "filtered_lrelu_general.h"
#include "filtered_lrelu_tiles.h"
#include "ops/filtered_lrelu/arguments.h"
#include "partials.h"

namespace accelops::filtered_lrelu {
namespace {

enum Way { kTiles, kPointwise, kGeneral };

template <class S>
struct Pass {
  const Inputs& arguments;
  Resampling<S> up, down;
  Tensors<S> tensors;
  Scalars<S> grad_b;

  Index planes() const { return arguments.x.shape[0] * arguments.x.shape[1]; }
  Leaky<S> leaky() const { return {arguments.slope, arguments.gain, arguments.clamp}; }

  // Runs a kernel that has these `tensors`, with so many blocks for each plane, and adds up the bias's gradient.
  template <class Kernel>
  void run(Launch& launch, Kernel kernel, Index blocks, Index tile_bytes) const {
    BiasSums<S>& sums = kernel.tensors.bias_sums;
    sums.of_a_plane = blocks;
    if (grad_b.data) sums.partials = launch.workspace<S>(planes() * blocks);
    launch.blocks(kernel, planes() * blocks, tile_bytes);
    if (grad_b.data) finish_sums<S>(launch, sums.partials, arguments.x.shape[0] * blocks, {grad_b, sums.channels});
  }
};

template <int Up, bool RadialUp, int Down, bool RadialDown>
bool in_tiles(Launch& launch, const Pass<float>& pass) {
  using Kernel = FusedTiles<Up, RadialUp, Down, RadialDown>;
  const Resampling<float>& up = pass.up;
  const Resampling<float>& down = pass.down;
  if (!up.is(Kernel::kUpTaps, Up, 1) || up.filter.separable == RadialUp) return false;
  if (!down.is(Kernel::kDownTaps, 1, Down) || down.filter.separable == RadialDown) return false;
  const Point target{int(down.y.target), int(down.x.target)};
  const int width = Kernel::width(pass.tensors.signs.are_written());
  const Tiling tiling(target, {Kernel::kHeight, width}, Kernel::kMostWidth - width);
  if (!tiling.can_count(pass.planes())) return false;
  // Where the activation decides the signs, only powers of two may come before it, or its ties would move.
  const Inputs& arguments = pass.arguments;
  const bool given = pass.tensors.signs.given;
  const Kernel kernel{.tensors = pass.tensors,
                      .up_filter = up.filter,
                      .down_filter = down.filter,
                      .gain = float(up.gain * down.gain * (given ? arguments.gain : 1)),
                      .activation = {arguments.slope, given ? 1 : arguments.gain, arguments.clamp},
                      .source_size = {int(up.y.source), int(up.x.source)},
                      .target_size = target,
                      .up_padding = {int(up.y.padding), int(up.x.padding)},
                      .down_padding = {int(down.y.padding), int(down.x.padding)},
                      .tiling = tiling};
  pass.run(launch, kernel, tiling.of_a_plane(), Kernel::kBytes);
  return true;
}

bool pointwise(Launch& launch, const Pass<float>& pass) {
  const auto is_zero = [](Index side) { return side == 0; };
  const auto& padding = pass.arguments.padding;
  if (!pass.up.is(1, 1, 1) || !pass.down.is(1, 1, 1) || !std::all_of(padding.begin(), padding.end(), is_zero)) {
    return false;
  }
  const Index height = pass.up.y.source, width = pass.up.x.source;
  return with_widest(pass.tensors.source, width, [&](auto access) {
    using V = decltype(access(pass.tensors.source));
    const Index lanes = round_up(width, kSignGroup) / V::kWidth;
    const Index blocks = ceil_div(height * lanes, Pointwise<V>::kThreads);
    const Pointwise<V> kernel{.tensors = pass.tensors,
                              .source = access(pass.tensors.source),
                              .target = access(pass.tensors.target),
                              .up = pass.up.filter,
                              .down = pass.down.filter,
                              .leaky = pass.leaky(),
                              .width = width,
                              .lanes = lanes,
                              .blocks = blocks};
    pass.run(launch, kernel, blocks, team_scratch(kernel.kThreads, 1) * sizeof(float));
    return true;
  });
}

// StyleGAN3 upsamples by 2 or 4 and downsamples by 2, in configuration R with a radial filter. Backward swaps the two.
template <class S>
Way run(Launch& launch, const Pass<S>& pass) {
  if constexpr (sizeof(S) == 4) {
    constexpr bool kSeparable = false, kRadial = true;
    if (in_tiles<2, kSeparable, 2, kSeparable>(launch, pass) || in_tiles<4, kSeparable, 2, kSeparable>(launch, pass) ||
        in_tiles<2, kSeparable, 4, kSeparable>(launch, pass) || in_tiles<2, kSeparable, 2, kRadial>(launch, pass) ||
        in_tiles<4, kSeparable, 2, kRadial>(launch, pass) || in_tiles<2, kRadial, 2, kSeparable>(launch, pass) ||
        in_tiles<2, kRadial, 4, kSeparable>(launch, pass)) {
      return kTiles;
    }
    if (pointwise(launch, pass)) return kPointwise;
  }
  const Index along = ceil_div(pass.down.y.target, General<S>::kSide);
  const Index across = ceil_div(pass.down.x.target, General<S>::kSide);
  const Point chunks{General<S>::chunks_along(pass.down.y), General<S>::chunks_along(pass.down.x)};
  const General<S> kernel{pass.tensors, pass.up, pass.down, pass.leaky(), along, across, chunks};
  pass.run(launch, kernel, along * across, kernel.kBytes);
  return kGeneral;
}

// It has no tensors yet, but for the signs.
template <class S>
Pass<S> forward_pass(const Inputs& arguments, const Index* output, const TensorArgument& signs, bool given) {
  const auto axes = [&](int axis, Index padding, auto taps_of) {
    const Index fine = (output[axis] - 1) * arguments.down + taps_of(arguments.fd);
    return std::pair(FirAxis{arguments.x.shape[axis], fine, padding, arguments.up, 1, taps_of(arguments.fu)},
                     FirAxis{fine, output[axis], 0, 1, arguments.down, taps_of(arguments.fd)});
  };
  const auto [up_y, down_y] = axes(2, arguments.padding[2], Filter<S>::height);
  const auto [up_x, down_x] = axes(3, arguments.padding[0], Filter<S>::width);
  const bool mirrored = !arguments.flip_filter;
  const FineSigns fine_signs{static_cast<unsigned short*>(signs.data), up_y.target, ceil_div(up_x.target, kSignGroup),
                             given};
  return {.arguments = arguments,
          .up = {up_y, up_x, {arguments.fu, mirrored}, S(arguments.up * arguments.up)},
          .down = {down_y, down_x, {arguments.fd, mirrored}, 1},
          .tensors = {.signs = fine_signs, .bias_sums = {.channels = arguments.x.shape[1]}}};
}

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  static const char* const kNames[] = {"filtered_lrelu_tiles", "filtered_lrelu_pointwise", "filtered_lrelu_general"};
  const bool given = bool(arguments.fixed_signs);
  Pass<S> pass =
      forward_pass<S>(arguments, arguments.output.shape, given ? arguments.fixed_signs : arguments.signs, given);
  pass.tensors.source = scalars<S>(arguments.x);
  pass.tensors.bias = scalars<S>(arguments.b);
  pass.tensors.target = scalars<S>(arguments.output);
  return kNames[run(launch, pass)];
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  static const char* const kNames[] = {"filtered_lrelu_backward_tiles", "filtered_lrelu_backward_pointwise",
                                       "filtered_lrelu_backward_general"};
  const TensorArgument& signs = arguments.fixed_signs ? arguments.fixed_signs : arguments.signs;
  Pass<S> pass = forward_pass<S>(arguments, arguments.grad_output.shape, signs, /*given=*/true);
  std::swap(pass.up, pass.down);
  pass.up = pass.up.transposed();
  pass.down = pass.down.transposed();
  pass.tensors.source = scalars<S>(arguments.grad_output);
  pass.tensors.target = scalars<S>(arguments.grad_x);
  pass.grad_b = scalars<S>(arguments.grad_b);
  return kNames[run(launch, pass)];
}

}  // namespace
}  // namespace accelops::filtered_lrelu

ACCELOPS_ENTRY_POINTS(filtered_lrelu)
