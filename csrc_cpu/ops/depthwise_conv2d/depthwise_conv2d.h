// A depthwise convolution's geometry, and how it is cut into tiles.
#pragma once

#include <numeric>

#include "canvas.h"
#include "ops/depthwise_conv2d/arguments.h"
#include "stencil.h"
#include "window.h"

namespace accelops::depthwise_conv2d {

using stencil::Line;

constexpr Index kMostColumns = 224;        // of a tile: long runs of memory
constexpr Index kTileBytes = 96 << 10;     // a task's canvases together stay in L2, beside the next task's pixels
constexpr Index kBandBytes = 192 << 10;    // the same for its rows of both maps, where it needs no canvases
constexpr Index kMostTileBytes = 1 << 20;  // for a window that large, its taps are taken in several chunks
constexpr Index kSmallBytes = 48 << 10;    // small maps share a tile up to this size, which spreads its set-up
constexpr Index kPixelBytes = 1024;     // in channels-last a task takes whole pixels up to this size, and so long runs
constexpr Index kMostDirectTaps = 128;  // a larger window repays the copy to a canvas, where its pixels stay in L1
constexpr Index kStreamedBytes = 16 << 20;  // with its source, such a target fills the last cache
constexpr Index kPendingTerms = 1024;       // then they go on in double: a batch's pixels can stall a sum in float

// The input's gradient is `transposed`: its tiles are of the input, and their source is the output's gradient.
struct PassAxis : WindowAxis<Index> {
  bool transposed = false;

  Index length() const { return transposed ? size : outputs; }
  Range source_map() const { return {0, transposed ? outputs : size}; }

  Range source(Range pixels, Range taps) const {
    const Index near = taps.begin * dilation - padding, far = (taps.end - 1) * dilation - padding;
    if (!transposed) return {pixels.begin * stride + near, (pixels.end - 1) * stride + far + 1};
    return {ceil_div(pixels.begin - far, stride), ceil_div(pixels.end - near, stride)};
  }
  Index source_size(Index pixels, Index taps) const {
    const Index window = (taps - 1) * dilation;
    return transposed ? (pixels - 1 + window) / stride + 1 : (pixels - 1) * stride + window + 1;
  }

  // Pixels of the input that are a stride apart meet the same taps: those that reach a whole pixel of the output.
  Index phases(Range pixels) const { return transposed ? std::min(stride, pixels.size()) : 1; }

  // One phase of a tile, counted from the first of its pixels, of its taps and of its source.
  Line phase(Index index, Range pixels, Range taps) const {
    const Index origin = source(pixels, taps).begin;
    Line line{};
    line.filled = {-origin, source_map().end - origin};
    if (!transposed) {
      line.targets = pixels.size();
      line.target_step = stride;
      line.pixel_step = 1;
      line.terms = taps.size();
      line.term_step = dilation;
      line.tap_step = 1;
      return line;
    }
    const Index common = std::gcd(stride, dilation), period = stride / common;
    const auto reach = [&](Index tap) { return pixels.begin + index + padding - tap * dilation; };
    Index last = taps.end - 1;
    while (last >= taps.begin && reach(last) % stride) --last;
    line.targets = ceil_div(pixels.size() - index, stride);
    line.target_step = 1;
    line.pixel = index;
    line.pixel_step = stride;
    line.terms = ceil_div(last + 1 - taps.begin, period);
    line.term_step = dilation / common;
    line.first = reach(last) / stride - origin;
    line.tap = last - taps.begin;
    line.tap_step = -period;
    return line;
  }
};

// A weight or a bias as (1, C * M, kh, kw).
inline Tensor as_map(Tensor tensor) {
  tensor.strides[1] = tensor.strides[0];
  for (int axis : {2, 3}) tensor.shape[axis] = std::max<Index>(tensor.shape[axis], 1);
  return tensor;
}

struct Problem {
  Tensor input, weight, bias, output;  // `output` is its gradient in backward
  Index batch, channels, multiplier;
  PassAxis y, x;

