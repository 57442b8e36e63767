// Prefetching the tiles that a kernel needs next, a few rows between each two steps of its arithmetic.
//
// The hardware follows neither dozens of short streams nor taps that jump about, and one burst of prefetches stalls
// just as the loads would.
#pragma once

#include "launch.h"
#include "tensor.h"

namespace accelops {

// Into L2. It never faults, so it takes any address.
ACCELOPS_INLINE void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

class Lookahead {
 public:
  void restart(Index steps) {
    count_ = 0;
    steps_ = steps;
  }

  // The tile may lie past the tensor's end.
  void add(const Tensor& tensor, Tile tile) {
    if (tile.row_stride == 1) tile = transposed(tile);
    if (tile.column_stride != 1 || count_ == kMostTiles) return;
    const Index size = tensor.element_bytes();
    const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data) + tile.origin * size;
    const Index per_step = tile.rows <= steps_ ? 1 : ceil_div(tile.rows, steps_);
    tiles_[count_++] = {first, tile.row_stride * size, tile.columns * size, tile.rows, per_step, kCacheLine};
  }

  // For a few long rows, which then advance side by side, a cache line at a time.
  void add_abreast(const Tensor& tensor, const Tile& tile) {
    const Index size = tensor.element_bytes(), apart = std::max(tile.row_stride * size, kCacheLine);
    if (tile.column_stride != 1 || count_ == kMostTiles) return;
    const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data) + tile.origin * size;
    const Index lines = ceil_div(first % kCacheLine + tile.columns * size, kCacheLine);
    tiles_[count_++] = {first & -kCacheLine, kCacheLine, tile.rows * apart, lines, ceil_div(lines, steps_), apart};
  }

  void step() {
    for (Rows* tile = tiles_; tile < tiles_ + count_; ++tile) {
      for (Index i = std::min(tile->per_step, tile->left); i > 0; --i) {
        for (uintptr_t line = tile->next & -kCacheLine, end = tile->next + tile->bytes; line < end; line += tile->gap) {
          prefetch(line);
        }
        --tile->left;
        tile->next += tile->pitch;
      }
    }
  }

 private:
  static constexpr int kMostTiles = 10;
  struct Rows {
    uintptr_t next;
    Index pitch, bytes, left, per_step, gap;
  } tiles_[kMostTiles];
  Index count_ = 0, steps_ = 1;
};

}  // namespace accelops
