// Correlation of half types on the matrix units.
//
// A cell is four by four pixels of a lattice, and so fills one side of a 16 by 16 product. Forward, a cell of one map
// meets every cell of the other that its patch touches, with the channels as the sum's index. Backward, the pixels of
// the other map's cell are that index. A little over half of either product lies inside the patch.
#pragma once

#include <matrix_units.h>

#include "correlation_staging.h"

namespace accelops::correlation {

constexpr int kCell = 4, kSide = 16;  // of a cell, and of a product
constexpr int kWarps = 8;

// Calls body(T()) for the half type, if this architecture multiplies it. The host launches nothing else.
template <class Body>
DEVICE void with_half_type(int dtype, Body body) {
  if constexpr (matrix::kMultiplies<Float16>) {
    if (dtype == ACCELOPS_FLOAT16 || !matrix::kMultiplies<BFloat16>) return body(Float16());
  }
  if constexpr (matrix::kMultiplies<BFloat16>) body(BFloat16());
}

constexpr bool kHasMatrixUnits = matrix::kMultiplies<Float16> || matrix::kMultiplies<BFloat16>;

constexpr unsigned kStripRows = 8;

// Zeros unless `inside`.
DEVICE uint2 load_quad(const Half* place, bool inside = true) {
  if (!inside) return make_uint2(0, 0);
  return *reinterpret_cast<const uint2*>(place);
}

// Calls put(rows, columns, bits) for each of a lane's sums, rounded to T, with its distance from the lane's first.
template <class T, class Put>
DEVICE void each_sum(const matrix::Sums& sums, Put put) {
  UNROLLED(i, 4 * matrix::kStrips) {
    const unsigned pair = Vectors<T, 2>::narrow({sums[i / 2 * 2], sums[i / 2 * 2 + 1]}).words[0];
    put(matrix::rows_to_sum(i), matrix::columns_to_sum(i), Half(pair >> i % 2 * 16));
  }
}

// Copies quads that are `pitch` apart in shared memory to one pixel of the planes from `base` on that are set in
// `wanted`.
template <int N>
DEVICE void copy_quads(const Half* from, int pitch, const View<float>& map, Offset base, Point pixel, unsigned wanted) {
  const Offset first = map.at(base, pixel), stride = fresh(map.plane);
  if (map.quads == Quads::kAlongRows) {
    Array<uint2, N> quads;
    UNROLLED(n, N) quads[n] = load_quad(from + n * pitch);
    UNROLLED(n, N) {
      if (wanted >> n & 1) (map.tensor.as<Float16, kQuad>() + (first + n * stride)).store_bits(Halves::split(quads[n]));
    }
    return;
  }
#pragma unroll 1
  for (int i = 0; i < lesser(kQuad, map.size.x - pixel.x); ++i) {
    UNROLLED(n, N) {
      const auto to = map.tensor.as<Float16, 1>() + (first + n * stride + i * map.column);
      if (wanted >> n & 1) to.store_bits({from[n * pitch + i]});
    }
  }
}

// Forward. A block has one row of cells of the first map, and `kDown` rows of cells of the second. A warp holds the
// products of `kOwn` neighbouring cells. At the end they are sorted by displacement in shared memory.
template <int Dilation>
struct MatrixVolume {
  static constexpr int kSteps = Dilation == 1 ? 9 : 21, kReach = (kCell + kSteps - 1) / kCell;
  static constexpr int kOwn = Dilation, kCells = kOwn + kReach - 1;
  static constexpr int kDown = Dilation == 1 ? 3 : 1, kBand = kDown * kCell;
  static constexpr int kRows = kCell, kColumns = kWarps * kOwn * kCell, kChannels = 32;
  static constexpr int kThreads = kWarps * matrix::kLanes, kBlocks = kResident;

  using First = Stage<Half, kChannels, kRows, kColumns, 4, Holds::kChannels>;
  using Second = Stage<Half, kChannels, kBand, kColumns + (kSteps - 1) * Dilation, 4, Holds::kChannels>;
  using Sums = Array<Array<Array<matrix::Sums, kReach>, kDown>, kOwn>;

  // The results lie by the first map's row, the second's, and the displacement along the row. These pitches give each
  // lane of a warp its own bank.
  static constexpr int kStepPitch = kColumns + 4;
  static constexpr int kSecondPitch = round_up(kSteps * kStepPitch - 16, 32) + 16;
  static constexpr int kFirstPitch = kBand * kSecondPitch + 32;
  static constexpr int kResults = kRows * kFirstPitch;
  static constexpr int kBytes = greater(First::kSize + Second::kSize, kResults) * sizeof(Half);

