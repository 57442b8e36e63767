// Bilinear sampling of a channels-last map at moving taps, and its gradients. `bilinear_taps.h` says what `Sites` is.
//
// A slot belongs to a run of lanes that each own one vector of its channels. The lanes take turns: in a round each
// places one tap, and then all of them visit those taps, whose cells and weights travel by shuffle. So a tap is placed
// once for its group, and no shared memory takes room from the cache that serves the map.
#pragma once

#include "bilinear_taps.h"
#include "launch.h"

namespace accelops::bilinear {

// The floats that one atomic instruction adds. Only device code knows its architecture.
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
constexpr int kAtomicWidth = hardware::kVectorAtomicsFrom ? 4 : 1;
#else
constexpr int kAtomicWidth = 1;
#endif

// In unrolled rounds, AMD's compiler puts off every sum of half features until the store, and takes 250 registers.
#ifdef __HIP__
constexpr bool kUnrollsRounds = false;
#else
constexpr bool kUnrollsRounds = true;
#endif

// AMD's scheduler would wait for one corner and use it, to have its registers for the next. So each word of each corner
// passes through an empty instruction that needs all four loads.
template <class Bits>
DEVICE void arrive_together([[maybe_unused]] Array<Bits, 4>& pixels) {
#ifdef __HIP__
  UNROLLED(i, int(sizeof(Bits)) / 4) {
    asm("" : "+v"(pixels[0].words[i]), "+v"(pixels[1].words[i]), "+v"(pixels[2].words[i]), "+v"(pixels[3].words[i]));
  }
#endif
}

// The channels of a tuned lane in the backward pass, whatever their dtype. The widest atomic takes as many sums.
constexpr int kGradientWidth = 4;

// All that a lane needs to find the corners of another's tap.
template <class I>
struct Cell {
  // NVIDIA has one instruction that turns bits into predicates, but its compiler will not take the lowest bit that way.
  static constexpr int kFirstCorner = 1, kCornerBits = kFirstCorner + 4;
  I packed;  // the first corner's pixel, and below that a bit for each corner that is read
  int width;

  template <class S>
  static DEVICE Cell of(const Tap<S>& tap) {
    const I pixel = tap.counts() ? tap.template pixel<I>() : 0;
    return {pixel * (1 << kCornerBits) + (tap.corners() << kFirstCorner), tap.level.width};
  }

  DEVICE bool reads(int corner) const { return int(packed) >> (kFirstCorner + corner) & 1; }
  DEVICE Cell only_if(bool wanted) const { return {wanted ? packed : 0, width}; }

  // Their indices in the map, for the channel whose index at the sample's first pixel is `origin`.
  DEVICE Array<I, 4> corners(const Map<I>& map, I origin) const {
    const I upper = origin + (packed >> kCornerBits) * map.pixel_stride;
    const I lower = upper + width * map.pixel_stride;
    return {upper, upper + map.pixel_stride, lower, lower + map.pixel_stride};
  }

  // All four loads are under way before any is used. A corner that is not read gives zeros.
  template <class V>
  DEVICE Array<typename V::Bits, 4> load(const V& input, const Map<I>& map, I origin) const {
    const Array<I, 4> indices = corners(map, origin);
    Array<typename V::Bits, 4> pixels;
    UNROLLED(c, 4) pixels[c] = (input + indices[c]).load_if(reads(c));
    if constexpr (V::kWidth > 1) arrive_together(pixels);
    return pixels;
  }
};

// The taps that a slot's lanes place together.
struct Round {
  int position;  // of this lane's own
  bool owns;     // false for a spare lane, which has a copy of another's tap
  int turns;
};

// What the kernels that go by slots share. No thread leaves early, because of the shuffles.
template <class Sites, int Width>
struct BySlot {
  using Path = typename Sites::Path;
  using S = typename Path::Sum;
  using I = typename Path::I;
  using Slot = typename Sites::Slot;
  using V = decltype(Path::template features<Width>({}));

  static constexpr int kTunedLanes = Path::kChannels / V::kWidth;
  static constexpr bool kMayBeDeeper = Path::kChannels == kMostChannels;

  Sites sites;
  SmallCount general_lanes;  // no more than a shallow group needs

  explicit BySlot(const Sites& sites) : sites(sites), general_lanes(power_of_two(sites.map.depth, kMostChannels)) {}

  ANYWHERE int lanes() const { return Path::kTuned ? kTunedLanes : int(general_lanes); }
  DEVICE int lane() const { return threadIdx.x & (lanes() - 1); }
  DEVICE int slots_in(unsigned threads) const {
    return Path::kTuned ? threads / lanes() : general_lanes.quotient(threads);
  }
  DEVICE Slot slot_of(Index task, int threads) const {
    return sites.slot_at(I(task) * slots_in(threads) + slots_in(threadIdx.x));
  }