  Problem(const Inputs& arguments, const Tensor& output)
      : input(arguments.input),
        weight(as_map(arguments.weight)),
        bias(as_map(arguments.bias)),
        output(output),
        batch(input.shape[0]),
        channels(input.shape[1]),
        multiplier(output.shape[1] / channels),
        y{window_axis<Index>(arguments, 0, input.shape[2], output.shape[2], weight.shape[2])},
        x{window_axis<Index>(arguments, 1, input.shape[3], output.shape[3], weight.shape[3])} {}

  const Tensor& target() const { return y.transposed ? input : output; }
  const Tensor& source() const { return y.transposed ? output : input; }

  double multiply_adds() const {
    return double(batch) * output.shape[1] * y.outputs * x.outputs * std::max<Index>(y.kernel * x.kernel, 8);
  }
};

// What a task works on at one time: a tile of one sample, for a few vectors of the input's channels.
struct Item {
  Index n;
  Range channels, ys, xs;
};

template <class T>
struct Tiling {
  struct Sides {
    Index pixels, taps;
  } y, x;
  Index depth = 1;   // vectors of channels
  bool interleaved;  // channels are side by side in memory
  bool direct;       // and the maps are used where they lie

  // At most `most_parts` threads can share a group of channels.
  Tiling(const Problem& problem, const Launch& launch, Index most_parts = INT32_MAX)
      : y{problem.y.length(), problem.y.kernel},
        x{problem.x.length(), problem.x.kernel},
        interleaved(problem.input.strides[1] == 1 || problem.output.strides[1] == 1),
        direct(needs_no_canvases(problem)) {
    direct ? fit_in_place(problem) : fit_canvases(problem);
    // Threads share no cache line, and a last vector that overlaps has its neighbour in the same group.
    const Index least = std::max<Index>(kCacheLine / ACCELOPS_VECTOR_BYTES, direct ? 2 : 1);
    const Index vectors = ceil_div(problem.channels, kLanes<T>);
    const auto tasks = [&] { return std::min(items(problem), groups(problem) * std::max<Index>(most_parts, 1)); };
    while (tasks() < launch.threads() && depth > least) depth = std::max(even_size(vectors, depth - 1), least);
    while (!launch.balanced(items(problem)) && y.pixels > 1) y.pixels = even_size(problem.y.length(), y.pixels - 1);
  }

  // Whether the target is stored past the cache, where it would not stay anyway. That takes pairs of vectors that fill
  // whole cache lines, and repays only a window that waits for memory.
  bool streams(const Problem& problem) const {
    const Tensor& target = problem.target();
    const Index pixel_bytes = problem.channels * target.element_bytes();
    const bool aligned = (reinterpret_cast<uintptr_t>(target.data) | pixel_bytes) % kCacheLine == 0;
    return direct && aligned && stencil::pairs_up<T>(problem.channels) && problem.x.kernel <= stencil::kShortRun &&
           target.bytes() >= kStreamedBytes;
  }

  Index groups(const Problem& problem) const { return ceil_div(problem.channels, depth * kLanes<T>); }
  Index tiles(const Problem& problem) const {
    return ceil_div(problem.y.length(), y.pixels) * ceil_div(problem.x.length(), x.pixels);
  }
  Index items(const Problem& problem) const { return problem.batch * groups(problem) * tiles(problem); }

  // In the order of memory.
  Item item(const Problem& problem, Index index) const {
    Item item;
    if (interleaved) item.channels = next_piece(index, problem.channels, depth * kLanes<T>);
    item.xs = next_piece(index, problem.x.length(), x.pixels);
    item.ys = next_piece(index, problem.y.length(), y.pixels);
    if (!interleaved) item.channels = next_piece(index, problem.channels, depth * kLanes<T>);
    item.n = index;
    if (direct && groups(problem) > 1) {  // the last group gets a whole vector
      const Index last = problem.channels - kLanes<T>;
      item.channels.begin = std::min(item.channels.begin, last);
      if (item.channels.end < problem.channels) item.channels.end = std::min(item.channels.end, last);
    }
    return item;
  }

