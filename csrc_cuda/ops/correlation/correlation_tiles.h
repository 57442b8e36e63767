// Correlation by multiply-adds, from tiles in shared memory.
//
// A thread owns a quad of pixels in each of a few rows, and a chunk of displacements along the row. All their products
// read one row of the shifted map, of which the thread needs only its quad and the chunk's reach. Reading shared memory
// is what limits these kernels, so a thread holds as many sums as its registers allow.
#pragma once

#include "correlation_staging.h"

namespace accelops::correlation {

constexpr int kQuadsAcross = 8;  // in a tile's row: 128 bytes of floats, which is each bank once

// Forward. The tiles cover the second map. A thread has one row of it, and the rows of the first map that meet it at
// `kOwn` displacements. A block has `kLayers` threads for each quad, and walks the channels in chunks.
template <class T, int Dilation>
struct TiledVolume {
  using S = typename Vectors<T>::Sum;
  static constexpr bool kIsDouble = sizeof(S) == 8;
  static constexpr int kSteps = Dilation == 1 ? 9 : 21;  // PWC-Net's patch, and FlowNetC's
  static constexpr int kOwn = kIsDouble ? 1 : Dilation == 1 ? 3 : 2;
  static constexpr int kLayers = Dilation == 1 ? 3 : 2, kBand = kLayers * kOwn;
  static constexpr int kAcross = kQuadsAcross * Dilation, kRows = 8 / Dilation, kColumns = kAcross * kQuad;
  static constexpr int kChannels = kIsDouble ? 8 : hardware::kVolumeChannels;
  static constexpr int kThreads = kAcross * kRows * kLayers, kBlocks = kResident;

  static constexpr Holds kHolds = Dilation == 1 ? Holds::kPixels : Holds::kEveryOtherPixel;
  using First = Stage<S, kChannels, kRows + kBand - 1, kColumns, 2, kHolds>;
  using Second = Stage<S, kChannels, kRows, kColumns + (kSteps - 1) * Dilation, 2, kHolds>;
  static constexpr int kBytes = (First::kSize + Second::kSize) * sizeof(S);
  using Sums = Array<Array<Quad<S>, kSteps>, kOwn>;

  // What the running thread owns.
  struct Part {
    int phase, column, row;  // in the second tile
    int layer;               // the first of its displacements in the band
    int lowest_row;          // of the first tile, at that displacement

    DEVICE Part() {
      const unsigned thread = fresh_thread();
      phase = thread / kQuadsAcross % Dilation;
      column = thread % kQuadsAcross * kQuad * Dilation;
      row = thread / kAcross % kRows;
      layer = thread / (kAcross * kRows) * kOwn;
      lowest_row = row + kBand - 1 - layer;
    }
  };

  Volume<S, kSteps, Dilation> v;

  static Index bands(int patch_rows) { return ceil_div(patch_rows, kBand); }

  DEVICE void operator()(Index task) const {
    Sums sums{};
    add_channels(sums, v.share(int(task), kBand));
    if constexpr (Dilation == 2) interleave(sums, Part().phase);
    reread(*this).write(sums, fresh(int(task)));
  }

  DEVICE Point first_corner(const Slice& slice) const {
    return {slice.site.corner.y - v.patch.lowest.y - slice.band - (kBand - 1), slice.site.corner.x};
  }

  DEVICE bool has_results(const Slice& slice, const Part& part) const {
    return slice.site.corner.y + part.row < slice.site.size.y && slice.band + part.layer < v.patch.size.y;
  }

  DEVICE void add_channels(Sums& sums, const Slice& slice) const {
    const Site& site = slice.site;
    const View<S> input1 = v.input1.view(site), input2 = v.input2.view(site);
    const Point corner1 = first_corner(slice), corner2{site.corner.y, site.corner.x + slice.chunk.left};
    S *const first = shared<S>(), *const second = first + First::kSize;
    const bool overlaps = corner1.y < site.size.y && corner1.y + kRows + kBand - 1 > 0;
    for (int channel = 0; overlaps && channel < v.channels; channel += kChannels) {
      if (channel) __syncthreads();  // the last chunk has been read
      First::template fill<T>(first, input1, channel, v.channels, corner1);
      Second::template fill<T>(second, input2, channel, v.channels, corner2);
      __syncthreads();
      const Part part;
      if (!has_results(slice, part) || !within(corner1.y + part.lowest_row, site.size.y + kOwn - 1)) continue;
      const S* const own = first + First::at(0, part.lowest_row, part.column + part.phase);
      const S* const other = second + Second::at(0, part.row, part.column + part.phase);
      add_products(sums, own, other, lesser(v.channels - channel, kChannels));
    }
  }

  static DEVICE void add_products(Sums& sums, const S* first, const S* second, int channels) {
#pragma unroll 1
    for (int channel = 0; channel < channels; ++channel) {
      const auto others = load_tile<kQuad + kSteps - 1>(second + channel * Second::kPlane);
      UNROLLED(r, kOwn) {
        const auto own = load_tile<kQuad>(first + channel * First::kPlane - First::at(0, r, 0));
        UNROLLED(k, kSteps) add_quad(sums[r][k], own, &others[k]);
      }
    }
  }

