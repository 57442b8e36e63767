// What upfirdn2d's kernels share. Backward is forward with the transposed geometry.
#pragma once

#include "polyphase.h"

namespace accelops::upfirdn2d {

struct Problem {
  Tensor source, target;
  fir::Resampling resampling;

  // Whether the target starts on a cache line, and would not stay in the last cache anyway.
  bool may_stream() const {
    constexpr Index kCachedBytes = 32 << 20;
    return source.bytes() + target.bytes() >= kCachedBytes &&
           reinterpret_cast<uintptr_t>(target.data) % kCacheLine == 0;
  }
};

}  // namespace accelops::upfirdn2d
