// Cutting a range into pieces, and finding a task's own piece from its flat index.
#pragma once

#include <algorithm>
#include <utility>

#include "index.h"

namespace accelops {

// The index'th of `parts` nearly equal pieces of 0..count.
inline Range piece(Index count, Index parts, Index index) {
  const auto edge = [&](Index i) { return count / parts * i + std::min(i, count % parts); };
  return {edge(index), edge(index + 1)};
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

}  // namespace accelops
