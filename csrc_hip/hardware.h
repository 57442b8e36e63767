// The sizes that suit AMD's GPUs, in place of `csrc_cuda/nvidia/hardware.h`.
#pragma once

namespace accelops::hardware {

// For device code only: one library serves CDNA and RDNA.
#if defined(__GFX10__) || defined(__GFX11__) || defined(__GFX12__) || defined(__GFX13__)
constexpr int kWarp = 32;
#elif defined(__GFX8__) || defined(__GFX9__) || !defined(__HIP_DEVICE_COMPILE__)
constexpr int kWarp = 64;
#else
#error "accelops does not know this AMD family's wavefront size; add it to csrc_hip/hardware.h, or leave the family out"
#endif
#if defined(__HIP_DEVICE_COMPILE__) && defined(__AMDGCN_WAVEFRONT_SIZE) && __clang_major__ < 20
static_assert(kWarp == __AMDGCN_WAVEFRONT_SIZE, "this architecture's wavefront is not known here");
#endif

// A compute unit has 64 KB of LDS, and needs two blocks so that one can stage while the other sums.
constexpr int kTileBytes = 32 * 1024;
constexpr int kStripBytes = 16 * 1024;

constexpr bool kTakesMoreRegisters = false;

constexpr int kVolumeChannels = 8;
constexpr int kGatherChannels = 4;

constexpr int kPatchSums = 32;  // With 64, bfloat16 spills on RDNA.
constexpr int kRadialRows = 1;  // With 6, every dtype does.

constexpr int kVectorAtomicsFrom = 0;  // never

}  // namespace accelops::hardware

// HIP's second bound counts wavefronts on one SIMD, not blocks. LDS sets the occupancy here before registers do.
#define ACCELOPS_LAUNCH_BOUNDS(threads, blocks) __launch_bounds__(threads)