  // The index of the rank'th item of one group of channels.
  Index index_of(const Problem& problem, Index group, Index rank) const {
    const Index inner = interleaved ? 1 : tiles(problem);
    return (rank / inner * groups(problem) + group) * inner + rank % inner;
  }

 private:
  static double sheet_bytes(Index rows, Index columns) { return double(rows) * (columns | 1) * ACCELOPS_VECTOR_BYTES; }

  double bytes(const Problem& problem) const {
    const Index rows = problem.y.source_size(y.pixels, y.taps), columns = problem.x.source_size(x.pixels, x.taps);
    return (sheet_bytes(rows, columns) + sheet_bytes(y.pixels, x.pixels) + 2 * sheet_bytes(y.taps, x.taps)) * depth;
  }

  static bool needs_no_canvases(const Problem& problem) {
    return problem.input.strides[1] == 1 && problem.output.strides[1] == 1 && problem.multiplier == 1 &&
           (kMasks || problem.channels >= kLanes<T>) && (kConvertsHalves || problem.output.dtype == kDtype<T>) &&
           problem.y.kernel * problem.x.kernel <= kMostDirectTaps;
  }

  void fit_columns(Index most) { x.pixels = std::min(round_up(even_size(x.pixels, most), stencil::kStrip), x.pixels); }

  // All channels, so that a thread arranges the weight once and follows the order of memory.
  void fit_in_place(const Problem& problem) {
    const Index vectors = ceil_div(problem.channels, kLanes<T>);
    depth = even_size(vectors, Index(kMostTileBytes / sheet_bytes(y.taps, x.taps)));
    const double sources = problem.y.transposed ? 1 : double(problem.y.stride) * problem.x.stride;  // for each target
    const double pixel_bytes = (1 + sources) * depth * kLanes<T> * problem.output.element_bytes();
    fit_columns(Index(kBandBytes / pixel_bytes));
    y.pixels = even_size(y.pixels, std::max(Index(kBandBytes / pixel_bytes / x.pixels), Index{2}));
  }

  void fit_canvases(const Problem& problem) {
    fit_columns(kMostColumns);
    depth = std::max(Index(kSmallBytes / bytes(problem)), interleaved ? kPixelBytes / ACCELOPS_VECTOR_BYTES : 1);
    depth = std::clamp<Index>(depth, 1, 32);
    const Index vectors = ceil_div(problem.channels, kLanes<T>);
    depth = even_size(vectors, depth);

    // A thin tile reads its halo again and again, so it stays a few windows tall.
    const Index least = 2 * problem.y.span() / (problem.y.transposed ? 1 : problem.y.stride) + 2;
    const Index fitting = Index(kTileBytes / bytes(problem) * y.pixels);
    y.pixels = even_size(y.pixels, std::max(least, fitting));
    while (bytes(problem) > 4 * kTileBytes && depth > 4) depth = even_size(vectors, depth - 1);
    while (bytes(problem) > kMostTileBytes) halve_something(problem);
  }

  // Whichever saves the most memory.
  void halve_something(const Problem& problem) {
    Index* best = nullptr;
    double least = 0;
    for (Index* size : {&depth, &y.taps, &x.taps, &y.pixels, &x.pixels}) {
      const Index before = std::exchange(*size, ceil_div(*size, 2));
      if (before > 1 && (!best || bytes(problem) < least)) {
        best = size;
        least = bytes(problem);
      }
      *size = before;
    }
    *best = ceil_div(*best, 2);
  }
};

}  // namespace accelops::depthwise_conv2d
