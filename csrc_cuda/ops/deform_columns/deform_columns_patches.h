// The columns of a deformable convolution, and their gradients.
//
// A block takes some taps of one group, for a patch of outputs. First each thread places a few of those, in the order
// of the offsets' memory, and leaves them in shared memory. Then a run of lanes takes each tap, in the order of the
// columns' memory, and a lane has a vector of its channels. So a tap is placed once, and all accesses are coalesced.
//
// For the map's gradient, each corner joins a list in shared memory, chosen by the low bits of its row and its column.
// A run of lanes walks each list, and adds neighbours with the same pixel together. So a pixel gets about one atomic
// from each patch that reaches it, however far a flow has moved the patch's taps.
#pragma once

#include "bilinear.h"
#include "deform_columns_sites.h"

namespace accelops::deform_columns {

using bilinear::Cell;
using bilinear::Tap;

template <class T>
using TunedFor = bilinear::Tuned<T, bilinear::kMostChannels>;

constexpr int kPatchHeight = 4, kPatchWidth = 16;  // a row of half offsets is then a sector
constexpr int kPatchPixels = kPatchHeight * kPatchWidth;
constexpr int kPatchTaps = 9, kThreadTaps = 3;  // the most for an output, and for a thread
constexpr int kRecords = kPatchPixels * kPatchTaps;
constexpr int kTapLanes = 8;  // A line of the cache. More would repeat a tap's arithmetic, and shuffle more.

template <class V, class I>
struct Patches {
  using S = typename V::Sum;
  using Slot = typename Sites<S, I>::Slot;
  static constexpr int kThreads = kRecords / kThreadTaps;

  // A tap in shared memory. Its four weights lie apart from this.
  struct alignas(2 * sizeof(I)) Record {
    I cell;
    I column;  // where its channels start; negative if it lies beyond the output or the kernel
  };
  static constexpr int kBytes = kRecords * (4 * sizeof(S) + sizeof(Record));

  struct Patch {
    I sample, group;
    int ho, wo, position;
  };

  // A thread's own tap.
  struct Own {
    Slot slot;
    Tap<S> tap;
    int record;
  };

  Sites<S, I> sites;
  V input, columns;  // In the backward pass, these are the columns' gradient.
  SmallCount run;    // the taps of an output in a block
  Divisor<I> runs, across, down;
  SmallCount lanes;  // of a tap: a power of two

  static DEVICE S* weights() { return shared<S>(); }
  static DEVICE Record* records() { return reinterpret_cast<Record*>(weights() + 4 * kRecords); }
  DEVICE int count() const { return kPatchPixels * run; }
  DEVICE Cell<I> cell_of(const Record& record) const { return {record.cell, sites.width}; }
  DEVICE I origin(const Patch& patch) const {
    return (patch.sample * sites.groups + patch.group) * sites.map.sample_stride;
  }

  // The groups of one patch run together, since they share lines of the columns.
  DEVICE Patch patch_of(I task) const {
    const int position = int(runs.peel(task)) * run;
    const I group = sites.groups.peel(task);
    const int wo = int(across.peel(task)) * kPatchWidth;
    const int ho = int(down.peel(task)) * kPatchHeight;
    return {task, group, ho, wo, position};
  }

  // It writes their records. A tap that is not live has the values of one that is, and reads nothing.
  DEVICE Array<Own, kThreadTaps> place(const Patch& patch) const {
    Array<Own, kThreadTaps> own;
    Array<bilinear::TapValues<S>, kThreadTaps> given;
    UNROLLED(i, kThreadTaps) {
      const int item = i * kThreads + threadIdx.x;
      const int pixel = sites.planar() ? threadIdx.x % kPatchPixels : run.quotient(item);
      const int step = sites.planar() ? unsigned(item) / kPatchPixels : item - pixel * run;
      own[i].slot = slot_in(patch, pixel, step, item < count());
      own[i].record = item < count() ? pixel * run + step : item;
    }
    typed(sites.tensors.offset, [&](auto offsets) {
      typed(sites.tensors.mask, [&](auto masks) {
        UNROLLED(i, kThreadTaps) given[i] = sites.values(own[i].slot, offsets, masks);
      });
    });
    UNROLLED(i, kThreadTaps) {
      const Slot& slot = own[i].slot;
      own[i].tap = sites.placed(slot, given[i]);
      if (!slot.live) own[i].tap.y.inside = 0;
      records()[own[i].record] = {Cell<I>::of(own[i].tap).packed, slot.live ? slot.index * sites.map.depth : -1};
    }
    return own;
  }

