// Prefetching the next tile's source and target, in step with the work on this one.
//
// Unlike `Traffic`, it is told the work in advance and makes no call, so a step can be as short as a hundred cycles.
#pragma once

#include "traffic.h"

namespace accelops {

class Ahead {
 public:
  // The steps that follow should add up to `work`.
  void restart(const Lines& source, const Lines& target, Index work) {
    scattered_ = false;
    for (int i : {0, 1}) {
      const Lines& lines = i ? target : source;
      const auto [begin, end] = lines.only_run();
      const Index part = ceil_div(end - begin, kStreams[i] * kCacheLine) * kCacheLine;
      const Index pace = ceil_div(begin == end ? lines.count() * kCacheLine : part, work);
      sides_[i] = {begin, begin, begin + part, part, pace, begin == end ? lines : Lines{}};
      scattered_ |= sides_[i].scattered.count() > 0;
    }
  }

  ACCELOPS_INLINE void step(Index work) {
    unroll<2>([&](auto i) ACCELOPS_LAMBDA {
      constexpr int kParts = kStreams[i];
      Side& side = sides_[i];
      side.due = std::min<uintptr_t>(side.due + side.pace * work, side.end);
      for (; side.next < side.due; side.next += 4 / kParts * kCacheLine) {
        unroll<4>([&](int k)
                      ACCELOPS_LAMBDA { prefetch(side.next + k % kParts * side.part + k / kParts * kCacheLine); });
      }
    });
    if (__builtin_expect(scattered_, false)) step_scattered(work);
  }

 private:
  static constexpr int kStreams[2] = {4, 2};  // memory serves a few parts of a run side by side faster than the whole

  ACCELOPS_NOINLINE void step_scattered(Index work) {
    for (Side& side : sides_) side.scattered.prefetch_next(ceil_div(side.pace * work, kCacheLine));
  }

  struct Side {
    uintptr_t next, due, end;  // in the first part, if its lines are all adjacent
    Index part, pace;          // in bytes
    Lines scattered;           // otherwise
  } sides_[2];
  bool scattered_;
};

}  // namespace accelops
