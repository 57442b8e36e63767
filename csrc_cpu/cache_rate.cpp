// The third limit of `accelops bench`: how fast the threads can load scattered cache lines, as a sampler loads pixels.
//
// Each thread has a table that is larger than a first-level cache and fits in a second-level one. Its steps are too
// long for a prefetcher, and no load waits for another.
#include "launch.h"

namespace accelops {
namespace {

constexpr Index kLines = 4096;  // They are 256 KiB.
constexpr Index kStep = 1531;   // It is odd, so the steps reach every line.
constexpr Index kSweeps = 512;
constexpr Index kChains = 8;
constexpr Index kFloats = kCacheLine / sizeof(float);

void sweep(const float* table) {
  IntVec<float> seen[kChains] = {};
  for (Index line = 0; line < kSweeps * kLines * kStep; line += kChains * kStep) {
#pragma GCC unroll 8
    for (Index chain = 0; chain < kChains; ++chain) {
      const float* start = table + ((line + chain * kStep) & (kLines - 1)) * kFloats;
#pragma GCC unroll 4
      for (Index lane = 0; lane < kFloats; lane += kLanes<float>) seen[chain] ^= load_as<IntVec<float>>(start + lane);
    }
  }
  IntVec<float> all = {};
#pragma GCC unroll 8
  for (Index chain = 0; chain < kChains; ++chain) all ^= seen[chain];
  asm volatile("" : : "m"(all));  // The loads may not be left out.
}

}  // namespace
}  // namespace accelops

// It returns the bytes that it has loaded.
ACCELOPS_EXPORT int64_t accelops_cpu_load_from_cache(int threads) {
  using namespace accelops;
#pragma omp parallel num_threads(threads)
  sweep(Buffer<float>(kLines * kFloats));
  return threads * kSweeps * kLines * kCacheLine;
}
