// Correlation with a window of one pixel, from shared-memory tiles of the maps' lattices.
//
// A thread owns a span of pixels and nine displacements along a row. Their products need only the span and eight more
// pixels of the second map, so it loads three vectors for 36 multiply-adds. Larger patches go nine by nine.
#pragma once

#include "lattice.h"

namespace accelops::correlation {

constexpr int kSteps = 9;  // displacements along a row at once: a radius of 4, as in PWC-Net
constexpr int kSpans = 8;  // in a tile's row: 128 bytes, which is each bank once

template <class S>
constexpr int kColumns = kSpans * kSpan<S>;
template <class S>
constexpr int kReach = kSpan<S> + kSteps - 1;  // the pixels that a thread reads
template <class S>
constexpr int kPitch = kColumns<S> + kSteps - 1;

// The displacements, numbered from the one that reaches furthest up and left.
struct Patch {
  Point size;
  Point lowest;  // the shift of displacement 0
  int lead;      // idle displacements before it, where they make the tile start on a whole span
  int band;      // rows of displacements that share a tile

  template <class S>
  static Patch make(Point size, Point lowest, int most_band) {
    const int lead = (lowest.x % kSpan<S> + kSpan<S>) % kSpan<S>;
    return {size, lowest, size.x + lead <= kSteps ? lead : 0, even_size(size.y, most_band)};
  }

  // A shift at which a tile starts. Steps of nine leave some tile unaligned.
  int left() const { return size.x > kSteps ? 1 : lowest.x - lead; }
};

// Forward. A block has a tile's threads once for each row of displacements, and walks the channels in chunks.
template <class S>
struct TiledVolume {
  static constexpr int kRows = hardware::kVolumeRows, kChannels = hardware::kVolumeChannels;
  static constexpr int kThreads = kSpans * kRows * kSteps, kBlocks = 2, kBatch = 8;
  using Sums = Array<Span<S>, kSteps>;

  Lattice<S> input1, input2, output;
  Tile<S> tile1, tile2;
  Tiling tiling;  // of the output
  Patch patch;
  Point stride;
  Count bands, chunks;
  Index channels;

  DEVICE void operator()(Index task) const {
    const int q = int(chunks.peel(task)) * kSteps - patch.lead;
    const int first_p = int(bands.peel(task)) * patch.band;
    const Point corner = tiling.peel(task);
    const Point corner1{corner.y * stride.y, corner.x * stride.x};
    const Point corner2 = input2.moved(corner1, patch.lowest.y + first_p, patch.lowest.x + q);
    const Index sample = task;
    const int column = threadIdx.x % kSpans * kSpan<S>, row = threadIdx.x / kSpans % kRows;
    const int p = threadIdx.x / (kSpans * kRows);
    const bool overlaps = within(input2.moved(corner2, row + p, 0).y, input2.height);

    S *const first = shared<S>(), *const second = first + tile1.size();
    Sums sums{};
    for (Index channel = 0; channel < channels; channel += kChannels) {
      if (channel) __syncthreads();  // the last chunk has been read
      const Index plane = sample * channels + channel, left = channels - channel;
      // From opposite ends of the block, so that few threads wait for memory twice.
      tile1.template stage<kBatch>(first, input1, plane, 1, left, corner1, blockDim.x - 1 - threadIdx.x);
      tile2.template stage<kBatch>(second, input2, plane, 1, left, corner2);
      __syncthreads();
      if (overlaps) add_chunk(sums, first + row * kColumns<S> + column, second + (row + p) * kPitch<S> + column);
    }
    if (first_p + p >= patch.size.y) return;
    const Index plane = (sample * patch.size.y + first_p + p) * patch.size.x + q;
    output.write(plane, output.moved(corner, row, column), output.area(), -q, patch.size.x - q, sums);
  }

