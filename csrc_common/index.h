// Index arithmetic for every device. A place in a tensor is always an `Index`; a place in a GPU's tile is an `int`.
#pragma once

#include <cstdint>
#include <type_traits>

// A DEVICE function runs only in kernels, and an ANYWHERE one also in the code that launches them.
#if defined(__CUDACC__) || defined(__HIP__)
#include <cuda_runtime.h>
#define DEVICE __device__ __forceinline__
#define ANYWHERE __host__ __device__ __forceinline__
#else
#define DEVICE inline
#define ANYWHERE inline
#endif

namespace accelops {

using Index = int64_t;

template <int N>
using Constant = std::integral_constant<int, N>;

template <class A, class B>
ANYWHERE constexpr std::common_type_t<A, B> lesser(A a, B b) {
  return b < a ? b : a;
}

template <class A, class B>
ANYWHERE constexpr std::common_type_t<A, B> greater(A a, B b) {
  return b > a ? b : a;
}

// The count, clamped to 0..most.
ANYWHERE constexpr int at_most(Index count, int most) { return int(lesser(greater(count, 0), most)); }

// These round towards positive infinity, for any `a` and a positive `b`.
ANYWHERE constexpr Index ceil_div(Index a, Index b) { return a > 0 ? (a + b - 1) / b : a / b; }
ANYWHERE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Whether 0 <= i < count, in one comparison.
ANYWHERE bool within(int i, int count) { return unsigned(i) < unsigned(count); }
ANYWHERE bool within(Index i, Index count) { return uint64_t(i) < uint64_t(count); }

// The size of the fewest nearly equal pieces of 0..whole that are no larger than `most`, or than 1.
template <class I>
constexpr I even_size(Index whole, I most) {
  return I(ceil_div(whole, ceil_div(whole, greater(most, 1))));
}

// The least power of two that reaches `count`, or `most`.
inline int power_of_two(Index count, int most) {
  int power = 1;
  while (power < count && power < most) power *= 2;
  return power;
}

struct Range {
  Index begin, end;

  ANYWHERE Index size() const { return greater(end - begin, 0); }
  ANYWHERE Range within(Range other) const { return {greater(begin, other.begin), lesser(end, other.end)}; }
  ANYWHERE bool operator==(Range other) const { return begin == other.begin && end == other.end; }
};

// A GPU divides by a prepared `Divisor` instead, which has an overload of its own.
DEVICE Index quotient(Index dividend, Index divisor) { return dividend / divisor; }

// The i in 0..count for which `first + i * step` lies in 0..size.
template <class Count>
DEVICE Range steps_within(Index size, Index first, const Count& step, Index count) {
  const auto steps_to = [&](Index distance) { return quotient(greater(distance, 0) + step - 1, step); };
  return {steps_to(-first), lesser(steps_to(size - first), count)};
}

}  // namespace accelops