  template <class Body>
  static DEVICE void typed(Scalars<S> tensor, Body body) {
    if constexpr (V::kWidth > 1) {
      TunedFor<typename V::Element>::typed(tensor, body);
    } else {
      body(tensor);
    }
  }

  DEVICE Slot slot_in(const Patch& patch, unsigned pixel, int step, bool wanted) const {
    const int ho = patch.ho + pixel / kPatchWidth;
    const int wo = patch.wo + pixel % kPatchWidth;
    const int position = patch.position + step;
    const bool live = wanted && ho < sites.y.outputs && wo < sites.x.outputs && position < sites.kernel_taps;
    return sites.slot(patch.sample, patch.group, live ? ho : 0, live ? wo : 0, live ? position : 0, live);
  }

  // Calls body(channel) for each vector that is this lane's, among a run of so many lanes.
  template <class Body>
  DEVICE void each_vector(int among, Body body) const {
#pragma unroll 1
    for (I channel = (threadIdx.x & (among - 1)) * V::kWidth; channel < sites.map.depth; channel += among * V::kWidth) {
      body(channel);
    }
  }

  // Calls body(index) for each of the items that this lane's run has. All lanes of a warp take as many turns.
  template <class Body>
  static DEVICE void each_item(int items, const SmallCount& among, Body body) {
    const int step = among.quotient(kThreads);
#pragma unroll 1
    for (int index = among.quotient(threadIdx.x); index < items; index += step) body(index);
  }
};

template <class V, class I>
struct PatchColumns : Patches<V, I> {
  using Base = Patches<V, I>;
  using Base::sites;
  using typename Base::S;
  static constexpr int kBlocks = V::kWidth > 1 ? 6 : 2;

  DEVICE void operator()(Index task) const {
    const auto patch = this->patch_of(I(task));
    const auto own = this->place(patch);
    UNROLLED(i, kThreadTaps) store_tile(this->weights() + 4 * own[i].record, own[i].tap.weights());
    __syncthreads();
    const I origin = this->origin(patch);
    this->each_item(this->count(), this->lanes, [&](int index) {
      const auto record = this->records()[index];
      if (record.column < 0) return;
      const Array<S, 4> weights = load_tile<4>(this->weights() + 4 * index);
      this->each_vector(this->lanes, [&](I channel) {
        const auto pixels = this->cell_of(record).load(this->input, sites.map, origin + channel);
        typename V::Values sums{};
        UNROLLED(c, 4) {
          UNROLLED(i, V::kWidth) add_product(sums[i], weights[c], pixels[c][i]);
        }
        (this->columns + (record.column + channel)).store(sums);
      });
    });
  }
};

// The lists of a patch's corners. An entry is four times its tap's record, plus its corner.
struct CornerLists {
  static constexpr int kRows = 16, kColumns = 32;  // which usual taps seldom outgrow
  static constexpr int kLists = kRows * kColumns;
  // A link has an entry in its low bits, and above them the number of the part of the map that its pixel lies in.
  static constexpr unsigned kEntries = 1 << 12, kEnd = ~0u, kMostParts = kEnd / kEntries;
  static constexpr int kBytes = (kLists + 4 * kRecords) * sizeof(unsigned);
  static_assert(4 * kRecords < kEntries);

  unsigned *heads, *next;

  // The lists under a patch's own columns come together. They are the longest, so a warp's lanes wait less.
  static DEVICE unsigned list_of(unsigned y, unsigned x) {
    return (x % kColumns / kPatchWidth * kRows + y % kRows) * kPatchWidth + x % kPatchWidth;
  }