  Volume<float, kSteps, Dilation> v;

  static Index bands(int patch_rows) { return ceil_div(patch_rows + kRows - 1, kBand); }

  DEVICE void operator()(Index task) const {
    if constexpr (kHasMatrixUnits) run(int(task));
  }

  DEVICE void run(int task) const {
    Sums sums{};
    add_channels(sums, v.share(task, kBand));
    const Slice slice = v.share(fresh(task), kBand);
    if (has_results(slice.site, fresh_thread())) {
      with_half_type(v.output.tensor.dtype, [&](auto type) { sort<decltype(type)>(sums); });
    }
    __syncthreads();
    write(v.output.view(slice.site), slice.site.corner, slice.chunk, slice.band);
  }

  static DEVICE bool has_results(const Site& site, unsigned thread) {
    return site.corner.x + warp_column(thread) < site.size.x;
  }

  DEVICE void add_channels(Sums& sums, const Slice& slice) const {
    const Site& site = slice.site;
    const View<float> input1 = v.input1.view(site), input2 = v.input2.view(site);
    const Point corner2{site.corner.y + v.patch.lowest.y + slice.band, site.corner.x + slice.chunk.left};
    if (corner2.y >= site.size.y || corner2.y + kBand <= 0) return;

    Half *const first = shared<Half>(), *const second = first + First::kSize;
    for (int channel = 0; channel < v.channels; channel += kChannels) {
      First::template fill<Float16>(first, input1, channel, v.channels, site.corner);
      Second::template fill<Float16>(second, input2, channel, v.channels, corner2);
      __syncthreads();
      const unsigned thread = fresh_thread();
      const Half *const own = first_quad<First>(first, thread), *const other = first_quad<Second>(second, thread);
      const Point pixel = first_pixel(thread);
      const unsigned inside = cells_inside({corner2.y + pixel.y, corner2.x + pixel.x}, site.size);
      const int channels = has_results(site, thread) ? lesser(v.channels - channel, kChannels) : 0;
      with_half_type(input1.tensor.dtype, [&](auto type) {
#pragma unroll 1
        for (int c = 0; c < channels; c += kSide) {
          add_products<decltype(type)>(sums, own + c * First::kPlane, other + c * Second::kPlane, fresh(inside));
        }
      });
      __syncthreads();  // the tiles have been read
    }
  }

  // Where a row of a product lies in its cell.
  static DEVICE Point in_cell(unsigned row) { return {int(row / kCell), int(row % kCell * Dilation)}; }

  // Where the warp's first cell starts in either tile.
  static DEVICE int warp_column(unsigned thread) {
    const unsigned warp = thread / matrix::kLanes;
    return warp / Dilation * kOwn * kCell * Dilation + warp % Dilation;
  }

  static DEVICE Point first_pixel(unsigned thread) {
    const Point pixel = in_cell(matrix::row(thread));
    return {pixel.y, warp_column(thread) + pixel.x};
  }

  template <class Tile>
  static DEVICE const Half* first_quad(const Half* tile, unsigned thread) {
    const Point pixel = first_pixel(thread);
    return tile + Tile::at(kQuad * matrix::quarter(thread), pixel.y, pixel.x);
  }

  // From a lane's first pixel to its pixel in a strip of the cell that is `i` cells down and `j` across.
  static DEVICE Point shift_to(int i, int j, int strip) {
    return {i * kCell + in_cell(strip * kStripRows).y, j * kCell * Dilation};
  }
  static DEVICE int bit_of(int i, int j, int strip) { return (i * matrix::kStrips + strip) * kCells + j; }

  // A bit for each of the lane's pixels of the second map that is no padding.
  static DEVICE unsigned cells_inside(Point first, Point size) {
    unsigned across = 0, inside = 0;
    UNROLLED(j, kCells) across |= within(first.x + shift_to(0, j, 0).x, size.x) << j;
    UNROLLED(i, kDown) {
      UNROLLED(strip, matrix::kStrips) {
        if (within(first.y + shift_to(i, 0, strip).y, size.y)) inside |= across << bit_of(i, 0, strip);
      }
    }
    return inside;
  }

  template <class Tile>
  static DEVICE matrix::Operand load_cell(const Half* first, int i, int j, unsigned inside) {
    matrix::Operand cell;
    UNROLLED(strip, matrix::kStrips) {
      const Point shift = shift_to(i, j, strip);
      cell[strip] = load_quad(first + Tile::at(0, shift.y, shift.x), inside >> bit_of(i, j, strip) & 1);
    }
    return cell;
  }

