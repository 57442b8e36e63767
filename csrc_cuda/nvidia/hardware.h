// The sizes that suit NVIDIA's GPUs. `csrc_hip` has a header of the same name.
#pragma once

#include "index.h"

namespace accelops::hardware {

constexpr int kWarp = 32;  // for device code only: one AMD library serves two widths

// The most that a block gets without opting in. Four such blocks share an H100's multiprocessor.
constexpr int kTileBytes = 48 * 1024;
constexpr int kStripBytes = 32 * 1024;  // strips wait on memory, so more blocks should take turns

// From Blackwell on, nvcc needs a few more registers for the same code. For launch bounds only.
#if __CUDA_ARCH__ >= 1000
constexpr bool kTakesMoreRegisters = true;
#else
constexpr bool kTakesMoreRegisters = false;
#endif

constexpr int kVolumeChannels = 16;  // of correlation, staged between two barriers
constexpr int kGatherChannels = 8;   // a quarter of those that a block of correlation's backward pass sums

constexpr int kPatchSums = 64;  // the most that a thread of channels-last upfirdn2d keeps
constexpr int kRadialRows = 6;  // of an upsampling filter, that a thread of filtered_lrelu keeps

constexpr int kVectorAtomicsFrom = 9;  // the compute capability that adds four floats at once

// A launch bound must not ask for more threads than a multiprocessor holds. Turing's holds the fewest.
#if __CUDA_ARCH__ == 750
constexpr int kResidentThreads = 1024;
#else
constexpr int kResidentThreads = 1536;
#endif

}  // namespace accelops::hardware

#define ACCELOPS_LAUNCH_BOUNDS(threads, blocks) \
  __launch_bounds__(threads, accelops::lesser(blocks, accelops::hardware::kResidentThreads / (threads)))
