// Depthwise convolution at stride 1 with a kernel of any size, which is bound by arithmetic.
//
// A thread sums four rows of a span, from a tile with its halo in shared memory: one vector of pixels and four of taps
// give it 64 multiply-adds. The weight's gradient is the same stencil, with a tile of `grad` for the kernel.
#pragma once

#include "lattice.h"

namespace accelops::depthwise_conv2d {

constexpr int kPatchRows = 4;
constexpr int kTileThreads = 256;

template <class S>
using Patch = Array<Span<S>, kPatchRows>;

// A filter in shared memory, whose rows are whole spans.
template <class S>
struct Filter {
  const S* taps;
  int pitch;
  Point size;
};

// sums[r][x] += filter[i][j] * image[r + i][x + j]. Rows for which `inside` is false hold only padding.
template <class S, class Inside>
DEVICE void add_stencil(Patch<S>& sums, const S* image, int pitch, Filter<S> filter, Inside inside) {
  constexpr int kN = kSpan<S>;
#pragma unroll 1
  for (int row = 0; row < filter.size.y + kPatchRows - 1; ++row) {
    if (!inside(row)) continue;
    const S *const line = image + row * pitch, *const taps = filter.taps + row * filter.pitch;
    Span<S> low = load_tile<kN>(line);
    const auto add_span = [&](int j, int count) {
      const Span<S> high = load_tile<kN>(line + j + kN);
      UNROLLED(r, kPatchRows) {
        if (!within(row - r, filter.size.y)) continue;
        const Span<S> weights = load_tile<kN>(taps - r * filter.pitch + j);
        UNROLLED(t, kN)
          UNROLLED(x, kN) {
            if (t < count) add_product(sums[r][x], weights[t], x + t < kN ? low[(x + t) % kN] : high[(x + t) % kN]);
          }
      }
      low = high;
    };
    int j = 0;
#pragma unroll 2
    for (; j + kN <= filter.size.x; j += kN) add_span(j, kN);
    if (j < filter.size.x) add_span(j, filter.size.x - j);  // taps of zero would still spread a NaN
  }
}

// The output or, with the kernel mirrored, the input's gradient. Where maps are small a block has several planes.
template <class S>
struct TileFilter {
  static constexpr int kThreads = kTileThreads, kBlocks = 3;
  Lattice<S> source, target;
  Scalars<S> weight, bias;
  Tile<S> tile;
  Tiling tiling;
  Point kernel, padding;
  SmallCount spans, bands, filter_pitch, filter_rows;
  bool mirrored;
  Count channels, multiplier;
  Index planes;  // of the target

  DEVICE void operator()(Index task) const {
    const Point corner = tiling.peel(task);
    const Point halo{corner.y - padding.y, corner.x - padding.x};
    const Index first = task * tile.planes, terms = mirrored ? Index(multiplier) : 1;
    int own = threadIdx.x;
    const int column = spans.peel(own) * kSpan<S>;
    const int row = bands.peel(own) * kPatchRows;
    const Point pixel = target.moved(corner, row, column);
    const bool live = own < tile.planes && first + own < planes && pixel.y < target.height && pixel.x < target.width;

    S* const filters = shared<S>() + tile.size();
    Patch<S> sums{};
    for (Index term = 0; term < terms; ++term) {
      if (term) __syncthreads();                    // the last term's tiles have been read
      const Index filtered = first * terms + term;  // the first plane of the convolution's output
      tile.template stage<1>(shared<S>(), source, mirrored ? filtered : multiplier.quotient(first), terms,
                             planes - first, halo);
      stage_filters(filters, filtered, terms);
      __syncthreads();
      if (!live) continue;
      const Filter<S> filter{filters + own * kernel.y * filter_pitch, filter_pitch, kernel};
      add_stencil(sums, shared<S>() + own * tile.area() + row * tile.pitch + column, tile.pitch, filter,
                  [&](int below) { return within(source.moved(halo, row + below, 0).y, source.height); });
    }
    if (!live) return;
    Index plane = first + own;
    const S start = bias.data ? bias[channels.peel(plane)] : 0;
    UNROLLED(r, kPatchRows)
      UNROLLED(x, kSpan<S>) sums[r][x] += start;
    target.write(first + own, pixel, Index(target.width) * target.step.y, 0, target.rows_from(pixel.y), sums);
  }