  template <class T>
  static DEVICE void add_products(Sums& sums, const Half* first, const Half* second, unsigned inside) {
    Array<matrix::Operand, kOwn> own;
    UNROLLED(n, kOwn) own[n] = load_cell<First>(first, 0, n, ~0u);
    UNROLLED(i, kDown) {
      UNROLLED(j, kCells) {
        const matrix::Operand other = load_cell<Second>(second, i, j, inside);
        UNROLLED(n, kOwn) {
          if (j >= n && j - n < kReach) matrix::multiply<T>(sums[n][i][j - n], own[n], other);
        }
      }
    }
  }

  // The displacement along the row between a product's row and its column, and where their result lies.
  static DEVICE int step_of(unsigned own, unsigned other) { return int(other % kCell) - int(own % kCell); }
  static DEVICE int place_of(unsigned own, unsigned other) {
    const int rows = in_cell(own).y * kFirstPitch + in_cell(other).y * kSecondPitch;
    return rows + step_of(own, other) * kStepPitch + in_cell(own).x;
  }

  template <class T>
  static DEVICE void sort(const Sums& sums) {
    const unsigned thread = fresh_thread(), row = matrix::sum_row(thread), column = matrix::sum_column(thread);
    Half* const first = shared<Half>() + (warp_column(thread) + place_of(row, column));
    const int first_step = step_of(row, column);
    UNROLLED(n, kOwn) {
      UNROLLED(i, kDown) {
        UNROLLED(j, kReach) {
          Half* const cell = first + kCell * (i * kSecondPitch + j * kStepPitch + n * Dilation);
          each_sum<T>(sums[n][i][j], [&](unsigned own, unsigned other, Half bits) {
            const int step = first_step + step_of(own, other);
            if ((j > 0 || step >= 0) && (j < kReach - 1 || step <= 0)) cell[place_of(own, other)] = bits;
          });
        }
      }
    }
  }

  // The threads of a warp take the rows of one plane, which are neighbours in memory if the map is narrow.
  DEVICE void write(const View<float>& output, Point corner, const Chunk& chunk, int band) const {
    constexpr unsigned kAcross = kColumns / kQuad;
    const int column = threadIdx.x % kAcross * kQuad, turn = threadIdx.x / kAcross % kRows;
    const int row = turn % 2 * 2 + turn / 2;  // Rows that are two apart use different banks.
    const Point pixel{corner.y + row, corner.x + column};
    if (!output.has(pixel)) return;
#pragma unroll 1
    for (unsigned slot = threadIdx.x / (kAcross * kRows); slot < kBand; slot += kThreads / (kAcross * kRows)) {
      const int other = (slot + row) % kBand, p = band + other - row;
      if (!within(p, v.patch.size.y)) continue;
      const Half* const quads = shared<Half>() + (row * kFirstPitch + other * kSecondPitch + column);
      copy_quads<kSteps>(quads, kStepPitch, output, Offset(p) * v.patch.size.x + chunk.first, pixel,
                         fresh(chunk.wanted));
    }
  }
};

// Backward. A warp sums four rows of eight pixels, as two products, in all of the block's channels. The block stages
// one row of cells of the other map at a time.
//
// Of a product's weights, a lane holds those between one pixel and one row of the cells: a row of displacements. It
// loads them straight into registers, and shifts them by its pixel's column.
template <int Dilation>
struct MatrixGather {
  static constexpr int kSteps = Dilation == 1 ? 9 : 21, kAcross = 8, kReach = (kAcross + kSteps - 1) / kCell;
  static constexpr int kOwn = 2, kRows = 2 * kCell, kColumns = kWarps / 2 * kAcross;
  static constexpr int kDepth = 3 * Dilation, kChannels = kDepth * kSide;
  static constexpr int kThreads = kWarps * matrix::kLanes, kBlocks = Dilation == 1 ? kResident : 1;

  // An odd number of quads in a lattice's row puts the rows of a cell into different banks.
  static constexpr int kQuads = (kColumns / Dilation + kSteps - 1) / kQuad | 1;
  static constexpr Holds kHolds = Dilation == 1 ? Holds::kPixels : Holds::kEveryOtherPixel;
  static constexpr int kStaged = Dilation == 1 ? 32 : kChannels;  // the channels whose loads the registers hold at once
  using Other = Stage<Half, kStaged, kCell, kQuads * kQuad * Dilation, 4 * Dilation, kHolds>;
  static constexpr int kResultPitch = kRows * kColumns + 8, kResults = kChannels * kResultPitch;
  static constexpr int kBytes = greater(round_up(kChannels, kStaged) * Other::kPlane, kResults) * sizeof(Half);