  // Calls body(channel) for each vector of a group that is this lane's, among a run of lanes. It may be past the last.
  template <int N = V::kWidth, class Body>
  DEVICE void each_vector(int run, Body body) const {
    I start = 0;
#pragma unroll 1
    do {
      body(start + I(threadIdx.x & (run - 1)) * N);
      start += run * N;
    } while (kMayBeDeeper && start < sites.map.depth);
  }

  // Calls body(round, this lane's tap). If the caller knows that there are `Taps` taps, the rounds are unrolled.
  template <int Taps = 0, class Body>
  DEVICE void each_round(const Slot& slot, Body body) const {
    [[maybe_unused]] constexpr int kUnrolled = Taps ? Taps : 1;
    const int taps = Taps ? Taps : sites.taps;
    int first = 0;
#pragma unroll kUnrolled
    do {
      const int position = first + lane();
      const Round round{lesser(position, taps - 1), slot.live && position < taps, lesser(lanes(), taps - first)};
      body(round, sites.tap(slot, round.position));
      first += lanes();
    } while (first < taps);
  }

  DEVICE Cell<I> from_lane(const Cell<I>& own, int lane, int run) const {
    return {shuffle(own.packed, lane, run), Sites::kLevels ? shuffle(own.width, lane, run) : own.width};
  }

  // Calls body(cell, weights) for the taps of `turns` lanes of a run, from `first` on.
  template <int Unrolled, class Body>
  DEVICE void each_turn(const Cell<I>& own, const Array<S, 4>& own_weights, int first, int turns, int run,
                        Body body) const {
#pragma unroll Unrolled
    for (int turn = 0; turn < lanes(); ++turn) {
      if (turn && turn >= turns) break;
      const Cell<I> cell = from_lane(own, first + turn, run);
      Array<S, 4> weights;
      UNROLLED(c, 4) weights[c] = shuffle(own_weights[c], first + turn, run);
      body(cell, weights);
    }
  }
};

template <class Sites>
struct Sample : BySlot<Sites, 0> {
  using Base = BySlot<Sites, 0>;
  using typename Base::I, typename Base::S, typename Base::V;
  static constexpr int kThreads = 512, kBlocks = Base::Path::kTuned ? 2 : 1;  // some 64 pixels, whose taps overlap
  static constexpr int kUnrolledTurns = Base::Path::kTuned ? Base::kTunedLanes : 1;
  V input, output;

  DEVICE void operator()(Index task) const {
    if (!this->sites.admits(task)) return;
    const Map<I>& map = this->sites.map;
    const auto slot = this->slot_of(task, kThreads);
    this->each_vector(this->lanes(), [&](I channel) {
      const auto sums = sum_taps(slot, map.origin(slot) + lesser(channel, map.depth - V::kWidth));
      if (slot.live && channel < map.depth) (output + (slot.index * map.depth + channel)).store(sums);
    });
  }

  DEVICE typename V::Values sum_taps(const typename Sites::Slot& slot, I origin) const {
    typename V::Values sums{};
    const auto add = [&](const Cell<I>& cell, const Array<S, 4>& weights) {
      const auto pixels = cell.load(input, this->sites.map, origin);
      UNROLLED(c, 4) {
        UNROLLED(i, V::kWidth) add_product(sums[i], weights[c], pixels[c][i]);
      }
    };
    const auto take_turns = [&](Round round, const Tap<S>& tap) {
      this->template each_turn<kUnrolledTurns>(Cell<I>::of(tap), tap.weights(), 0, round.turns, this->lanes(), add);
    };
    constexpr int kUsualTaps = Base::Path::kTuned && kUnrollsRounds ? Sites::kUsualTaps : 0;
    if (kUsualTaps && this->sites.taps == kUsualTaps) {
      this->template each_round<kUsualTaps>(slot, [&](Round round, const Tap<S>& tap) {
        if (round.turns > 1) return take_turns(round, tap);
        add(Cell<I>::of(tap), tap.weights());  // the spare lanes have placed this tap too
      });
    } else {
      this->each_round(slot, take_turns);
    }
    return sums;
  }
};

// The gradients of the taps, if `sites` has room for any, and the map's, which is added to `sums` with atomics.
template <class Sites>
struct Gradients : BySlot<Sites, kGradientWidth> {
  using Base = BySlot<Sites, kGradientWidth>;
  using Base::sites;
  using typename Base::I, typename Base::S, typename Base::V, typename Base::Path, typename Base::Slot;
  static constexpr int kThreads = 256, kBlocks = Path::kTuned ? 4 : 2;
  Scalars<S> input;
  void* grad;  // of the output, in the same dtype
  S* sums;

