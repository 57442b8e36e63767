// Resampling channels-last maps with a filter of 4 by 4.
//
// A thread sums a patch of pixels for 16 bytes of channels, and reads them from global memory. Eight lanes have a cache
// line of a pixel, and the block has the patches of a square, so that its cache serves most of their overlap.
#pragma once

#include "plane_tiles.h"

namespace accelops::upfirdn2d {

constexpr int kChannelsLastTaps = 4;

template <class T, int Up, int Down>
struct ChannelsLastResampling {
  using V = Vectors<T>;
  using Axis = Polyphase<kChannelsLastTaps, Up, Down>;
  static constexpr int kThreads = 128, kBlocks = 3;
  static constexpr int kWidth = 2, kHeight = lesser(4 / Down, hardware::kPatchSums / (kWidth * V::kWidth));
  static constexpr int kMostLanes = 8, kRuns = 2;  // of a pixel, and a tile's patches down
  using Sums = Array<Array<typename V::Values, kWidth>, kHeight>;

  V source, target;
  Filter<float> filter;
  float gain;
  Point source_size, target_size, padding;
  Point lead;  // Tiles begin so far before the target, which puts each patch's first tap on a source pixel.
  Tiling tiling;
  int channels;
  SmallCount lanes, slabs;  // A tile has a block for each slab of channels.

  static Point tile_size(int lanes) { return {kRuns * kHeight, kThreads / (kRuns * lanes) * kWidth}; }

  DEVICE void operator()(Index task) const {
    stage_taps(filter, gain, shared<float>());
    __syncthreads();
    int place = int(task), patch = threadIdx.x;
    const int channel = (slabs.peel(place) * lanes + lanes.peel(patch)) * V::kWidth;
    const Tile tile = tiling[place];
    const Point own{patch % kRuns * kHeight, patch / kRuns * kWidth};
    if (channel >= channels || own.y >= tile.size.y || own.x >= tile.size.x) return;
    const Point corner{tile.corner.y + own.y - lead.y, tile.corner.x + own.x - lead.x};
    Sums sums{};
    add_patch(sums, tile.plane, corner, channel);
    reread(*this).store(sums, tile.plane, corner, channel);
  }

  DEVICE Index offset(Index sample, Point size, Point pixel, int channel) const {
    return ((sample * size.y + pixel.y) * size.x + pixel.x) * channels + channel;
  }

  DEVICE void add_patch(Sums& sums, Index sample, Point corner, int channel) const {
    constexpr int kRows = Axis::reach(kHeight), kColumns = Axis::reach(kWidth);
    const auto taps = load_taps<kChannelsLastTaps, kChannelsLastTaps>(shared<float>());
    const Point first{(corner.y * Down - padding.y) / Up, (corner.x * Down - padding.x) / Up};
    const unsigned columns = bits_within<kColumns>(first.x, source_size.x);
    V row = source + offset(sample, source_size, first, channel);
    UNROLLED(i, kRows) {
      const unsigned inside = afresh(within(first.y + i, source_size.y) ? columns : 0);
      typename V::Bits bits[kColumns];
      UNROLLED(j, kColumns) bits[j] = (row + Index(j) * channels).load_if(inside & 1u << j);
      row = row + Index(source_size.x) * channels;
      UNROLLED(j, kColumns) {
        const auto values = V::widen(bits[j]);
        Axis::template each_target<kHeight>(i, [&](int y, int tap_row) {
          Axis::template each_target<kWidth>(j, [&](int x, int tap) {
#pragma unroll
            for (int c = 0; c < V::kWidth; ++c) add_product(sums[y][x][c], taps[tap_row][tap], values[c]);
          });
        });
      }
    }
  }

  DEVICE void store(const Sums& sums, Index sample, Point corner, int channel) const {
    const V first = target + offset(sample, target_size, corner, channel);
    const auto store_where = [&](auto is_inside) {
      UNROLLED(i, kHeight)
        UNROLLED(j, kWidth) {
          if (is_inside(corner.y + i, corner.x + j)) {
            (first + (Index(i) * target_size.x + j) * channels).store(sums[i][j]);
          }
        }
    };
    const auto in_target = [&](int y, int x) { return within(y, target_size.y) && within(x, target_size.x); };
    // With only the second form, nvcc would put off each sum until its store, and run out of registers for the loads.
    if (in_target(corner.y, corner.x) && in_target(corner.y + kHeight - 1, corner.x + kWidth - 1)) {
      store_where([](int, int) { return true; });
    } else {
      store_where(in_target);
    }
  }
};

}  // namespace accelops::upfirdn2d