  using Share = Gather<float, kSteps, Dilation>;
  using Sums = Array<Array<matrix::Sums, kDepth>, kOwn>;
  using Row = Array<Half, kSteps>;
  using Weights = Array<Array<Row, matrix::kStrips>, kOwn>;

  Gathers<float, kSteps, Dilation> gathers;

  DEVICE void operator()(Index task) const {
    if constexpr (kHasMatrixUnits) run(int(task));
  }

  // A product's rows take the channels four apart, which puts them into different banks. This is its own inverse.
  static DEVICE int channel_of(unsigned row) { return row % 4 * 4 + row / 4; }

  // Where the warp's pixels start in the block's tile, and where a row of one of its products lies from there.
  static DEVICE Point warp_origin(unsigned thread) {
    const unsigned warp = thread / matrix::kLanes, across = warp % (kWarps / 2);
    return {int(warp / (kWarps / 2) * kCell), int(across / Dilation * kAcross * Dilation + across % Dilation)};
  }
  static DEVICE Point pixel_of(int n, unsigned row) {
    return {int(2 * n + row / kAcross), int(row % kAcross * Dilation)};
  }

  DEVICE void run(int task) const {
    const Share g = gathers.share(task, kChannels);
    Sums sums{};
    for (int index = 0; index < g.patch.chunks(); ++index) {
      const Chunk chunk = g.patch.chunk(index);
      for (int down = 0; down < g.patch.size.y + kRows - 1; down += kCell) {
        const Point corner{g.corner.y + g.patch.lowest.y + down, g.corner.x + chunk.left};
        if (corner.y >= g.other.size.y || corner.y + kCell <= 0) continue;
        const Weights weights = has_products(g, down) ? load_weights(g, chunk, down) : Weights{};
#pragma unroll 1
        for (int channel = 0; channel < g.channels; channel += kStaged) {
          Other::template fill<Float16>(shared<Half>() + channel * Other::kPlane, g.other, channel, g.channels, corner);
        }
        __syncthreads();
        if (has_products(g, down)) add_products(g, sums, weights, corner);
        __syncthreads();  // the tile has been read
      }
    }
    with_half_type(g.other.tensor.dtype, [&](auto type) { sort<decltype(type)>(sums, g.channels); });
    const bool spoiled = __syncthreads_or(has_nan(sums));
    write(reread(*this).gathers.share(task, kChannels), spoiled);
  }

  static DEVICE bool has_products(const Share& g, int down) {
    const Point origin = warp_origin(fresh_thread());
    const bool has_results = g.other.has({g.corner.y + origin.y, g.corner.x + origin.x});
    return has_results && within(down - origin.y, g.patch.size.y + kCell - 1);
  }

  static DEVICE Weights load_weights(const Share& g, const Chunk& chunk, int down) {
    Weights weights;
    const unsigned thread = fresh_thread();
    const Point origin = warp_origin(thread), first = pixel_of(0, matrix::row(thread));
    const int x = g.corner.x + origin.x + first.x;
    const unsigned weighted = g.weighted(chunk, x);
    const auto source = g.weights.tensor.template as<Float16, 1>();
    UNROLLED(n, kOwn) {
      UNROLLED(strip, matrix::kStrips) {
        const int row = origin.y + first.y + pixel_of(n, strip * kStripRows).y;
        const int y = g.corner.y + row, p = down + matrix::quarter(thread) - row;
        const unsigned present = g.meets(y, p) ? weighted : 0;
        const Offset place = g.weight_at(p, chunk.first, {y, x}), stride = fresh(g.weights.plane);
        UNROLLED(k, kSteps)
          weights[n][strip][k] = Half((source + (place + k * stride)).load_if(present >> k & 1).words[0]);
      }
    }
    return weights;
  }

  // Packs the weights in pairs, behind as many zeros as the pixel's column. Registers cannot be indexed, so it shifts
  // by each bit of the column in turn.
  static DEVICE Array<unsigned, 2 * kReach> shifted(const Row& row, unsigned column) {
    Array<unsigned, 2 * kReach> words{};
    UNROLLED(k, kSteps) words[k / 2] |= unsigned(row[k]) << k % 2 * 16;
    UNROLLED(n, 2 * kReach) {
      const int i = 2 * kReach - 1 - n;
      words[i] = __funnelshift_l(i ? words[i - 1] : 0, words[i], column % 2 * 16);
    }
    UNROLLED(bit, 2) {
      UNROLLED(n, 2 * kReach) {
        const int i = 2 * kReach - 1 - n, from = i - (1 << bit);
        words[i] = column & 2 << bit ? (from < 0 ? 0 : words[from]) : words[i];
      }
    }
    return words;
  }

