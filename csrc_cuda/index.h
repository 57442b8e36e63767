// Index arithmetic. A place in a tensor is always an `Index`; a place in a tile is an `int`.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#define DEVICE __device__ __forceinline__
#define ANYWHERE __host__ __device__ __forceinline__

// An array stays in registers only if every loop over it is unrolled.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace accelops {

using Index = int64_t;

template <class A, class B>
ANYWHERE constexpr std::common_type_t<A, B> lesser(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
ANYWHERE constexpr std::common_type_t<A, B> greater(A a, B b) {
  return b > a ? b : a;
}

// Clamped to 0..most.
ANYWHERE constexpr int at_most(Index count, int most) { return int(lesser(greater(count, 0), most)); }

ANYWHERE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
ANYWHERE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Whether 0 <= i < count, in one comparison.
ANYWHERE bool within(int i, int count) { return unsigned(i) < unsigned(count); }
ANYWHERE bool within(Index i, Index count) { return uint64_t(i) < uint64_t(count); }

// The size of the fewest nearly equal pieces of 0..whole that are no larger than `most`.
inline int even_size(Index whole, int most) { return int(ceil_div(whole, ceil_div(whole, most))); }

// The least power of two that reaches `count`, or `most`.
inline int power_of_two(Index count, int most) {
  int power = 1;
  while (power < count && power < most) power *= 2;
  return power;
}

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

struct Range {
  Index begin, end;
};

// The i in 0..count for which `first + i * step` lies in 0..size.
DEVICE Range steps_within(Index size, Index first, const Count& step, Index count) {
  const auto steps_to = [&](Index distance) { return step.quotient(greater(distance, 0) + step - 1); };
  return {steps_to(-first), lesser(steps_to(size - first), count)};
}

}  // namespace accelops
