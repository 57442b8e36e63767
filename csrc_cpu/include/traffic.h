// A thread's traffic with memory, for kernels that do only a few FMAs for each element.
//
// `Lookahead` steps a row at a time, which is too coarse for those. Here a few cache lines are prefetched after each
// equal share of a tile's arithmetic, however many passes that has, so that neither waits for the other.
#pragma once

#include "canvas.h"

namespace accelops {

// The cache lines of a patch, in the order of its tensor's memory. A tensor that is absent or has odd strides has none.
class Lines {
 public:
  Lines() = default;
  Lines(const Tensor& tensor, const Patch& patch) {
    const Range ys = patch.ys.within({0, tensor.shape[2]}), xs = patch.xs.within({0, tensor.shape[3]});
    const Index size = tensor.element_bytes();
    const Level channels{patch.channels, tensor.strides[1] * size}, rows{ys.size(), tensor.strides[2] * size};
    const Level columns{xs.size(), tensor.strides[3] * size};
    const bool planar = columns.stride == size, inside = patch.n < tensor.shape[0] && rows.count && columns.count;
    if (!tensor || !inside || (!planar && channels.stride != size)) return;
    bytes_ = (planar ? columns : channels).count * size;
    inner_ = planar ? rows : columns;
    outer_ = planar ? channels : rows;
    for (int i = 0; i < 2 && (inner_.count == 1 || inner_.stride == bytes_); ++i) {
      bytes_ *= inner_.count;
      inner_ = std::exchange(outer_, {1, 0});
    }
    left_ = inner_.count;
    begin_run(reinterpret_cast<uintptr_t>(tensor.address(tensor.at(patch.n, patch.channel, ys.begin, xs.begin))));
  }

  // About how many it had at first.
  Index count() const { return outer_.count * inner_.count * ceil_div(run_ % kCacheLine + bytes_, kCacheLine); }

  // Where they begin and end, if they are all adjacent.
  std::array<uintptr_t, 2> only_run() const { return {next_, outer_.count * inner_.count == 1 ? end_ : next_}; }

  ACCELOPS_INLINE void prefetch_next(Index count) {
    while (count > 0 && (next_ < end_ || next_run())) {
      uintptr_t line = next_;
      const uintptr_t stop = std::min<uintptr_t>(end_, line + count * kCacheLine);
      for (; line < stop; line += kCacheLine) prefetch(line);
      count -= (line - next_) / kCacheLine;
      next_ = line;
    }
  }

 private:
  struct Level {
    Index count, stride;
  };

  void begin_run(uintptr_t first) {
    run_ = first;
    next_ = first & -kCacheLine;
    end_ = first + bytes_;
  }

  bool next_run() {
    if (left_ > 1) {
      --left_;
      begin_run(run_ + inner_.stride);
    } else if (outer_.count > 1) {
      --outer_.count;
      left_ = inner_.count;
      begin_run(run_ + outer_.stride - (inner_.count - 1) * inner_.stride);
    }
    return next_ < end_;
  }

  Level outer_{}, inner_{};  // of the runs of adjacent bytes
  Index bytes_ = 0, left_ = 0;
  uintptr_t run_ = 0, next_ = 0, end_ = 0;
};

class Traffic {
 public:
  // A tile is taken to have as much work as the largest one so far, so the first prefetches nothing.
  void start_tile(const Lines& next_source, const Lines& target, bool streams = false) {
    most_ = std::max(most_, done_ + share_ - due_);
    const Index fetched = streams ? 0 : target.count();
    const Index shares = std::max<Index>(ceil_div(next_source.count() + fetched, kBurst), 1);
    sides_[0].restart(next_source, ceil_div(next_source.count(), shares));
    sides_[1].restart(target, ceil_div(fetched, shares));
    due_ = share_ = most_ ? ceil_div(most_, shares) : Index{1} << 62;
    done_ = 0;
  }

  // The work is counted in vectors that are multiplied.
  ACCELOPS_INLINE void step(Index work) {
    if (__builtin_expect((due_ -= work) <= 0, false)) catch_up();
  }

 private:
  static constexpr Index kBurst = 16;  // lines; a core has room for about so many misses

  ACCELOPS_NOINLINE void catch_up() {
    const Index shares = due_ + share_ > 0 ? 1 : 1 - due_ / share_;
    due_ += shares * share_;
    done_ += shares * share_;
    for (Side& side : sides_) side.lines.prefetch_next(shares * side.per_share);
  }

  struct Side {
    static constexpr uintptr_t kPage = 4096, kAhead = 8 * kPage;
    Lines lines;
    Index per_share = 0;
    uintptr_t touched = 0;

    // A miss of the TLB stalls the core, but several that start together take no longer than one. So the pages where
    // later tiles should lie are touched in batches.
    void restart(const Lines& next, Index lines_per_share) {
      lines = next;
      per_share = lines_per_share;
      const auto [begin, end] = lines.only_run();
      const uintptr_t needed = end + (end - begin);
      if (begin == end || touched - needed <= kAhead + kPage) return;
      if (touched - end > needed - end) touched = end;
      for (; touched < needed + kAhead; touched += kPage) prefetch(touched);
    }
  } sides_[2];
  Index due_ = 0, share_ = 0, done_ = 0, most_ = 0;
};

}  // namespace accelops
