// The gradients of a sampler whose outputs are a grid, with the map's summed on chip before any of it is added.
//
// A block takes one group of a tile of outputs, whose taps mostly fall in a window of cells around it. It goes through
// the slots as `Gradients` does, but links each such tap into its cell's list in shared memory. That takes one integer
// atomic, where adding floats there would take a compare-and-swap loop for each channel of each corner. A tap outside
// the window is scattered directly.
//
// Then four lanes take each column of the window, and walk down it. They sum a cell's four corners in registers, carry
// the lower two to the next cell, and pass the upper right one to the next column. So a pixel gets about one atomic
// from each tile that reaches it.
//
// `Sites` also has axes `y` and `x`, each with `outputs`, `stride` and `anchor(output)`, and `slot(sample, group, ho,
// wo, live)`.
#pragma once

#include "bilinear.h"

namespace accelops::bilinear {

// Every lane of the warp must take part.
DEVICE bool any_lane(bool vote) { return __any_sync(0xffffffffu, vote); }

// The largest nearly equal tiles whose taps and gradients fit shared memory.
struct Tiling {
  static constexpr int kSide = 16;       // of the part of the map that lies under a tile, at most
  static constexpr int kHalo = 7;        // rows above and below that: three standard deviations of usual taps
  static constexpr int kColumns = 32;    // of a window
  static constexpr int kFewestRows = 4;  // that a wide tile leaves room for
  static constexpr int kMostRows = kSide + 2 * kHalo;
  static constexpr int kHeadBytes = kMostRows * kColumns * sizeof(unsigned);
  static constexpr int kFewestSlots = 32, kFewestTaps = 4;  // with fewer, too little would be summed on chip

  int height;
  SmallCount width, down, across;
  int slot_bytes;

  template <class Sites>
  explicit Tiling(const Sites& sites) {
    constexpr Index kRoom = hardware::kTileBytes - kHeadBytes;
    const Index bytes = Index(sites.taps) * sizeof(uint4) + Index(sites.map.depth) * sizeof(float);
    const int most = sites.taps < kFewestTaps ? 0 : int(kRoom / bytes);
    width = even_size(sites.x.outputs, lesser(kSide / sites.x.stride, most / kFewestRows));
    height = even_size(sites.y.outputs, lesser(kSide / sites.y.stride, most / width));
    down = ceil_div(sites.y.outputs, height);
    across = ceil_div(sites.x.outputs, width);
    slot_bytes = int(lesser(bytes, kRoom));
  }

  ANYWHERE int slots() const { return height * width; }
  bool pays() const { return slots() >= kFewestSlots; }
  int bytes() const { return kHeadBytes + slots() * slot_bytes; }
};

// A window of cells, each with a list of its taps, in shared memory.
struct Window {
  // A link has a tap's record in its low half, and in its high half the first of that slot's gradients.
  static constexpr unsigned kEnd = ~0u;
  static_assert(hardware::kTileBytes / sizeof(float) < 0xffff);

  int top, left, rows;
  unsigned* heads;
  uint4* records;  // the weights of the two rows, the distance along x, and the next link
  float* grads;    // of the tile's outputs

  // The block has a thread for every four cells.
  DEVICE void clear() const {
    if (4 * int(threadIdx.x) >= rows * Tiling::kColumns) return;
    write_shared(reinterpret_cast<uint4*>(heads) + threadIdx.x, make_uint4(kEnd, kEnd, kEnd, kEnd));
  }

  DEVICE bool holds(const Tap<float>& tap) const {
    return within(tap.y.first - top, rows) && within(tap.x.first - left, Tiling::kColumns);
  }

  DEVICE void link(const Tap<float>& tap, int record, int first_grad) const {
    unsigned* const head = heads + (tap.y.first - top) * Tiling::kColumns + (tap.x.first - left);
    const unsigned next = atomicExch(head, unsigned(record | first_grad << 16));
    const Array<float, 2> weights = tap.row_weights();
    write_shared(records + record, make_uint4(__float_as_uint(weights[0]), __float_as_uint(weights[1]),
                                              __float_as_uint(tap.x.distance), next));
  }

  // Adds what the cell's taps give to one span of the channels of each of its corners.
  DEVICE void sum_cell(int row, int column, int channel, Array<Span<float>, 4>& corners) const {
#pragma unroll 1
    for (unsigned link = heads[row * Tiling::kColumns + column]; link != kEnd;) {
      const auto record = Vectors<float>::split(records[link & 0xffff]);
      const Span<float> values = load_tile<kGradientWidth>(grads + (link >> 16) + channel);
      const Array<float, 4> weights = corner_weights<float>({record[0], record[1]}, neighbour_weights(record[2]));
      UNROLLED(c, 4) {
        UNROLLED(i, kGradientWidth) add_product(corners[c][i], weights[c], values[i]);
      }
      link = record.words[3];
    }
  }
};

template <class Sites>
struct TiledGradients : Gradients<Sites> {
  using Slot = typename Sites::Slot;
  using Gradients<Sites>::sites;
  static constexpr int kColumnLanes = 4;
  static constexpr int kBands = 3;  // of a window's rows, which different warps walk
  static constexpr int kThreads = kBands * Tiling::kColumns * kColumnLanes, kBlocks = 2;
  static_assert(4 * kThreads >= Tiling::kMostRows * Tiling::kColumns);
  Tiling tiling;

