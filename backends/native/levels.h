// Deformable attention's levels, as every library reads them from a call.
#pragma once

#include "abi.h"

#ifdef __CUDACC__  // HIP takes constexpr for both sides
#define ACCELOPS_ANYWHERE __host__ __device__
#else
#define ACCELOPS_ANYWHERE
#endif

namespace accelops {

// The options are each level's number of points, and then its height and width unless a tensor has those.
struct LevelOptions {
  int64_t count;
  const int64_t *points, *sides;

  LevelOptions(const accelops_call& call, int shapes)
      : count(call.data[shapes] ? call.integer_count : call.integer_count / 3),
        points(call.integers),
        sides(call.integers + count) {}
};

// Where the next level starts. Nobody has checked a tensor's sizes: from a wrong one on, this is past `pixels`.
ACCELOPS_ANYWHERE constexpr int64_t after_level(int64_t start, int64_t height, int64_t width, int64_t pixels) {
  constexpr int64_t kMostSide = 16000000;
  const bool sane = start <= pixels && height > 0 && height <= kMostSide && width > 0 && width <= kMostSide;
  return sane ? start + height * width : pixels + 1;
}

}  // namespace accelops
