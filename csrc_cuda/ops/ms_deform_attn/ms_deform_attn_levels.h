// Finding the level of a tap of deformable attention, and whether sizes that are on the device are the value's.
//
// The tuned kernels take a few levels as arguments. For any number of them, a small kernel first writes each tap's
// level into a table.
#pragma once

#include "bilinear_taps.h"
#include "launch.h"
#include "ops/ms_deform_attn/levels.h"

namespace accelops::ms_deform_attn {

using bilinear::Level;

// Where a level starts, from a tensor's sizes. After a wrong one, that is past `pixels`.
DEVICE Index start_of(Index level, const Index* shapes, Index pixels) {
  Index start = 0;
#pragma unroll 1
  for (Index i = 0; i < level; ++i) start = after_level(start, shapes[2 * i], shapes[2 * i + 1], pixels);
  return start;
}

// Up to kMost levels, from any one on. Every loop over them is unrolled, since a computed index would move the
// arguments to local memory.
struct FewLevels {
  static constexpr int kMost = 5;  // DINO's largest models have as many
  int count;
  int first_taps[kMost + 1];          // the levels that are left over have no taps
  int heights[kMost], widths[kMost];  // unless `shapes` has them
  const Index* shapes;

  FewLevels() = default;
  FewLevels(const Inputs& arguments, Index first, int first_tap)
      : count(at_most(arguments.points_per_level.size() - first, kMost)),
        first_taps{first_tap},
        shapes(arguments.shapes ? static_cast<const Index*>(arguments.shapes.data) + 2 * first : nullptr) {
    for (int i = 0; i < kMost; ++i) {
      const bool known = i < count && !shapes;
      first_taps[i + 1] = first_taps[i] + (i < count ? int(arguments.points_per_level[first + i]) : 0);
      heights[i] = known ? int(arguments.spatial_shapes[2 * (first + i)]) : 0;
      widths[i] = known ? int(arguments.spatial_shapes[2 * (first + i) + 1]) : 0;
    }
  }

  DEVICE bool fit(Index pixels) const { return !shapes || start_of(count, shapes, pixels) == pixels; }

  // Its start counts from the first of these levels. The sizes must fit, so their high words are zero.
  DEVICE Level of_tap(int position) const {
    if (!shapes) return find(position, [&](int i) { return Level{0, heights[i], widths[i]}; });
    return find(position, [&](int i) {
      const uint4 words = read_only_if(i < count, reinterpret_cast<const uint4*>(shapes) + i);
      return Level{0, int(words.x), int(words.z)};
    });
  }

  template <class Sizes>
  DEVICE Level find(int position, Sizes sizes) const {
    Level own{};
    int start = 0;
    UNROLLED(i, kMost) {
      const Level level = sizes(i);
      if (i == 0 || position >= first_taps[i]) own = {start, level.height, level.width};
      start += level.height * level.width;
    }
    return own;
  }
};

// It has an entry for each tap of a slot. Sizes that are not the value's leave every level empty.
struct Table {
  uint4* entries;

  DEVICE bool fit(Index) const { return of_tap(0).height; }

  DEVICE Level of_tap(int position) const {
    const uint4 words = read_only(entries + position);
    return {int(words.x), int(words.y), int(words.z)};
  }
};

// A thread for each tap of a few levels.
struct Tabulate : PerThread {
  Table table;
  FewLevels few;
  const Index* shapes;  // of all the levels
  Index levels, pixels;
  Index first, known_start;  // of the few; the second is zero if `shapes` has the sizes

  DEVICE void operator()(Index item) const {
    const int position = few.first_taps[0] + int(item);
    Level level{};
    if (!shapes || start_of(levels, shapes, pixels) == pixels) {
      level = few.of_tap(position);
      level.start += int(shapes ? start_of(first, shapes, pixels) : known_start);
    }
    write_global(table.entries + position, make_uint4(level.start, level.height, level.width, 0));
  }
};

inline void tabulate(Launch& launch, const Inputs& arguments, Table table) {
  Tabulate kernel{};
  kernel.table = table;
  kernel.shapes = static_cast<const Index*>(arguments.shapes.data);
  kernel.levels = arguments.points_per_level.size();
  kernel.pixels = arguments.value.shape[1];
  for (int tap = 0; kernel.first < kernel.levels; kernel.first += FewLevels::kMost) {
    kernel.few = FewLevels(arguments, kernel.first, tap);
    launch.threads(kernel, kernel.few.first_taps[FewLevels::kMost] - tap);
    tap = kernel.few.first_taps[FewLevels::kMost];
    for (int i = 0; i < FewLevels::kMost; ++i) kernel.known_start += kernel.few.heights[i] * kernel.few.widths[i];
  }
}

}  // namespace accelops::ms_deform_attn
