// A thread's traffic with memory, spread evenly over its arithmetic so that neither waits for the other.
#pragma once

#include "canvas.h"

namespace accelops {

// The cache lines of a patch, in the order of its tensor's memory.
class Lines {
 public:
  Lines() = default;
  Lines(const Tensor& tensor, const Patch& patch) {
    const Range ys = patch.ys.within({0, tensor.shape[2]}), xs = patch.xs.within({0, tensor.shape[3]});
    const Index size = tensor.element_bytes();
    const Level channels{patch.channels, tensor.strides[1] * size}, rows{ys.size(), tensor.strides[2] * size};
    const Level columns{xs.size(), tensor.strides[3] * size};
    const bool planar = columns.stride == size;
    if (patch.n >= tensor.shape[0] || !rows.count || !columns.count || (!planar && channels.stride != size)) return;
    bytes_ = (planar ? columns : channels).count * size;
    inner_ = planar ? rows : columns;
    outer_ = planar ? channels : rows;
    for (int i = 0; i < 2 && (inner_.count == 1 || inner_.stride == bytes_); ++i) {
      bytes_ *= inner_.count;
      inner_ = std::exchange(outer_, {1, 0});
    }
    run_ = reinterpret_cast<uintptr_t>(tensor.address(tensor.at(patch.n, patch.channel, ys.begin, xs.begin)));
    left_ = inner_.count;
    next = run_ & -kCacheLine;
    end = run_ + bytes_;
  }

  Index count() const { return outer_.count * inner_.count * ceil_div(run_ % kCacheLine + bytes_, kCacheLine); }

  bool next_run() {
    if (!outer_.count) return false;
    run_ += inner_.stride;
    if (!--left_) {
      if (!--outer_.count) return false;
      left_ = inner_.count;
      run_ += outer_.stride - inner_.count * inner_.stride;
    }
    next = run_ & -kCacheLine;
    end = run_ + bytes_;
    return true;
  }

  uintptr_t next = 0, end = 0;

 private:
  struct Level {
    Index count, stride;
  };
  Level outer_{}, inner_{};
  Index bytes_ = 0, left_ = 0;
  uintptr_t run_ = 0;
};

class Traffic {
 public:
  void start(const Lines& first, const Lines& second) {
    most_ = std::max(most_, done_ + interval_ - due_);
    lines_[0] = first;
    lines_[1] = second;
    const Index steps = std::max<Index>(ceil_div(first.count() + second.count(), kLines), 1);
    for (int i = 0; i < 2; ++i) per_step_[i] = ceil_div(lines_[i].count(), steps);
    due_ = interval_ = most_ ? std::max<Index>(most_ / steps, 16) : Index{1} << 40;
    done_ = 0;
  }

  ACCELOPS_INLINE void step(Index work) {
    if (__builtin_expect((due_ -= work) <= 0, 0)) move();
  }

 private:
  static constexpr Index kLines = 8;

  ACCELOPS_NOINLINE void move() {
    for (; due_ <= 0; due_ += interval_) {
      done_ += interval_;
      for (int i = 0; i < 2; ++i) {
        Lines& lines = lines_[i];
        for (Index left = per_step_[i]; left > 0 && (lines.next < lines.end || lines.next_run()); --left) {
          prefetch(lines.next);
          lines.next += kCacheLine;
        }
      }
    }
  }

  Lines lines_[2];
  Index per_step_[2] = {};
  Index due_ = 0, interval_ = 0, done_ = 0, most_ = 0;
};

}  // namespace accelops