  // Two threads have the even and the odd ones of eight pixels. They swap, so that each can store four neighbours.
  static DEVICE void interleave(Sums& sums, bool odd) {
    UNROLLED(r, kOwn) {
      UNROLLED(k, kSteps) {
        const Quad<S> own = sums[r][k];
        UNROLLED(i, 2) {
          const S got = shuffle_xor(odd ? own[i] : own[i + 2], kQuadsAcross);
          sums[r][k][2 * i] = settled(odd ? got : own[i]);
          sums[r][k][2 * i + 1] = settled(odd ? own[i + 2] : got);
        }
      }
    }
  }

  // As many rows of the first map meet padding as of the second. So a row that lies outside wraps round to one of
  // those, and gives it its zeros.
  DEVICE void write(const Sums& sums, int task) const {
    const Slice slice = v.share(task, kBand);
    const Part part;
    if (!has_results(slice, part)) return;
    const View<S> output = v.output.view(slice.site);
    const Point corner = first_corner(slice);
    UNROLLED(r, kOwn) {
      const Point pixel{corner.y + part.lowest_row - r, corner.x + part.column + part.phase * kQuad};
      const int p = slice.band + part.layer + r, height = output.size.y;
      const Offset plane = Offset(p) * v.patch.size.x + slice.chunk.first;
      const unsigned wanted = p < v.patch.size.y ? slice.chunk.wanted : 0;
      if (within(pixel.y, height)) {
        output.template write<T>(plane, pixel, wanted, sums[r]);
      } else {
        write_zeros(output, plane, {(pixel.y % height + height) % height, pixel.x}, wanted);
      }
    }
  }

  static DEVICE void write_zeros(const View<S>& output, Offset plane, Point pixel, unsigned wanted) {
#pragma unroll 1
    for (int k = 0; k < kSteps; ++k) output.template write<T>(plane + k, pixel, wanted >> k, Array<Quad<S>, 1>{});
  }
};

// Backward. A thread sums `kOwn` rows of a quad in `kDepth` channels. For each row of the other map it loads the
// weights straight into registers, in requests that it shares with the threads of the other channels.
//
// Threads are `kOwn` rows apart, so at any time they read only every `kOwn`th row, and a tile holds only those.
template <class T, int Dilation>
struct TiledGather {
  using S = typename Vectors<T>::Sum;
  static constexpr bool kIsDouble = sizeof(S) == 8;
  static constexpr int kSteps = Dilation == 1 ? 9 : 11, kReach = kQuad + (kSteps - 1) * Dilation;
  static constexpr int kOwn = kIsDouble ? 1 : 2, kChannels = hardware::kGatherChannels * (kIsDouble ? 2 : 4);
  static constexpr int kLayers = 2 * Dilation, kDepth = kChannels / kLayers;
  static constexpr int kDown = 8 / Dilation, kRows = kDown * kOwn, kColumns = kQuadsAcross * kQuad;
  static constexpr int kTurns = Dilation == 1 ? 5 : 6;  // the rows that a thread reads from one tile
  static constexpr int kThreads = kQuadsAcross * kLayers * kDown, kBlocks = kResident;

  using Other = Stage<S, kChannels, kDown + kTurns - 1, kColumns + kReach - kQuad, 2, Holds::kPixels>;
  static constexpr int kBytes = Other::kSize * sizeof(S);
  using Share = Gather<S, kSteps, Dilation>;
  using Sums = Array<Array<Quad<S>, kDepth>, kOwn>;
  using Weights = Array<Array<Quad<S>, kSteps>, kOwn>;

  // What the running thread owns.
  struct Part {
    int channel;
    Point pixel;
    const S* tile;

    DEVICE explicit Part(const Share& g) {
      const unsigned thread = fresh_thread();
      const int column = thread % kQuadsAcross * kQuad, down = thread / (kQuadsAcross * kLayers);
      channel = thread / kQuadsAcross % kLayers * kDepth;
      pixel = {g.corner.y + down * kOwn, g.corner.x + column};
      tile = shared<S>() + Other::at(channel, down, column);
    }
  };

  Gathers<S, kSteps, Dilation> gathers;

  DEVICE void operator()(Index task) const {
    const Share g = gathers.share(int(task), kChannels);
    const int reach = g.patch.size.y + kOwn - 1;  // the rows that a thread reads

    Sums sums{};
    for (int index = 0; index < g.patch.chunks(); ++index) {
      const Chunk chunk = g.patch.chunk(index);
      for (int start = 0; start < reach; start = next_start(start, reach)) {
        __syncthreads();  // the last tile has been read
        const Point corner{g.corner.y + g.patch.lowest.y + start, g.corner.x + chunk.left};
        Other::template fill<T>(shared<S>(), g.other, 0, g.channels, corner, kOwn);
        __syncthreads();
        if (g.other.has(Part(g).pixel)) add_tile(sums, g, chunk, start);
      }
    }
    write(reread(*this).gathers.share(int(task), kChannels), sums);
  }

