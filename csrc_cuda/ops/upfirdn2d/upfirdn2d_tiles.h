// Resampling planes with the filters of StyleGAN, which is bound by memory.
//
// A block copies the window of one tile to shared memory, with all of its loads under way at once. They are aligned
// vectors of four pixels, whatever the width and the padding. A thread then sums one patch of the tile. A warp has 8
// patches across and 4 down, so that it stores whole sectors.
#pragma once

#include "plane_tiles.h"

namespace accelops::upfirdn2d {

constexpr int kVector = 4;                     // pixels
constexpr int kLanesAcross = 8, kRuns = 4;     // a warp's patches
constexpr int kAcross = 32, kSpareAcross = 1;  // a tile's patches, so that two tiles take a row of 257 pixels
constexpr int kRowStep = kVector;              // between the rows that a thread stages

// Pixel i of the result is pixel (i + turn) % 4 of the vector.
template <class Bits>
DEVICE Bits turned(const Bits& bits, int turn) {
  constexpr int kWords = sizeof(Bits) / 4;
  const auto either = [](bool first, unsigned a, unsigned b) { return first ? a : b; };
  Bits by_two, result;
  UNROLLED(i, kWords) by_two.words[i] = either(turn & 2, bits.words[i ^ kWords / 2], bits.words[i]);
  UNROLLED(i, kWords) {
    const unsigned word = by_two.words[i], next = by_two.words[(i + 1) % kWords];
    result.words[i] = kWords == kVector ? either(turn & 1, next, word) : __funnelshift_r(word, next, turn * 16);
  }
  return result;
}

// All ones in each pixel whose bit is set.
template <class Bits>
DEVICE Bits mask_of(unsigned pixels) {
  Bits mask{};
  UNROLLED(i, kVector) {
    const unsigned ones = sizeof(Bits) == 8 ? 0xffffu << i % 2 * 16 : ~0u;
    if (pixels & 1u << i) mask.words[i * sizeof(Bits) / 16] |= ones;
  }
  return mask;
}

template <int Taps, bool Separable, int Up, int Down>
struct TiledResampling {
  using Axis = Polyphase<Taps, Up, Down>;

  // Neighbouring patches are at most a span apart in the window, so that their reads meet in no bank. Tall patches
  // share the work of finding them, but AMD's shared memory lacks the room for their window when they downsample.
  static constexpr int kWidth = kVector / Down;
  static constexpr int kHeight = Down == 1 || hardware::kTileBytes >= 48 * 1024 ? 8 : 4;
  static constexpr int kRows = kRuns * kHeight, kMostColumns = (kAcross + kSpareAcross) * kWidth;

  // A row of the window may begin in the middle of a vector, whose other pixels go to a margin.
  static ANYWHERE constexpr int vectors_for(int columns) {
    return (Axis::reach(columns) + 2 * (kVector - 1)) / kVector;
  }
  static constexpr int kWindowRows = Axis::reach(kRows), kLoads = ceil_div(kWindowRows, kRowStep);
  static constexpr int kPitch = odd_pitch(kVector + kVector * vectors_for(kMostColumns));
  static constexpr int kResultPitch = odd_pitch(kMostColumns);
  static constexpr int kTapCount = Separable ? 2 * Taps : Taps * Taps;
  static constexpr int kWindowSize = kRowStep * kLoads * kPitch, kResultSize = kRows * kResultPitch;
  static constexpr int kBytes = (kTapCount + greater(kWindowSize, kResultSize)) * sizeof(float);
  static constexpr int kThreads = 160, kBlocks = Down == 1 ? (Separable ? 4 : 6) : (Separable ? 3 : 4);
  static_assert(kBytes <= hardware::kTileBytes && kRowStep * vectors_for(kMostColumns) <= kThreads);

  Scalars<float> source, target;
  Filter<float> filter;
  float gain;
  Point source_size, target_size, padding;
  Point lead;  // Tiles begin so far before the target, which puts each patch's first tap on a source pixel.
  Tiling tiling;
  SmallCount vector_lanes;  // of a row of the window
  int vector_planes;        // A later plane's last vector would pass the tensor's end.

  static int vector_lanes_for(int columns) { return int(round_up(vectors_for(columns), kLanesAcross)); }

  static int threads_for(int columns) {
    return kRuns * greater(vector_lanes_for(columns), int(round_up(ceil_div(columns, kWidth), kLanesAcross)));
  }

  static DEVICE float* taps() { return shared<float>(); }
  static DEVICE float* results() { return taps() + kTapCount; }
  static DEVICE float* window() { return results() + kVector; }

  DEVICE void operator()(Index task) const {
    Tile tile = tiling[task];
    if constexpr (Up > 1) tile.corner = {tile.corner.y - lead.y, tile.corner.x - lead.x};
    stage(tile);
    __syncthreads();
    const Point own = own_patch(tile);
    const bool live = own.y < tile.size.y && own.x < tile.size.x;
    Patch<kHeight, kWidth> sums;
    if (live) sums = patch_at(window() + own.y * Down / Up * kPitch + own.x * Down / Up);
    reread(*this).store(tile, own, live, sums);
  }