  DEVICE void operator()(Index task) const {
    if (!sites.admits(task)) return;
    const Slot slot = this->slot_of(task, kThreads);
    this->each_round(slot, [&](Round round, const Tap<S>& tap) {
      differentiate(slot, round, tap);
      if (sums) scatter(slot, Cell<I>::of(tap).only_if(round.owns), tap.weights(), round.turns);
    });
  }

  // Zeros for a channel past the last.
  template <int N = V::kWidth>
  DEVICE auto load_grads(I slot_index, I channel) const {
    const auto grads = Path::template features<N>({grad, input.dtype}) + (slot_index * sites.map.depth + channel);
    return grads.widen(grads.load_if(channel < sites.map.depth));
  }

  DEVICE void differentiate(const Slot& slot, Round round, const Tap<S>& tap) const {
    if (!sites.tensors.grad_offset && !sites.tensors.grad_mask) return;
    const Array<S, 4> dots = dots_of(slot, Cell<I>::of(tap), round.turns);
    if (round.owns) reread(*this).sites.set_gradients(slot, round.position, tap, tap.derivatives(dots));
  }

  // The dot products of the slot's gradient with each corner of this lane's tap.
  DEVICE Array<S, 4> dots_of(const Slot& slot, const Cell<I>& own, int turns) const {
    const int lanes = this->lanes();
    const I depth = sites.map.depth;
    const I first = this->lane() * V::kWidth;
    const I origin = sites.map.origin(slot);
    const auto first_grads = load_grads(slot.index, first);
    Array<S, 4> own_dots{};
    int turn = 0;
#pragma unroll 1
    do {
      const Cell<I> cell = this->from_lane(own, turn, lanes);
      Array<S, 4> dots{};
      add_dots(dots, cell.only_if(first < depth), origin + first, first_grads);
#pragma unroll 1
      for (I channel = first + kMostChannels; Base::kMayBeDeeper && channel < depth; channel += kMostChannels) {
        add_dots(dots, cell, origin + channel, load_grads(slot.index, channel));
      }
      sum_lanes(dots, lanes);
      if (turn == this->lane()) own_dots = dots;
    } while (++turn < turns);
    return own_dots;
  }

  DEVICE void add_dots(Array<S, 4>& dots, const Cell<I>& cell, I origin, const typename V::Values& grads) const {
    const auto pixels = cell.load(Path::template features<V::kWidth>(input), sites.map, origin);
    UNROLLED(c, 4) {
      UNROLLED(i, V::kWidth) add_product(dots[c], grads[i], pixels[c][i]);
    }
  }

  // Neighbouring lanes must add to neighbouring addresses, or each sector would take several atomics. So where an
  // atomic is narrower than a vector, the lanes of several slots form one run, which serves those slots in turn.
  DEVICE void scatter(const Slot& slot, const Cell<I>& own, const Array<S, 4>& own_weights, int turns) const {
    constexpr int kWidth = lesser(V::kWidth, kAtomicWidth);
    const int lanes = this->lanes();
    const int run = lanes * (V::kWidth / kWidth);
#pragma unroll 1
    for (int first = 0; first < run; first += lanes) {
      const I index = kWidth == V::kWidth ? slot.index : shuffle(slot.index, first, run);
      const I origin = kWidth == V::kWidth ? sites.map.origin(slot) : shuffle(sites.map.origin(slot), first, run);
      this->template each_vector<kWidth>(run, [&](I channel) {
        const auto grads = load_grads<kWidth>(index, channel);
        const auto add = [&](const Cell<I>& cell, const Array<S, 4>& weights) {
          add_to_corners(cell.only_if(channel < sites.map.depth), origin + channel, weights, grads);
        };
        this->template each_turn<1>(own, own_weights, first, turns, run, add);
      });
    }
  }

  template <int N>
  DEVICE void add_to_corners(const Cell<I>& cell, I origin, const Array<S, 4>& weights,
                             const Array<S, N>& grads) const {
    const Array<I, 4> indices = cell.corners(sites.map, origin);
    UNROLLED(c, 4) {
      S terms[N];
      UNROLLED(i, N) terms[i] = weights[c] * grads[i];
      if (cell.reads(c)) add_atomically(sums + indices[c], terms);
    }
  }
};

// Rounds the scattered sums of a half map. A lane takes one span of them, so that a warp reads whole sectors.
template <class V>
struct Narrow : PerThread {
  Vectors<float, V::kWidth> sums;
  V result;

  DEVICE void operator()(Index item) const {
    (result + item * V::kWidth).store(sums.widen((sums + item * V::kWidth).load()));
  }
};

}  // namespace accelops::bilinear
