// A thread's place in its block and its warp, for the groups and collectives that are written in ordinary CUDA.
#pragma once

#include <cuda_runtime.h>

namespace accelops::lanes {

#if defined(EMULATED_WARP) && EMULATED_WARP == 32
using Mask = unsigned;
#else
using Mask = unsigned long long;
#endif

// The emulator tells waits apart, and names them, by the caller's place in the source.
#ifdef EMULATED_WARP
#define ACCELOPS_CALLER EMULATOR_CALLER
inline void sync_block(emulator::Site site) { __syncthreads(site); }
inline Mask active(emulator::Site site) { return __activemask(site); }
#else
#define ACCELOPS_CALLER int site = 0
__device__ inline void sync_block(int) { __syncthreads(); }
__device__ inline Mask active(int) { return __activemask(); }
#endif

__device__ inline unsigned block_size() { return blockDim.x * blockDim.y * blockDim.z; }
__device__ inline unsigned rank_in_block() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
}
__device__ inline unsigned lane() { return rank_in_block() % int(warpSize); }

// The lanes of this thread's tile, if the warp is cut into tiles of `size`.
__device__ inline Mask of_tile(unsigned size) { return Mask(~0ull >> (64 - size) << (lane() / size * size)); }

// A value of any size, from another lane.
template <class T>
__device__ T shuffle(Mask members, T value, int source) {
  unsigned words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  for (unsigned& word : words) word = __shfl_sync(members, word, source);
  __builtin_memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

}  // namespace accelops::lanes