  // A tile of one run, as below the 256th of 257 rows, has all of a warp's patches side by side.
  static DEVICE Point own_patch(const Tile& tile) {
    const unsigned thread = threadIdx.x, warp = thread / (kLanesAcross * kRuns);
    if (tile.size.y <= kHeight) return {0, int(thread) * kWidth};
    return {int(thread / kLanesAcross % kRuns) * kHeight, int(warp * kLanesAcross + thread % kLanesAcross) * kWidth};
  }

  DEVICE void stage(const Tile& tile) const {
    const Point corner{(tile.corner.y * Down - padding.y) / Up, (tile.corner.x * Down - padding.x) / Up};
    int row = threadIdx.x;
    const int vector = vector_lanes.peel(row);
    if (tile.plane >= vector_planes) {
      const Point size{Axis::reach(tile.size.y), Axis::reach(tile.size.x)};
      stage_columns<kPitch>(source, tile.plane, source_size, corner, size, 0, window());
    } else if (row < kRowStep && vector < vectors_for(tile.size.x)) {
      source.typed<kVector>([&](auto pixels) { stage_vectors(pixels, tile.plane, corner, {row, vector * kVector}); });
    }
    stage_taps(filter, gain, taps());
    if constexpr (Separable) stage_taps(filter, 1, taps() + Taps);
  }

  // A thread has one vector of every fourth row, since those rows have the same alignment. Each eight lanes store their
  // pixels in another order, and so meet in no bank.
  template <class V>
  DEVICE void stage_vectors(V pixels, Index plane, Point corner, Point own) const {
    using Bits = typename V::Bits;
    const int top = corner.y + own.y;
    const Index start = (plane * source_size.y + top) * source_size.x + corner.x;
    const int shift = int(start) & (kVector - 1), column = own.x - shift;
    const unsigned inside = bits_within<kVector>(corner.x + column, source_size.x);
    const int bottom = inside ? greater(lesser(corner.y + kWindowRows, source_size.y), 0) : 0;
    Bits bits[kLoads];
    V cursor = pixels + (start + column);
    UNROLLED(i, kLoads) {
      bits[i] = cursor.load_if(within(top + i * kRowStep, bottom));
      cursor = cursor + Index(kRowStep) * source_size.x;
    }
    keep_order();
    const int turn = (threadIdx.x / kLanesAcross + shift) % kVector;
    const Bits mask = turned(mask_of<Bits>(inside), turn);
    float* places[kVector];
    UNROLLED(j, kVector) places[j] = window() + (own.y * kPitch + column + ((j + turn) & (kVector - 1)));
    UNROLLED(i, kLoads) {
      Bits vector = turned(bits[i], turn);
      UNROLLED(word, V::kBytes / 4) vector.words[word] &= mask.words[word];
      UNROLLED(j, kVector) places[j][i * kRowStep * kPitch] = vector[j];
    }
  }

  static DEVICE Patch<kHeight, kWidth> patch_at(const float* corner) {
    Patch<kHeight, kWidth> sums{};
    const auto row_at = [&](int i) { return load_line<Axis::reach(kWidth), kWidth * Down / Up>(corner + i * kPitch); };
    if constexpr (Separable) {
      const auto both = load_taps<2, Taps>(taps());
      add_filtered<Axis>(sums, both[0], [&](int i) {
        Array<float, kWidth> line{};
        Axis::add(line, row_at(i), both[1]);
        return line;
      });
    } else {
      add_filtered<Axis, Axis>(sums, load_taps<Taps, Taps>(taps()), row_at);
    }
    return sums;
  }

  // Where the target's rows are not whole vectors, wide patches meet in shared memory, and a thread stores a column.
  DEVICE void store(const Tile& tile, Point own, bool live, const Patch<kHeight, kWidth>& sums) const {
    const int pitch = target_size.x;
    const bool begins_above = Up > 1 && tile.corner.y < 0;
    const Index corner = (Index(tile.plane) * target_size.y + tile.corner.y) * pitch + tile.corner.x;
    const Index own_corner = corner + Index(own.y) * pitch + own.x;
    if constexpr (kWidth < kVector) {
      if (live) store_narrow(target, own_corner, pitch, sums, {tile.size.y - own.y, tile.size.x - own.x});
    } else if (pitch % kVector == 0 && lead.x == 0) {
      if (live) store_rows(target, own_corner, pitch, sums, tile.size.y - own.y, begins_above && own.y == 0);
    } else {
      __syncthreads();  // The window has been read.
      if (live)
        UNROLLED(i, kHeight) store_tile(results() + (own.y + i) * kResultPitch + own.x, sums[i]);
      __syncthreads();
      if (const int x = threadIdx.x; x < tile.size.x && tile.corner.x + x >= 0) {
        Patch<kRows, 1> column;
        UNROLLED(i, kRows) column[i][0] = results()[i * kResultPitch + x];
        store_rows(target, corner + x, pitch, column, tile.size.y, begins_above);
      }
    }
  }
};

}  // namespace accelops::upfirdn2d
