// Prefetching from inside a loop of multiply-adds, where it costs nothing.
//
// A kernel lists the cache lines that its next piece of work needs, and each inner loop of this piece takes an equal
// share of them. They go out in the order of memory, which delivers adjacent lines much faster than scattered ones.
#pragma once

#include "lookahead.h"

namespace accelops {

constexpr Index kFreshBytes = 2 << 20;  // an input no larger is still in the cache from the layer that made it

class LineList {
 public:
  struct Share {
    static constexpr int kLines = 2;  // of a step
    const uintptr_t *next, *end;

    // Narrower vectors make shorter loops, which have no instructions to spare and leave their small shares to
    // `finish`.
    ACCELOPS_INLINE void step() {
      if (ACCELOPS_VECTOR_BYTES == 64 && next < end) issue();
    }
    ACCELOPS_INLINE void finish() {
      while (next < end) issue();
    }
    ACCELOPS_INLINE void issue() {
      unroll<kLines>([&](int i) ACCELOPS_LAMBDA { prefetch(next[i]); });
      next += kLines;
    }
  };

  void restart() { count_ = taken_ = 0; }

  // The tile may lie past the tensor's end. One with odd strides is left out.
  void add(const Tensor& tensor, Tile tile) {
    if (tile.row_stride == 1) tile = transposed(tile);
    if (tile.column_stride != 1 || tile.rows <= 0 || tile.columns <= 0) return;
    if (tile.row_stride == tile.columns) tile = {tile.origin, 1, 0, tile.rows * tile.columns, 1};
    const Index size = tensor.element_bytes(), pitch = tile.row_stride * size;
    const uintptr_t first = reinterpret_cast<uintptr_t>(tensor.data) + tile.origin * size;
    const Index lines = std::min(ceil_div(first % kCacheLine + tile.columns * size, kCacheLine), kMost - count_);
    const Index rows = count_ + tile.rows * lines <= kMost ? tile.rows : (kMost - count_) / lines;
    Vec<uintptr_t> offsets{};
    unroll<kAddresses>([&](int i) ACCELOPS_LAMBDA { offsets[i] = i * kCacheLine; });
    // A row's last vector spills into the next row, whose own are written later.
    for (Index line = round_up(lines, kAddresses) - kAddresses; line >= 0; line -= kAddresses) {
      Vec<uintptr_t> addresses = offsets + (first + line * kCacheLine);
      uintptr_t* to = lines_ + count_ + line;
      for (Index row = 0; row < rows; ++row, to += lines, addresses += pitch) store(to, addresses);
    }
    count_ += rows * lines;
  }

  // Ends the list, which is then taken in this many shares.
  void divide(Index shares) {
    lines_[count_] = reinterpret_cast<uintptr_t>(this);
    share_ = round_up(ceil_div(count_, std::max<Index>(shares, 1)), Share::kLines);
  }

  ACCELOPS_INLINE Share take() {
    const Index begin = std::exchange(taken_, std::min(taken_ + share_, count_));
    return {lines_ + begin, lines_ + taken_};
  }

 private:
  static constexpr Index kMost = 4096;  // half of a small L2
  static constexpr int kAddresses = kLanes<uintptr_t>;

  Buffer<uintptr_t> lines_{kMost + kAddresses, Uncleared{}};
  Index count_ = 0, taken_ = 0, share_ = 0;
};

}  // namespace accelops
