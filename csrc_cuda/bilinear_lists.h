// The map's gradient with the same bits on every run.
//
// Taps are chained into a list for each cell, in whatever order they arrive. Each list is then sorted, and each pixel
// gathers from the four cells around it. That takes a word for each tap and each cell, and no sum is atomic.
#pragma once

#include "bilinear.h"

namespace accelops::bilinear {

struct Lists {
  static constexpr Index kEnd = -1;
  Index *heads, *next;  // of each cell, and of each tap

  // Cells start at -1.
  static Index cells(const Map& map, Index batch) { return batch * (map.height + 1) * (map.width + 1) * map.groups; }
  DEVICE Index& head(const Map& map, Index sample, int y, int x, Index group) const {
    return heads[((sample * (map.height + 1) + y + 1) * (map.width + 1) + x + 1) * map.groups + group];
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
    if (!tap.corners()) return;
    Index& head = lists.head(sites.map, slot.sample, tap.y.first, tap.x.first, slot.group);
    lists.next[item] = Index(atomicExch(reinterpret_cast<unsigned long long*>(&head), item));
  }
};

// A thread for each cell merges ever longer runs, so even a list of all the taps takes n log n steps.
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
          left = *link, --lefts;
        } else {
          right = *link, --rights;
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
  Count taps, vectors, width, height;

  DEVICE void operator()(Index item) const {
    const Map& map = sites.map;
    Index sample = item;
    const Index channel = vectors.peel(sample) * V::kWidth, group = map.groups.peel(sample);
    const int x = int(width.peel(sample)), y = int(height.peel(sample));
    typename V::Values sums{};
#pragma unroll 1
    for (int c = 0; c < 4; ++c) {
      const int j = c / 2, i = c % 2;
      for (Index link = lists.head(map, sample, y - j, x - i, group); link != Lists::kEnd; link = lists.next[link]) {
        Index index = link;
        const int position = int(taps.peel(index));
        const auto grads = (grad + (index * map.depth + channel)).load();
        const auto tap = sites.tap(sites.slot(index), position);
        const auto weight = j ? (i ? tap.weight(1, 1) : tap.weight(1, 0)) : (i ? tap.weight(0, 1) : tap.weight(0, 0));
        UNROLLED(k, V::kWidth) add_product(sums[k], weight, grads[k]);
      }
    }
    (result + item * V::kWidth).store(sums);
  }
};

}  // namespace accelops::bilinear