  // The tiles of the even rows come first, and then those of the odd rows.
  static DEVICE int next_start(int start, int reach) {
    if (start + kTurns * kOwn < reach) return start + kTurns * kOwn;
    return start % kOwn + 1 < kOwn ? start % kOwn + 1 : reach;
  }

  // Each way of loading has a loop of its own, in which the weights stay in the registers that they were loaded into.
  static DEVICE void add_tile(Sums& sums, const Share& g, const Chunk& chunk, int start) {
    if constexpr (!kIsDouble) {
      if (g.weights.quads != Quads::kNone) {
        return g.shifted ? add_rows<Dilation>(sums, g, chunk, start) : add_rows<0>(sums, g, chunk, start);
      }
    }
    add_rows<kSingly>(sums, g, chunk, start);
  }

  // Each displacement's weights lie `Shift` columns further into a quad, or else they are loaded singly.
  static constexpr int kSingly = -1;

  template <int Shift>
  static DEVICE void add_rows(Sums& sums, const Share& g, const Chunk& chunk, int start) {
    const int end = lesser(start + kTurns * kOwn, g.patch.size.y + kOwn - 1);
#pragma unroll 1
    for (int p = start; p < end; p += kOwn) {
      const Point pixel = Part(g).pixel;
      if (!within(pixel.y + g.patch.lowest.y + p, g.other.size.y)) continue;
      Quad<unsigned> columns;
      UNROLLED(i, kQuad) columns[i] = g.weighted(chunk, pixel.x + i);
      Weights weights;
      UNROLLED(r, kOwn) {
        const bool meets = within(p - r, g.patch.size.y) && pixel.y + r < g.other.size.y;
        const Offset first = g.weight_at(p - r, chunk.first, {pixel.y + r, pixel.x}), stride = fresh(g.weights.plane);
        Quad<unsigned> present;
        UNROLLED(i, kQuad) present[i] = meets ? columns[i] : 0;
        UNROLLED(k, kSteps) weights[r][k] = load_weights<Shift>(g.weights, first + k * stride, k, present);
      }
      keep_order();  // or it would wait for the loads one by one
      add_products(sums, weights, Part(g).tile + Other::at(0, unsigned(p - start) / kOwn, 0));
    }
  }

  // Weights that straddle two aligned quads take two loads, each of which is as narrow as it can be.
  template <int Shift>
  static DEVICE Quad<S> load_weights(const View<S>& map, Offset place, int k, const Quad<unsigned>& present) {
    Quad<S> weights;
    const auto load = [&](auto width, int first) {
      constexpr int kWidth = decltype(width)::value;
      const Offset start = place + first * (Shift == kSingly ? map.column : 1);
      const auto bits = (map.tensor.template as<T, kWidth>() + start).load_if(present[greater(first, 0)] >> k & 1);
      UNROLLED(i, kWidth) {
        if (within(first + i, kQuad)) weights[first + i] = bits[i];
      }
    };
    if constexpr (Shift == kSingly) {
      UNROLLED(i, kQuad) load(Constant<1>(), i);
    } else if (const int skew = k * Shift % kQuad; skew == 0) {
      load(Constant<4>(), 0);
    } else if (skew == 1) {
      load(Constant<4>(), -1);
      load(Constant<1>(), 3);
    } else if (skew == 2) {
      load(Constant<2>(), 0);
      load(Constant<2>(), 2);
    } else {
      load(Constant<1>(), 0);
      load(Constant<4>(), 1);
    }
    return weights;
  }

  static DEVICE void add_products(Sums& sums, const Weights& weights, const S* tile) {
    UNROLLED(c, kDepth) {
      const auto others = load_tile<kReach>(tile + c * Other::kPlane);
      UNROLLED(k, kSteps) {
        UNROLLED(r, kOwn) add_quad(sums[r][c], weights[r][k], &others[k * Dilation]);
      }
    }
  }

  static DEVICE void write(const Share& g, const Sums& sums) {
    const Part part(g);
    const unsigned wanted = bits_between(0, g.channels - part.channel);
    UNROLLED(r, kOwn) g.result.template write<T>(part.channel, {part.pixel.y + r, part.pixel.x}, wanted, sums[r]);
    mend_nans(g, sums, part.channel, part.pixel);
  }

  // Registers cannot be indexed, so a mask says which sums the loop must visit.
  static DEVICE void mend_nans(const Share& g, const Sums& sums, int channel, Point pixel) {
    Array<uint64_t, kOwn> nans{};
    UNROLLED(r, kOwn) {
      UNROLLED(n, kDepth * kQuad) {
        const S sum = sums[r][n / kQuad][n % kQuad];
        nans[r] |= uint64_t(sum != sum) << n;
      }
    }
#pragma unroll 1
    for (int r = 0; r < kOwn; ++r) {
      uint64_t rest = r ? nans[kOwn - 1] : nans[0];
#pragma unroll 1
      for (int n = 0; rest; ++n, rest >>= 1) {
        if (rest & 1) g.mend(channel + n / kQuad, {pixel.y + r, pixel.x + n % kQuad});
      }
    }
  }
};

}  // namespace accelops::correlation
