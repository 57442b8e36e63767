// The map's gradient with the same bits on every run.
//
// Each tap joins the list of the first pixel that it reads, in whatever order they arrive. Each list is then sorted,
// and each pixel gathers from the four lists that may reach it. That takes a word for each tap and each pixel of a
// group, and no sum is atomic. These kernels take the `Sites` of the general path.
#pragma once

#include "bilinear_taps.h"
#include "launch.h"

namespace accelops::bilinear {

struct Lists {
  static constexpr Index kEnd = -1;
  Index *heads, *next;  // of each pixel of a group, and of each tap

  DEVICE Index& head(const Map<Index>& map, Index sample, Index pixel, Index group) const {
    return heads[(sample * map.pixels + pixel) * map.groups + group];
  }
};

// A thread for each tap.
template <class Sites>
struct Chain : PerThread {
  Sites sites;
  Lists lists;
  Count taps;

  DEVICE void operator()(Index item) const {
    Index index = item;
    const int position = int(taps.peel(index));
    const auto slot = sites.slot(index);
    const auto tap = sites.tap(slot, position);
    if (!tap.counts()) return;
    const Index pixel = tap.template pixel<Index>() + (tap.y.first < 0) * tap.level.width + (tap.x.first < 0);
    Index& head = lists.head(sites.map, slot.sample, pixel, slot.group);
    lists.next[item] = Index(atomicExch(reinterpret_cast<unsigned long long*>(&head), item));
  }
};

// A thread for each list merges ever longer runs, so even a list of all the taps takes n log n steps.
struct SortLists : PerThread {
  Lists lists;

  DEVICE void operator()(Index cell) const {
    for (Index run = 1; merge_runs(lists.heads + cell, run) > 1; run *= 2) {
    }
  }

  // Merges each two neighbouring runs of this length, and counts the results.
  DEVICE Index merge_runs(Index* link, Index run) const {
    Index merges = 0;
    for (Index left = *link; left != Lists::kEnd; ++merges) {
      Index right = left, lefts = 0, rights = run;
      for (; lefts < run && right != Lists::kEnd; ++lefts) right = lists.next[right];
      for (;;) {
        const bool has_right = rights && right != Lists::kEnd;
        if (!lefts && !has_right) break;
        const bool from_left = lefts && (!has_right || left < right);
        *link = from_left ? left : right;
        link = lists.next + *link;
        if (from_left) {
          left = *link;
          --lefts;
        } else {
          right = *link;
          --rights;
        }
      }
      left = right;
    }
    *link = Lists::kEnd;
    return merges;
  }
};

// A thread for each vector of the map.
template <class Sites, class V>
struct GatherLists : PerThread {
  Sites sites;
  Lists lists;
  V grad, result;
  Count taps, vectors, pixels;

  DEVICE void operator()(Index item) const {
    const Map<Index>& map = sites.map;
    Index sample = item;
    const Index channel = vectors.peel(sample) * V::kWidth;
    const Index group = map.groups.peel(sample);
    const Index pixel = pixels.peel(sample);
    const Level level = sites.level_of(pixel);
    typename V::Values sums{};
#pragma unroll 1
    for (int list = 0; list < 4; ++list) {
      const Index first = pixel - list / 2 * Index(level.width) - list % 2;
      if (first < level.start || (list % 2 && level.width == 1)) continue;
      for (Index link = lists.head(map, sample, first, group); link != Lists::kEnd; link = lists.next[link]) {
        Index index = link;
        const int position = int(taps.peel(index));
        const auto grads = (grad + (index * map.depth + channel)).load();
        const auto tap = sites.tap(sites.slot(index), position);
        const Index distance = pixel - tap.template pixel<Index>();
        UNROLLED(c, 4) {
          if (!tap.reads(c) || distance != c / 2 * level.width + c % 2) continue;
          UNROLLED(k, V::kWidth) add_product(sums[k], tap.weights()[c], grads[k]);
        }
      }
    }
    (result + item * V::kWidth).store(sums);
  }
};

}  // namespace accelops::bilinear
