// Read after torch's precompiled headers, and before each file of an extension that uses torch.
#pragma once

#include "old_spellings.h"
#include "registration.h"
#include "storages.h"

// Torch keeps these for its builds with CUDA.
#undef C10_WARP_SIZE
#define C10_WARP_SIZE EMULATED_WARP
#undef CUDA_KERNEL_ASSERT
#undef CUDA_KERNEL_ASSERT_MSG
#define CUDA_KERNEL_ASSERT_MSG(condition, message) \
  if (!(condition)) emulator::fail("the assertion `" #condition "` failed: " message)
#define CUDA_KERNEL_ASSERT(condition) \
  if (!(condition)) emulator::fail("the assertion `" #condition "` failed")
#define C10_MAX_THREADS_PER_BLOCK(threads) ((threads) <= 1024 ? (threads) : 256)
#define C10_MIN_BLOCKS_PER_SM(threads, blocks) (blocks)

namespace at {

template <class T>
struct RestrictPtrTraits {
  using PtrType = T* __restrict__;
};

}  // namespace at