  DEVICE void stage_filters(S* filters, Index first, Index spacing) const {
    const int taps = kernel.y * kernel.x;
    for (int item = threadIdx.x; item < tile.planes * kernel.y * filter_pitch; item += blockDim.x) {
      int own = item;
      const int j = filter_pitch.peel(own);
      const int tap = filter_rows.peel(own) * kernel.x + j;
      Index plane = first + own * spacing;
      if (j < kernel.x) filters[item] = weight[channels.peel(plane) * taps + (mirrored ? taps - 1 - tap : tap)];
    }
  }
};

// Partial sums of the weight's gradient. A group of threads has a patch of taps each, and takes one band of rows of one
// sample's tile. The block keeps its channel through a slice of all tiles, and then adds up its groups.
template <class S>
struct TilePartials {
  static constexpr int kThreads = kTileThreads, kBlocks = 3;
  Lattice<S> input, grad;
  S* partials;
  Tile<S> input_tile, grad_tile;
  Tiling tiling;
  Point padding;
  SmallCount kernel_width, spans, patch_rows, bands;
  int taps, band_rows;
  Count slices, multiplier;
  Index batch, channels, inputs, units;

  DEVICE void operator()(Index task) const {
    const Index slice = slices.peel(task);
    const Index channel = task;
    int group = threadIdx.x;
    const int column = spans.peel(group) * kSpan<S>;
    const int row = patch_rows.peel(group) * kPatchRows;
    int own = group;
    const int top = bands.peel(own) * band_rows;

    S* const grads = shared<S>() + input_tile.size();
    Patch<S> sums{};
    for (Index unit = slice; unit < units; unit += slices) {
      Index sample = unit;
      const Point corner = tiling.peel(sample);
      const Point halo{corner.y - padding.y, corner.x - padding.x};
      sample *= grad_tile.planes;
      if (unit != slice) __syncthreads();  // the last tiles have been read
      input_tile.template stage<1>(shared<S>(), input, sample * inputs + multiplier.quotient(channel), inputs,
                                   batch - sample, halo);
      grad_tile.template stage<1>(grads, grad, sample * channels + channel, channels, batch - sample, corner);
      __syncthreads();
      const Point size{lesser(lesser(grad.rows_from(corner.y), int(grad_tile.rows)) - top, band_rows),
                       lesser(grad.columns_from(corner.x), grad_tile.pitch)};
      if (own >= grad_tile.planes || sample + own >= batch || size.y <= 0) continue;
      const Filter<S> filter{grads + own * grad_tile.area() + top * grad_tile.pitch, grad_tile.pitch, size};
      add_stencil(sums, shared<S>() + own * input_tile.area() + (top + row) * input_tile.pitch + column,
                  input_tile.pitch, filter,
                  [&](int below) { return within(input.moved(halo, top + row + below, 0).y, input.height); });
    }
    add_groups(sums, group, row, column, channel * taps * slices + slice);
  }

  DEVICE void add_groups(const Patch<S>& sums, int group, int row, int column, Index origin) const {
    const int pitch = spans * kSpan<S>, area = patch_rows * kPatchRows * pitch, groups = grad_tile.planes * bands;
    __syncthreads();  // the tiles have been read
    if (group < groups)
      UNROLLED(r, kPatchRows) store_tile(shared<S>() + group * area + (row + r) * pitch + column, sums[r]);
    __syncthreads();
    for (int tap = threadIdx.x; tap < taps; tap += blockDim.x) {
      int i = tap;
      const int j = kernel_width.peel(i);
      S total = 0;
      for (int other = 0; other < groups; ++other) total += shared<S>()[other * area + i * pitch + j];
      partials[origin + tap * slices] = total;
    }
  }
};

}  // namespace accelops::depthwise_conv2d
