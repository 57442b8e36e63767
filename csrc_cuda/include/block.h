// What the threads of a block do together: shared memory, and sums across threads.
#pragma once

#include <hardware.h>

#include "tensor.h"

namespace accelops {

// Tiles hold S, whatever the dtype, and are read 16 bytes at a time: a span.
template <class S>
constexpr int kSpan = 16 / sizeof(S);

template <class S>
using Span = Array<S, kSpan<S>>;

template <class S>
DEVICE S* shared() {
  return static_cast<S*>(shared_start());
}

template <int N, class S>
DEVICE Array<S, N> load_tile(const S* tile) {
  Array<S, N> values;
  UNROLLED(span, N / kSpan<S>) {
    const auto bits = Vectors<S>::split(reinterpret_cast<const uint4*>(tile)[span]);
    UNROLLED(i, kSpan<S>) values[span * kSpan<S> + i] = bits[i];
  }
  return values;
}

template <class S, int N>
DEVICE void store_tile(S* tile, const Array<S, N>& values) {
  if constexpr (N == 1) {
    *tile = values[0];
  } else {
    UNROLLED(span, N / kSpan<S>) {
      Span<S> part;
      UNROLLED(i, kSpan<S>) part[i] = values[span * kSpan<S> + i];
      write_shared(reinterpret_cast<uint4*>(tile) + span, Vectors<S>::join(Vectors<S>::narrow(part)));
    }
  }
}

// Where an item of a tile comes from. One that is not `inside` its tensor is zero.
struct Origin {
  Index element;
  bool inside;
};

// Fills a tile with `count` items, each of which is one access at origin_of(item). A thread loads a few at once.
template <class V, class OriginOf>
DEVICE void fill_tile(V tensor, typename V::Sum* tile, int count, OriginOf origin_of) {
  constexpr int kBatch = 4;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kBatch * blockDim.x) {
    typename V::Bits bits[kBatch];
    UNROLLED(i, kBatch) {
      const int item = first + i * blockDim.x;
      const Origin origin = origin_of(item);
      bits[i] = (tensor + origin.element).load_if(origin.inside && item < count);
    }
    UNROLLED(i, kBatch) {
      const int item = first + i * blockDim.x;
      if (item < count) store_tile(tile + item * V::kWidth, V::widen(bits[i]));
    }
  }
}

constexpr int kNarrowestWarp = 32;  // what the host may assume

// Leaves the sums over each run of `lanes` lanes, a power of two, in all of them.
template <class S, int N>
DEVICE void sum_lanes(Array<S, N>& values, int lanes) {
  for (int distance = lanes / 2; distance; distance /= 2) {
    UNROLLED(i, N) values[i] += shuffle_xor(values[i], distance);
  }
}

// The elements of shared memory that `sum_teams` overwrites.
constexpr int team_scratch(int threads, int values) { return threads / kNarrowestWarp * values; }

// Sums each value over a team, a run of threads whose length is a power of two. One member calls put(i, sum).
template <class S, int N, class Put>
DEVICE void sum_teams(Array<S, N> values, int team, Put put) {
  using hardware::kWarp;
  const int member = threadIdx.x & (team - 1), warp = threadIdx.x / kWarp;
  sum_lanes(values, lesser(team, kWarp));
  if (team <= kWarp) {
    if (member == 0) {
      UNROLLED(i, N) put(i, values[i]);
    }
    return;
  }
  __syncthreads();  // the caller has finished with its tile
  if (threadIdx.x % kWarp == 0) {
    UNROLLED(i, N) shared<S>()[warp * N + i] = values[i];
  }
  __syncthreads();
  for (int i = member; i < N; i += team) {
    const S* column = shared<S>() + (threadIdx.x - member) / kWarp * N + i;
    S sum = 0;
    for (int other = 0; other < team / kWarp; ++other) sum += column[other * N];
    put(i, sum);
  }
}

}  // namespace accelops
