// Bilinear sampling of a channels-last map at moving taps, and its gradients.
//
// A slot is one group of channels at one output pixel, and belongs to a run of lanes that each own 16 bytes of it. The
// lanes take turns: each places one tap, and then all of them visit those taps, whose cells and weights travel by
// shuffle. So a tap is placed once for its group, and no shared memory takes room from the cache that serves the map.
//
// `Sites` says where the taps are: see `dcnv3.cu`, and `ms_deform_attn.cu` for a map of several levels.
#pragma once

#include "launch.h"

namespace accelops::bilinear {

// A tap's two neighbours along one axis.
template <class S>
struct Neighbours {
  int first;
  int inside;  // a bit for each; none if the tap does not count
  S weight[2];

  // At anchor + t. The weights come from t alone, since adding the anchor would round it.
  static DEVICE Neighbours locate(int anchor, S t, int side) {
    constexpr S kFar = 1 << 24;  // outside any map, as NaN is
    const bool near = fabs(t) < kFar;
    t = near ? t : 0;
    const S cell = floor(t);
    const int first = anchor + int(cell);
    const bool counts = near && side > 0 && first < side && first >= (t == cell ? 0 : -1);
    const int inside = int(first >= 0) | int(first + 1 < side) << 1;
    return {counts ? first : 0, counts ? inside : 0, {(cell + 1) - t, t - cell}};
  }
};

// Where a tap's own map lies among the sample's pixels.
struct Level {
  int start, width;
};

// Corner 2 * j + i of a cell is its row j and column i.
template <class S>
struct Tap {
  Neighbours<S> y, x;
  S mask;
  Level level;

  DEVICE Index pixel() const { return level.start + Index(y.first) * level.width + x.first; }  // of its first corner
  DEVICE int corners() const { return (y.inside & 1) * x.inside | (y.inside & 2) * x.inside << 1; }
  DEVICE S weight(int j, int i) const { return y.weight[j] * mask * x.weight[i]; }
};

struct Map {
  Index pixels;  // of one sample
  Count groups;
  Index depth, pixel_stride;

  template <class Slot>
  DEVICE Index origin(const Slot& slot) const {
    return slot.sample * pixels * pixel_stride + slot.group * depth;
  }
};

// A tap's first corner, from its slot's channels at the sample's first pixel, and in the low bits the corners it reads.
struct Cell {
  long long packed;
  Index row_stride;

  DEVICE bool reads(int corner) const { return int(packed) >> corner & 1; }

  template <class Cursor>
  DEVICE Array<Cursor, 4> corners(Cursor origin, const Map& map) const {
    const Cursor upper = origin + (packed >> 4), lower = upper + row_stride;
    return {upper, upper + map.pixel_stride, lower, lower + map.pixel_stride};
  }

  // Calls body(corner, its channels), with all four loads under way first. One that is not read gives zeros.
  template <class V, class Body>
  DEVICE void each_corner(const V& origin, const Map& map, Body body) const {
    const auto places = corners(origin, map);
    typename V::Bits pixels[4];
    UNROLLED(c, 4) pixels[c] = places[c].load_if(reads(c));
    UNROLLED(c, 4) body(c, pixels[c]);
  }
};

// What the three kernels that go by slots share. No thread leaves early, because of the shuffles.
template <class Sites>
struct BySlot {
  using S = typename Sites::Sum;
  using Slot = typename Sites::Slot;
  static constexpr int kThreads = 512, kBlocks = sizeof(S) == 4 ? 2 : 1;  // some 64 pixels, whose taps overlap

  Sites sites;
  SmallCount lanes;

  BySlot(const Sites& sites, int width) : sites(sites), lanes(lanes_for(sites.map, width)) {}
  static int lanes_for(const Map& map, int width) { return power_of_two(map.depth / width, kNarrowestWarp); }

  DEVICE int lane() const { return threadIdx.x & (lanes - 1); }
  DEVICE Slot slot_of(Index task) const {
    return sites.slot_at(task * lanes.quotient(blockDim.x) + lanes.quotient(threadIdx.x));
  }
  DEVICE Tap<S> own_tap(const Slot& slot, int first) const {
    return slot.live && first + lane() < sites.taps ? sites.tap(slot, first + lane()) : Tap<S>{};
  }

  DEVICE Cell cell_of(const Tap<S>& tap) const {
    return {tap.pixel() * (sites.map.pixel_stride * 16) + tap.corners(), tap.level.width * sites.map.pixel_stride};
  }
  DEVICE Cell from_lane(const Cell& own, int turn) const {
    if constexpr (Sites::kLevels) {
      return {shuffle(own.packed, turn, lanes), shuffle(static_cast<long long>(own.row_stride), turn, lanes)};
    } else {
      return {shuffle(own.packed, turn, lanes), sites.row_stride};
    }
  }

  // Calls body(cell, weights) for each tap of the slot. A corner that is not read has a weight of zero.
  template <class Body>
  DEVICE void each_tap(const Slot& slot, bool reading, Body body) const {
#pragma unroll 1
    for (int first = 0; first < sites.taps; first += lanes) {
      const Tap<S> tap = own_tap(slot, first);
      const Cell own = cell_of(tap);
      Array<S, 4> own_weights;
      UNROLLED(c, 4) own_weights[c] = own.reads(c) ? tap.weight(c / 2, c % 2) : 0;
#pragma unroll 1
      for (int turn = 0; turn < lesser(int(lanes), sites.taps - first); ++turn) {
        Array<S, 4> weights;
        UNROLLED(c, 4) weights[c] = shuffle(own_weights[c], turn, lanes);
        const Cell cell = from_lane(own, turn);
        if (reading) body(cell, weights);
      }
    }
  }
};

template <class Sites, class V>
struct Sample : BySlot<Sites> {
  V input, output;