  static DEVICE void add_products(const Share& g, Sums& sums, const Weights& weights, Point corner) {
    const unsigned thread = fresh_thread();
    const int column = warp_origin(thread).x;
    const Half* const tile =
        shared<Half>() + Other::at(channel_of(matrix::row(thread)), matrix::quarter(thread), column);
    const bool has_row = within(corner.y + matrix::quarter(thread), g.other.size.y);
    const auto cells_to = [&](int x) { return (x - corner.x - column + kCell * Dilation - 1) / (kCell * Dilation); };
    const unsigned cells = has_row ? bits_between(cells_to(-(kCell - 1) * Dilation), cells_to(g.other.size.x)) : 0;
    Array<Array<matrix::Operand, kReach>, kOwn> band;
    UNROLLED(n, kOwn) {
      UNROLLED(strip, matrix::kStrips) {
        const auto words = shifted(weights[n][strip], matrix::row(thread) % kAcross);
        UNROLLED(j, kReach) band[n][j][strip] = make_uint2(words[2 * j], words[2 * j + 1]);
      }
    }
    const int channels = fresh(g.channels);
    with_half_type(g.other.tensor.dtype, [&](auto type) {
      UNROLLED(c, kDepth) {
        if (c * kSide >= channels) continue;
        UNROLLED(j, kReach) {
          matrix::Operand other;
          UNROLLED(strip, matrix::kStrips) {
            const int channel = c * kSide + channel_of(strip * kStripRows);
            other[strip] = load_quad(tile + Other::at(channel, 0, j * kCell * Dilation), cells >> j & 1);
          }
          UNROLLED(n, kOwn) matrix::multiply<decltype(type)>(sums[n][c], band[n][j], other);
        }
      }
    });
  }

  // The results lie by their products' columns, which `write` turns back into channels.
  static DEVICE int place_of(int column, Point pixel) { return column * kResultPitch + pixel.y * kColumns + pixel.x; }

  template <class T>
  static DEVICE void sort(const Sums& sums, int channels) {
    const unsigned thread = fresh_thread();
    const int lane = place_of(matrix::sum_column(thread), pixel_of(0, matrix::sum_row(thread)));
    Half* const first = shared<Half>() + (place_of(0, warp_origin(thread)) + lane);
    UNROLLED(c, kDepth) {
      if (c * kSide >= channels) continue;
      UNROLLED(n, kOwn) {
        each_sum<T>(sums[n][c], [&](unsigned row, unsigned column, Half bits) {
          first[place_of(c * kSide + column, pixel_of(n, row))] = bits;
        });
      }
    }
  }

  static DEVICE bool has_nan(const Sums& sums) {
    bool found = false;
    UNROLLED(n, kOwn) {
      UNROLLED(c, kDepth)
        UNROLLED(i, 4 * matrix::kStrips) found |= sums[n][c][i] != sums[n][c][i];
    }
    return found;
  }

  // A thread takes one quad of pixels, in four channels at a time.
  static DEVICE void write(const Share& g, bool spoiled) {
    constexpr unsigned kAcross = kColumns / kQuad, kPlaces = kRows * kAcross;
    const Point place{int(threadIdx.x % kPlaces / kAcross), int(threadIdx.x % kAcross * kQuad)};
    const Point pixel{g.corner.y + place.y, g.corner.x + place.x};
    if (!g.result.has(pixel)) return;
    const int infinity = g.result.tensor.dtype == ACCELOPS_FLOAT16 ? 0x7c00 : 0x7f80;
#pragma unroll 1
    for (int channel = threadIdx.x / kPlaces * 4; channel < g.channels; channel += kThreads / kPlaces * 4) {
      const Half* const quads =
          shared<Half>() + place_of((channel & -kSide) + channel_of(channel & (kSide - 1)), place);
      copy_quads<4>(quads, 4 * kResultPitch, g.result, channel, pixel, bits_between(0, g.channels - channel));
#pragma unroll 1
      for (int n = 0; spoiled && n < 4 * kQuad; ++n) {
        const Half bits = quads[n / kQuad * 4 * kResultPitch + n % kQuad];
        if ((bits & 0x7fff) > infinity) g.mend(channel + n / kQuad, {pixel.y, pixel.x + n % kQuad});
      }
    }
  }
};

}  // namespace accelops::correlation
