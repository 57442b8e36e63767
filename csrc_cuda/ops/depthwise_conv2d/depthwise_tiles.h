// Depthwise convolution at stride 1 with a kernel of any size, which is bound by arithmetic.
//
// A thread sums four rows of a span, from a tile with its halo in shared memory: three vectors of pixels and two of
// taps give it 128 multiply-adds. The weight's gradient is the same stencil, with a tile of `grad` for the kernel.
#pragma once

#include "depthwise_general.h"
#include "depthwise_lattice.h"
#include "depthwise_stencil.h"

namespace accelops::depthwise_conv2d {

constexpr int kPatchRows = 4;
constexpr int kTileThreads = 256;

template <class S>
using Patch = Stencil<S, 1, kPatchRows, kSpan<S>, 2 * kSpan<S>>;

// A stencil may read one span past the end of a row, and so of the last tile. It uses none of that.
template <class S>
constexpr int kSlack = kSpan<S>;

template <class S>
DEVICE Array<Span<S>, kPatchRows> spans_of(const Patch<S>& patch, S start = 0) {
  Array<Span<S>, kPatchRows> spans;
  UNROLLED(r, kPatchRows)
    UNROLLED(x, kSpan<S>) spans[r][x] = patch.sums[r][x][0] + start;
  return spans;
}

// A filter in shared memory, whose rows are whole spans.
template <class S>
struct Filter {
  const S* taps;
  int pitch;
  Point size;
};

// The image is a tile of the `map`, and its first row is the map's row `y`. Rows that hold only padding are skipped.
template <class S>
DEVICE void add_stencil(Patch<S>& patch, const S* image, int pitch, Filter<S> filter, const Lattice<S>& map, int y) {
  const Interval inside{(greater(-y, 0) + map.step.y - 1) / map.step.y, map.rows_from(y)};
  const Interval met = Patch<S>::rows_that_meet(inside, filter.size.y);
  if (met.begin >= met.end) return;
#pragma unroll 1
  for (int j = 0; j < filter.size.x; j += Patch<S>::kTaps) {
    patch.add(TileLines<S, 1, Patch<S>::kLine>{image + met.begin * pitch + j, pitch},
              TileLines<S, 1, Patch<S>::kTaps>{filter.taps + met.begin * filter.pitch + j, filter.pitch},
              met.end - met.begin, filter.size.x - j);
  }
}

// The output or, with the kernel mirrored, the input's gradient. Where maps are small a block has several planes.
template <class S>
struct TileFilter {
  static constexpr int kThreads = kTileThreads, kBlocks = 2;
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

    Patch<S> patch{};
#pragma unroll 1
    for (Index term = 0; term < terms; ++term) {
      if (term) __syncthreads();  // the last term's tiles have been read
      reread(*this).stage(first, term, terms, halo);
      __syncthreads();
      if (!live) continue;
      const Filter<S> filter{shared<S>() + tile.size() + own * kernel.y * filter_pitch, filter_pitch, kernel};
      add_stencil(patch, shared<S>() + own * tile.area() + row * tile.pitch + column, tile.pitch, filter, source,
                  source.moved(halo, row, 0).y);
    }
    if (live) reread(*this).store(patch, first + own, pixel);
  }

  DEVICE void stage(Index first, Index term, Index terms, Point halo) const {
    const Index filtered = first * terms + term;  // the first plane of the convolution's output
    tile.stage(shared<S>(), source, mirrored ? filtered : multiplier.quotient(first), terms, planes - first, halo);
    stage_filters(shared<S>() + tile.size(), filtered, terms);
  }

  DEVICE void stage_filters(S* filters, Index first, Index spacing) const {
    const int taps = kernel.y * kernel.x;
    weight.template typed<1>([&](auto elements) {
      fill_tile(elements, filters, tile.planes * kernel.y * filter_pitch, [&](int item) {
        const int j = filter_pitch.peel(item);
        const int tap = filter_rows.peel(item) * kernel.x + j;
        Index plane = first + item * spacing;
        return Origin{channels.peel(plane) * taps + (mirrored ? taps - 1 - tap : tap), j < kernel.x};
      });
    });
  }

  DEVICE void store(const Patch<S>& patch, Index plane, Point pixel) const {
    Index sample = plane;
    const S start = bias.at_if(channels.peel(sample), bias.data);
    target.write(plane, pixel, spans_of(patch, start));
  }
};

// Partial sums of the weight's gradient. A group of threads has a patch of taps each, and takes one band of rows of one
// sample's tile. The block keeps its channel through a slice of all tiles, and then adds up its groups.
template <class S>
struct TilePartials {
  static constexpr int kThreads = kTileThreads, kBlocks = 2;
  Lattice<S> input, grad;
  PartialRows<S> partials;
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

    Patch<S> patch{};
#pragma unroll 1
    for (Index unit = slice; unit < units; unit += slices) {
      reread(*this).add_unit(patch, unit, channel, own, top, {row, column});
      __syncthreads();  // the tiles have been read
    }
    reread(*this).add_groups(patch, group, row, column, partials.of_weight(slice) + channel * taps);
  }

  DEVICE void add_unit(Patch<S>& patch, Index unit, Index channel, int own, int top, Point tap) const {
    Index sample = unit;
    const Point corner = tiling.peel(sample);
    const Point halo{corner.y - padding.y, corner.x - padding.x};
    sample *= grad_tile.planes;
    S* const grads = shared<S>() + input_tile.size();
    input_tile.stage(shared<S>(), input, sample * inputs + multiplier.quotient(channel), inputs, batch - sample, halo);
    grad_tile.stage(grads, grad, sample * channels + channel, channels, batch - sample, corner);
    __syncthreads();
    const Point size{lesser(lesser(grad.rows_from(corner.y), int(grad_tile.rows)) - top, band_rows),
                     lesser(grad.columns_from(corner.x), grad_tile.pitch)};
    if (own >= grad_tile.planes || sample + own >= batch) return;
    const Filter<S> filter{grads + own * grad_tile.area() + top * grad_tile.pitch, grad_tile.pitch, size};
    add_stencil(patch, shared<S>() + own * input_tile.area() + (top + tap.y) * input_tile.pitch + tap.x,
                input_tile.pitch, filter, input, input.moved(halo, top + tap.y, 0).y);
  }

  DEVICE void add_groups(const Patch<S>& patch, int group, int row, int column, S* totals) const {
    const int pitch = spans * kSpan<S>, area = patch_rows * kPatchRows * pitch, groups = grad_tile.planes * bands;
    const auto sums = spans_of(patch);
    if (group < groups)
      UNROLLED(r, kPatchRows) store_tile(shared<S>() + group * area + (row + r) * pitch + column, sums[r]);
    __syncthreads();
    for (int tap = threadIdx.x; tap < taps; tap += blockDim.x) {
      int i = tap;
      const int j = kernel_width.peel(i);
      S total = 0;
      for (int other = 0; other < groups; ++other) total += shared<S>()[other * area + i * pitch + j];
      totals[tap] = total;
    }
  }
};

}  // namespace accelops::depthwise_conv2d