  DEVICE void operator()(Index task) const {
    const Map& map = this->sites.map;
    const auto slot = this->slot_of(task);
    for (Index first = 0; first < map.depth; first += this->lanes * V::kWidth) {
      const Index channel = first + this->lane() * V::kWidth;
      const bool live = slot.live && channel < map.depth;
      const V origin = input + (map.origin(slot) + channel);
      typename V::Values sums{};
      this->each_tap(slot, live, [&](Cell cell, const auto& weights) {
        cell.each_corner(origin, map, [&](int c, const auto& pixel) {
          UNROLLED(i, V::kWidth) add_product(sums[i], weights[c], pixel[i]);
        });
      });
      if (live) (output + (slot.index * map.depth + channel)).store(sums);
    }
  }
};

// The map's gradient, added with atomics to zeros of type S. A lane has as many channels as one atomic takes, so that
// neighbouring lanes fill whole sectors.
template <class Sites, class V>
struct Scatter : BySlot<Sites> {
  using S = typename V::Sum;
  V grad;
  S* sums;

  DEVICE void operator()(Index task) const {
    const Map& map = this->sites.map;
    const auto slot = this->slot_of(task);
    for (Index first = 0; first < map.depth; first += this->lanes * V::kWidth) {
      const Index channel = first + this->lane() * V::kWidth;
      const bool live = slot.live && channel < map.depth;
      const auto grads = V::widen((grad + (slot.index * map.depth + channel)).load_if(live));
      S* const origin = sums + map.origin(slot) + channel;
      this->each_tap(slot, live, [&](Cell cell, const auto& weights) {
        const auto places = cell.corners(origin, map);
        UNROLLED(c, 4) {
          S terms[V::kWidth];
          UNROLLED(i, V::kWidth) terms[i] = weights[c] * grads[i];
          if (cell.reads(c)) add_atomically(places[c], terms);
        }
      });
    }
  }
};

// The gradients of the taps' positions and masks, from the dot products of `grad` with each corner.
template <class Sites, class V>
struct TapGradients : BySlot<Sites> {
  using S = typename V::Sum;
  using Dots = Array<S, 4>;
  static constexpr int kThreads = 256, kBlocks = 2;  // it holds too much for 64 registers
  V grad, input;

  DEVICE void operator()(Index task) const {
    const Sites& sites = this->sites;
    const int lanes = this->lanes, lane = this->lane();
    const auto slot = this->slot_of(task);
    const Index depth = slot.live ? sites.map.depth : 0, channel = lane * V::kWidth;
    const V own_grad = grad + (slot.index * depth + channel), origin = input + (sites.map.origin(slot) + channel);
    const auto grads = V::widen(own_grad.load_if(channel < depth));
#pragma unroll 1
    for (int first = 0; first < sites.taps; first += lanes) {
      const Tap<S> tap = this->own_tap(slot, first);
      const Cell own = this->cell_of(tap);
      Dots own_dots{};
#pragma unroll 1
      for (int turn = 0; turn < lesser(lanes, sites.taps - first); ++turn) {
        const Cell cell = this->from_lane(own, turn);
        Dots dots{};
        if (channel < depth) add_dots(dots, cell, origin, grads);
#pragma unroll 1
        for (Index next = lanes * V::kWidth; channel + next < depth; next += lanes * V::kWidth) {
          add_dots(dots, cell, origin + next, V::widen((own_grad + next).load()));
        }
        sum_lanes(dots, lanes);
        if (turn == lane) own_dots = dots;
      }
      if (slot.live && first + lane < sites.taps) finish(slot, first + lane, tap, own_dots);
    }
  }

  DEVICE void add_dots(Dots& dots, Cell cell, const V& origin, const typename V::Values& grads) const {
    cell.each_corner(origin, this->sites.map, [&](int c, const auto& pixel) {
      UNROLLED(i, V::kWidth) add_product(dots[c], grads[i], pixel[i]);
    });
  }

  DEVICE void finish(const typename Sites::Slot& slot, int index, const Tap<S>& tap, Dots dots) const {
    UNROLLED(c, 4) dots[c] = tap.corners() >> c & 1 ? dots[c] : 0;  // a NaN in `grad` has met the zeros outside
    const S mask = tap.corners() ? tap.mask : 0;
    S rows[2], slopes[2];
    UNROLLED(j, 2) {
      rows[j] = tap.x.weight[0] * dots[2 * j] + tap.x.weight[1] * dots[2 * j + 1];
      slopes[j] = dots[2 * j + 1] - dots[2 * j];
    }
    const auto blend = [&](const S(&pair)[2]) { return tap.y.weight[0] * pair[0] + tap.y.weight[1] * pair[1]; };
    this->sites.set_gradients(slot, index, mask * (rows[1] - rows[0]), mask * blend(slopes), blend(rows));
  }
};

// Rounds the scattered sums of a half map.
template <class V>
struct Narrow : PerThread {
  const float* sums;
  V result;

  DEVICE void operator()(Index item) const {
    constexpr int kWidth = lesser(V::kWidth, kSpan<float>);
    const Vectors<float, kWidth> source{const_cast<float*>(sums)};
    typename V::Values values;
    UNROLLED(part, V::kWidth / kWidth) {
      const auto bits = (source + (item * V::kWidth + part * kWidth)).load();
      UNROLLED(i, kWidth) values[part * kWidth + i] = bits[i];
    }
    (result + item * V::kWidth).store(values);
  }
};

}  // namespace accelops::bilinear