  template <class S>
  DEVICE void link(const Tap<S>& tap, int record) const {
    const unsigned across = (unsigned(tap.level.width) + kColumns - 1) / kColumns;
    Array<unsigned, 4> before{};
    UNROLLED(c, 4) {
      const unsigned y = tap.y.first + c / 2;
      const unsigned x = tap.x.first + c % 2;
      const unsigned part = y / kRows * across + x / kColumns;
      if (tap.reads(c)) before[c] = atomicExch(heads + list_of(y, x), part * kEntries + 4 * record + c);
    }
    write_shared(reinterpret_cast<uint4*>(next) + record, make_uint4(before[0], before[1], before[2], before[3]));
  }
};

// The gradients of the taps, if `sites` has room for any, and the map's, which is added to `sums` with atomics.
template <class V, class I>
struct PatchGradients : Patches<V, I> {
  using Base = Patches<V, I>;
  using Base::sites;
  using typename Base::S;
  static constexpr int kBlocks = V::kWidth > 1 ? 4 : 2;
  static constexpr int kBytes = Base::kBytes + CornerLists::kBytes;
  S* sums;
  SmallCount list_lanes;  // a power of two
  unsigned same_pixel;    // Two links of a list that differ by less have one pixel. It is zero for a vast map.

  DEVICE void operator()(Index task) const {
    const auto patch = this->patch_of(I(task));
    const auto own = this->place(patch);
    unsigned* const heads = reinterpret_cast<unsigned*>(this->records() + kRecords);
    const CornerLists lists{heads, heads + CornerLists::kLists};
    for (int list = threadIdx.x; list < CornerLists::kLists; list += this->kThreads) heads[list] = CornerLists::kEnd;
    __syncthreads();
    if (sites.tensors.grad_offset || sites.tensors.grad_mask) {
      this->each_item(this->count(), this->lanes, [&](int index) { dot(index, this->origin(patch)); });
      __syncthreads();
      UNROLLED(i, kThreadTaps) {
        if (!own[i].slot.live) continue;
        sites.set_gradients(own[i].slot, own[i].tap.derivatives(load_tile<4>(this->weights() + 4 * own[i].record)));
      }
    }
    if (!sums) return;
    UNROLLED(i, kThreadTaps) {
      store_tile(this->weights() + 4 * own[i].record, own[i].tap.weights());
      lists.link(own[i].tap, own[i].record);
    }
    __syncthreads();
    this->each_item(CornerLists::kLists, list_lanes, [&](int list) {
      const unsigned head = heads[list];
      if (head == CornerLists::kEnd) return;
      this->each_vector(list_lanes, [&](I channel) { walk(lists, head, this->origin(patch), channel); });
    });
  }

  // Leaves the dot products of a tap's gradient with each corner in the place of its weights.
  DEVICE void dot(int index, I origin) const {
    const auto record = this->records()[index];
    Array<S, 4> dots{};
    this->each_vector(this->lanes, [&](I channel) {
      const auto grads = (this->columns + (record.column + channel)).load_if(record.column >= 0);
      const auto pixels = this->cell_of(record).load(this->input, sites.map, origin + channel);
      UNROLLED(c, 4) {
        UNROLLED(i, V::kWidth) add_product(dots[c], grads[i], pixels[c][i]);
      }
    });
    sum_lanes(dots, this->lanes);
    if (!(threadIdx.x & (this->lanes - 1))) store_tile(this->weights() + 4 * index, dots);
  }

  DEVICE void walk(const CornerLists& lists, unsigned link, I origin, I channel) const {
    const V grads = this->columns + channel;
#pragma unroll 1
    do {
      const unsigned first = link;
      typename V::Values total{};
#pragma unroll 1
      do {
        const unsigned entry = link % CornerLists::kEntries;
        const auto grad = (grads + this->records()[entry / 4].column).load();
        const S weight = this->weights()[entry];
        link = lists.next[entry];
        UNROLLED(i, V::kWidth) add_product(total[i], weight, grad[i]);
      } while ((link ^ first) < same_pixel);
      add_to_corner(first % CornerLists::kEntries, origin + channel, total);
    } while (link != CornerLists::kEnd);
  }

  DEVICE void add_to_corner(unsigned entry, I origin, const typename V::Values& total) const {
    constexpr int kWidth = lesser(V::kWidth, bilinear::kGradientWidth);
    const I pixel =
        (this->records()[entry / 4].cell >> Cell<I>::kCornerBits) + (entry & 2 ? sites.width : 0) + int(entry & 1);
    UNROLLED(span, V::kWidth / kWidth) {
      S terms[kWidth];
      UNROLLED(i, kWidth) terms[i] = total[span * kWidth + i];
      add_atomically(sums + (origin + pixel * sites.map.pixel_stride + span * kWidth), terms);
    }
  }
};

}  // namespace accelops::deform_columns