  struct Tile {
    int sample, group, ho, wo;
  };

  DEVICE void operator()(Index task) const {
    const Tile tile = tile_of(int(task));
    const Window window = window_of(tile);
    window.clear();
    __syncthreads();
#pragma unroll 1
    for (int place = this->slots_in(threadIdx.x); any_lane(place < tiling.slots()); place += this->slots_in(kThreads)) {
      visit_slot(tile, window, place);
    }
    __syncthreads();
    if (!any_lane(window.left + own_column() < sites.level_of(0).width)) return;
    const int origin = sites.map.origin({tile.sample, tile.group, 0, true});
    this->each_vector(kColumnLanes, [&](int channel) { walk_column(window, origin, channel); });
  }

  // The groups of one tile run together, since they share the lines of every tensor.
  DEVICE Tile tile_of(int task) const {
    const int group = sites.map.groups.peel(task);
    const int wo = tiling.across.peel(task) * tiling.width;
    const int ho = tiling.down.peel(task) * tiling.height;
    return {task, group, ho, wo};
  }

  // No tap that counts has a cell before -1, or beyond the map.
  DEVICE Window window_of(const Tile& tile) const {
    const int top = greater(sites.y.anchor(tile.ho) - Tiling::kHalo, -1);
    const int bottom = lesser(sites.y.anchor(tile.ho + tiling.height - 1) + Tiling::kHalo, sites.level_of(0).height);
    const int middle = sites.x.anchor(tile.wo) + (tiling.width - 1) * sites.x.stride / 2;
    unsigned* const heads = shared<unsigned>();
    uint4* const records = reinterpret_cast<uint4*>(heads + Tiling::kMostRows * Tiling::kColumns);
    float* const grads = reinterpret_cast<float*>(records + tiling.slots() * sites.taps);
    return {top, greater(middle - Tiling::kColumns / 2, -1), greater(bottom - top, 0), heads, records, grads};
  }

  // A place beyond the tile or the output has a copy of a slot inside, which is not live.
  DEVICE Slot slot_in(const Tile& tile, int place) const {
    const int wo = tile.wo + tiling.width.peel(place);
    const int ho = tile.ho + place;
    const int end = lesser(tile.ho + tiling.height, int(sites.y.outputs));
    const bool live = ho < end && wo < sites.x.outputs;
    return sites.slot(tile.sample, tile.group, lesser(ho, end - 1), lesser(wo, sites.x.outputs - 1), live);
  }

  DEVICE void visit_slot(const Tile& tile, const Window& window, int place) const {
    const int depth = sites.map.depth;
    const Slot slot = reread(*this).slot_in(tile, place);
    this->each_vector(this->lanes(), [&](int channel) {
      const Span<float> grads = this->load_grads(slot.index, channel);
      if (slot.live && channel < depth) store_tile(window.grads + place * depth + channel, grads);
    });
    this->each_round(slot, [&](Round round, const Tap<float>& tap) {
      const bool adds = round.owns && tap.counts();
      const bool far = adds && !window.holds(tap);
      if (adds && !far) window.link(tap, place * sites.taps + round.position, place * depth);
      if (any_lane(far)) this->scatter(slot, Cell<int>::of(tap).only_if(far), tap.weights(), round.turns);
      this->differentiate(slot, round, tap);
    });
  }

  static DEVICE int own_column() { return threadIdx.x / kColumnLanes % Tiling::kColumns; }

  // It goes one row past its band, for the lower corners of the last cell. The last column of a warp has no neighbour
  // to pass its right corner to, and adds that itself.
  DEVICE void walk_column(const Window& window, int origin, int channel) const {
    const int lane = threadIdx.x % hardware::kWarp;
    const int column = own_column();
    const int band = threadIdx.x / kColumnLanes / Tiling::kColumns;
    const int end = window.rows * (band + 1) / kBands;
    const int x = window.left + column;
    Array<Span<float>, 4> corners{};
#pragma unroll 1
    for (int row = window.rows * band / kBands; row <= end; ++row) {
      if (row < end && channel < sites.map.depth) window.sum_cell(row, column, channel, corners);
      UNROLLED(i, kGradientWidth) {
        const float from_left = shuffle(corners[1][i], (lane - kColumnLanes) & (hardware::kWarp - 1), hardware::kWarp);
        if (lane >= kColumnLanes) corners[0][i] += from_left;
      }
      add_to_pixel(window.top + row, x, origin + channel, corners[0]);
      if (lane >= hardware::kWarp - kColumnLanes) add_to_pixel(window.top + row, x + 1, origin + channel, corners[1]);
      corners = {corners[2], corners[3], {}, {}};
    }
  }

  // Much of a window has no taps, and zeros are not worth an atomic. NaN is not zero.
  DEVICE void add_to_pixel(int y, int x, int origin, const Span<float>& values) const {
    const Level level = sites.level_of(0);
    bool any = false;
    UNROLLED(i, kGradientWidth) any |= values[i] != 0;
    if (!any || !within(y, level.height) || !within(x, level.width)) return;
    float* const sums = this->sums + (origin + (y * level.width + x) * sites.map.pixel_stride);
    add_atomically(sums, values.at);
  }
};

}  // namespace accelops::bilinear
