// Dividing an index by a number that the host knows.
#pragma once

#include <cuda_runtime.h>

#include "index.h"

namespace accelops {

// GPUs have no divide instruction. The host prepares a multiplier that is exact for every dividend from 0 up.
template <class I>
class Divisor {
 public:
  Divisor(Index value = 1) : value_(I(value)) {
    while (uint64_t{1} << shift_ < uint64_t(value)) ++shift_;
    multiplier_ = Unsigned((__uint128_t((uint64_t{1} << shift_) - value) << 8 * sizeof(I)) / value + 1);
  }

  ANYWHERE operator I() const { return value_; }

  DEVICE I quotient(I dividend) const {
    if constexpr (sizeof(I) == 4) {
      return (__umulhi(dividend, multiplier_) + dividend) >> shift_;
    } else {
      return (__umul64hi(dividend, multiplier_) + dividend) >> shift_;
    }
  }

  // Takes the fastest-varying coordinate off a flat index.
  DEVICE I peel(I& index) const {
    const I whole = index;
    index = quotient(whole);
    return whole - index * value_;
  }

 private:
  using Unsigned = std::make_unsigned_t<I>;
  I value_;
  Unsigned multiplier_;
  int shift_ = 0;
};

using Count = Divisor<Index>;
using SmallCount = Divisor<int>;

DEVICE Index quotient(Index dividend, const Count& divisor) { return divisor.quotient(dividend); }

}  // namespace accelops