  DEVICE void add_chunk(Sums& sums, const S* first, const S* second) const {
#pragma unroll 4
    for (int channel = 0; channel < kChannels; ++channel) {
      const auto own = load_tile<kSpan<S>>(first + channel * kRows * kColumns<S>);
      const auto others = load_tile<kReach<S>>(second + channel * tile2.area());
      UNROLLED(k, kSteps)
        UNROLLED(i, kSpan<S>) add_product(sums[k][i], own[i], others[k + i]);
    }
  }
};

// Backward, as a gather: one input's gradient is the other input, shifted and weighted by `grad`. A thread sums a span
// in several channels, and holds a row of displacements' weights in registers meanwhile.
//
// For the second input the patch is mirrored, and each weight belongs to the shifted pixel rather than to the thread's.
template <class S, bool Second>
struct TiledGather {
  static constexpr int kRows = 8, kOwn = hardware::kGatherChannels, kChannels = 2 * kOwn;
  static constexpr int kThreads = kSpans * kRows * 2, kBlocks = 3, kBatch = 8;
  static constexpr int kWeightPitch = Second ? kPitch<S> : kColumns<S>, kWeights = kSteps * kRows * kWeightPitch;
  static constexpr int kMostBand = (hardware::kTileBytes / sizeof(S) - kWeights) / (kChannels * kPitch<S>)-kRows + 1;
  using Sums = Array<Span<S>, kOwn>;

  Lattice<S> grad, other, result;
  Tile<S> weight_tile, tile;
  Tiling tiling;  // of `grad`
  Patch patch;
  Point stride;
  Count chunks;
  Index channels;

  DEVICE void operator()(Index task) const {
    const Index channel = chunks.peel(task) * kChannels;
    const Point corner = tiling.peel(task);
    const Point corner_in{corner.y * stride.y, corner.x * stride.x};
    const Index sample = task, plane = sample * channels + channel;
    const int column = threadIdx.x % kSpans * kSpan<S>, row = threadIdx.x / kSpans % kRows;
    const int own = threadIdx.x / (kSpans * kRows) * kOwn;

    S* const weights = shared<S>() + tile.size();
    Sums sums{};
    for (int q = -patch.lead; q < patch.size.x; q += kSteps) {
      for (int p = 0, next_in_band = 0; p < patch.size.y; ++p) {
        const int in_band = next_in_band;
        next_in_band = in_band + 1 < patch.band ? in_band + 1 : 0;
        const Point shift{patch.lowest.y + p, patch.lowest.x + q}, shifted = grad.moved(corner, shift.y, shift.x);
        __syncthreads();  // the last row's tiles have been read
        if (in_band == 0) {
          const Point start = other.moved(corner_in, shift.y, shift.x);
          tile.template stage<kBatch>(shared<S>(), other, plane, 1, channels - channel, start);
        }
        if (shifted.y >= grad.height || grad.moved(shifted, kRows - 1, 0).y < 0) continue;
        stage_weights(weights, sample, p, greater(q, 0), Second ? shifted : corner);
        __syncthreads();
        add_row(sums, q, weights + (lesser(q, 0) * kRows + row) * kWeightPitch + column,
                shared<S>() + own * tile.area() + (row + in_band) * kPitch<S> + column);
      }
    }
    result.write(plane + own, result.moved(corner_in, row, column), result.area(), 0,
                 at_most(channels - channel - own, kOwn), sums);
  }

  DEVICE void stage_weights(S* weights, Index sample, int p, int q, Point corner) const {
    const Index planes = Index(patch.size.y) * patch.size.x, first = Index(p) * patch.size.x + q;
    weight_tile.template stage<kSteps>(weights, grad, sample * planes + (Second ? planes - 1 - first : first),
                                       Second ? -1 : 1, patch.size.x - q, corner);
  }

  DEVICE void add_row(Sums& sums, int q, const S* staged, const S* pixels) const {
    Array<Span<S>, kSteps> weights;
    UNROLLED(k, kSteps) {
      const int skew = Second ? k : 0, odd = skew % kSpan<S>;
      const S* const first = staged + k * kRows * kWeightPitch + skew - odd;
      const Span<S> low = load_tile<kSpan<S>>(first), high = odd ? load_tile<kSpan<S>>(first + kSpan<S>) : low;
      UNROLLED(i, kSpan<S>) weights[k][i] = odd + i < kSpan<S> ? low[(odd + i) % kSpan<S>] : high[(odd + i) % kSpan<S>];
    }
    UNROLLED(c, kOwn) {
      const auto others = load_tile<kReach<S>>(pixels + c * tile.area());
      UNROLLED(k, kSteps) {
        if (!within(q + k, patch.size.x)) continue;  // even a weight of zero would spread a NaN
        UNROLLED(i, kSpan<S>) add_product(sums[c][i], weights[k][i], others[k + i]);
      }
    }
  }
};

}  // namespace accelops::correlation
