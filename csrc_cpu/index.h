// Index arithmetic, all in 64 bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace accelops {

using Index = int64_t;

constexpr Index ceil_div(Index a, Index b) { return a > 0 ? (a + b - 1) / b : a / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index begin, end;
  Index size() const { return std::max<Index>(end - begin, 0); }
  Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }
  bool operator==(Range other) const { return begin == other.begin && end == other.end; }
};

// The index'th of `parts` nearly equal pieces of 0..count.
inline Range piece(Index count, Index parts, Index index) {
  const auto edge = [&](Index i) { return count / parts * i + std::min(i, count % parts); };
  return {edge(index), edge(index + 1)};
}

// The size of the fewest nearly equal pieces of 0..whole that are no larger than `most`, or than 1.
constexpr Index even_size(Index whole, Index most) {
  return ceil_div(whole, ceil_div(whole, std::max<Index>(most, 1)));
}

// Takes the fastest-varying coordinate off a flat index.
inline Index peel(Index& index, Index count) { return std::exchange(index, index / count) % count; }

// Calls body(piece) for consecutive pieces of `size`, the last one shorter.
template <class F>
inline __attribute__((always_inline)) void each_piece(Range whole, Index size, F body) {
  for (Index begin = whole.begin; begin < whole.end; begin += size)
    body(Range{begin, std::min(begin + size, whole.end)});
}

// Takes one of the pieces of 0..whole off a flat index.
inline Range next_piece(Index& task, Index whole, Index size) {
  const Index begin = peel(task, ceil_div(whole, size)) * size;
  return {begin, std::min(begin + size, whole)};
}

// The i in 0..count for which `first + i * step` lies in 0..size.
inline Range steps_within(Index size, Index first, Index step, Index count) {
  return {std::max<Index>(ceil_div(-first, step), 0), std::min(ceil_div(size - first, step), count)};
}

}  // namespace accelops
