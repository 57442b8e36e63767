// Cooperative groups within a block, written in ordinary CUDA. A grid knows its threads' ranks, but cannot wait.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "lanes.h"

namespace cooperative_groups {

// The block, or a tile of it.
class thread_group {
 public:
  __device__ explicit thread_group(unsigned tile) : tile_(tile) {}
  __device__ unsigned size() const { return tile_ ? tile_ : accelops::lanes::block_size(); }
  __device__ unsigned num_threads() const { return size(); }
  __device__ unsigned thread_rank() const { return accelops::lanes::rank_in_block() % size(); }
  __device__ void sync(ACCELOPS_CALLER) const {
    if (tile_) {
      __syncwarp(accelops::lanes::of_tile(tile_));
    } else {
      accelops::lanes::sync_block(site);
    }
  }

 private:
  unsigned tile_;  // its size, or zero for the block
};

struct thread_block : thread_group {
  __device__ thread_block() : thread_group(0) {}
  __device__ static unsigned size() { return accelops::lanes::block_size(); }
  __device__ static unsigned num_threads() { return size(); }
  __device__ static unsigned thread_rank() { return accelops::lanes::rank_in_block(); }
  __device__ static dim3 group_index() { return dim3(blockIdx.x, blockIdx.y, blockIdx.z); }
  __device__ static dim3 thread_index() { return dim3(threadIdx.x, threadIdx.y, threadIdx.z); }
  __device__ static dim3 dim_threads() { return dim3(blockDim.x, blockDim.y, blockDim.z); }
  __device__ static dim3 group_dim() { return dim_threads(); }
  __device__ static void sync(ACCELOPS_CALLER) { accelops::lanes::sync_block(site); }
};

struct grid_group {
  using Count = unsigned long long;
  __device__ static dim3 dim_blocks() { return dim3(gridDim.x, gridDim.y, gridDim.z); }
  __device__ static dim3 group_dim() { return dim_blocks(); }
  __device__ static dim3 block_index() { return thread_block::group_index(); }
  __device__ static Count num_blocks() { return Count(gridDim.x) * gridDim.y * gridDim.z; }
  __device__ static Count block_rank() { return (Count(blockIdx.z) * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x; }
  __device__ static Count size() { return num_blocks() * thread_block::size(); }
  __device__ static Count num_threads() { return size(); }
  __device__ static Count thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  __device__ static void sync() = delete;  // accelops has no cooperative launches: use two kernels.
};

// Any lanes of one warp.
class coalesced_group {
 public:
  __device__ coalesced_group(accelops::lanes::Mask members, unsigned rank, unsigned groups)
      : members_(members), rank_(rank), groups_(groups) {}
  __device__ unsigned size() const { return __popcll(members_); }
  __device__ unsigned num_threads() const { return size(); }
  __device__ unsigned thread_rank() const { return __popcll(members_ & ((1ull << accelops::lanes::lane()) - 1)); }
  __device__ unsigned meta_group_rank() const { return rank_; }
  __device__ unsigned meta_group_size() const { return groups_; }
  __device__ void sync() const { __syncwarp(members_); }
  __device__ int any(int predicate) const { return __any_sync(members_, predicate); }
  __device__ int all(int predicate) const { return __all_sync(members_, predicate); }

  template <class T>
  __device__ T shfl(T value, unsigned rank) const {
    accelops::lanes::Mask later = members_;
    for (unsigned skipped = 0; skipped < rank % size(); ++skipped) later &= later - 1;
    return accelops::lanes::shuffle(members_, value, __ffsll(static_cast<long long>(later)) - 1);
  }
  template <class T>
  __device__ T shfl_up(T value, unsigned delta) const {
    return shfl(value, thread_rank() >= delta ? thread_rank() - delta : thread_rank());
  }
  template <class T>
  __device__ T shfl_down(T value, unsigned delta) const {
    return shfl(value, thread_rank() + delta < size() ? thread_rank() + delta : thread_rank());
  }

 private:
  accelops::lanes::Mask members_;
  unsigned rank_, groups_;
};

// A tile has its own size whatever the warp's, so code that is written with tiles is right on both widths.
template <unsigned kSize, class Parent = void>
class thread_block_tile : public thread_group {
  static_assert(kSize <= 32 && (kSize & (kSize - 1)) == 0,
                "accelops has thread_block_tile for 1, 2, 4, 8, 16 or 32 threads");

 public:
  __device__ explicit thread_block_tile(unsigned parents_size) : thread_group(kSize), parents_size_(parents_size) {}
  template <class Other>
  __device__ thread_block_tile(const thread_block_tile<kSize, Other>& other)
      : thread_block_tile(other.meta_group_size() * kSize) {}

  __device__ static constexpr unsigned size() { return kSize; }
  __device__ static constexpr unsigned num_threads() { return kSize; }
  __device__ static unsigned thread_rank() { return thread_block::thread_rank() % kSize; }
  __device__ unsigned meta_group_rank() const { return thread_block::thread_rank() % parents_size_ / kSize; }
  __device__ unsigned meta_group_size() const { return (parents_size_ + kSize - 1) / kSize; }
  __device__ int any(int predicate) const { return __any_sync(members(), predicate); }
  __device__ int all(int predicate) const { return __all_sync(members(), predicate); }
  __device__ unsigned ballot(int predicate) const { return from_first(__ballot_sync(members(), predicate)); }

  template <class T>
  __device__ unsigned match_any(T value) const {
    return from_first(__match_any_sync(members(), value));
  }
  template <class T>
  __device__ T shfl(T value, unsigned rank) const {
    return accelops::lanes::shuffle(members(), value, first() + rank % kSize);
  }
  template <class T>
  __device__ T shfl_up(T value, unsigned delta) const {
    return shfl(value, thread_rank() >= delta ? thread_rank() - delta : thread_rank());
  }
  template <class T>
  __device__ T shfl_down(T value, unsigned delta) const {
    return shfl(value, thread_rank() + delta < kSize ? thread_rank() + delta : thread_rank());
  }
  template <class T>
  __device__ T shfl_xor(T value, unsigned bits) const {
    return shfl(value, thread_rank() ^ bits);
  }

 private:
  __device__ static accelops::lanes::Mask members() { return accelops::lanes::of_tile(kSize); }
  __device__ static unsigned first() { return accelops::lanes::lane() / kSize * kSize; }
  __device__ static unsigned from_first(accelops::lanes::Mask lanes) { return unsigned(lanes >> first()); }

  unsigned parents_size_;
};

__device__ inline thread_block this_thread_block() { return {}; }
__device__ inline grid_group this_grid() { return {}; }
__device__ inline thread_block_tile<1> this_thread() { return thread_block_tile<1>(1); }
__device__ inline coalesced_group coalesced_threads(ACCELOPS_CALLER) { return {accelops::lanes::active(site), 0, 1}; }

template <unsigned kSize, class Parent>
__device__ thread_block_tile<kSize, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<kSize, Parent>(parent.size());
}

// The threads of a tile that give the same label. Groups are ranked by their first members.
template <unsigned kSize, class Parent, class Label>
__device__ coalesced_group labeled_partition(const thread_block_tile<kSize, Parent>& tile, Label label) {
  const unsigned same = tile.match_any(label), leader = __ffs(int(same)) - 1;
  const unsigned leaders = tile.ballot(tile.thread_rank() == leader);
  const auto members = accelops::lanes::Mask(same) << (accelops::lanes::lane() - tile.thread_rank());
  return coalesced_group(members, __popc(leaders & ((1u << leader) - 1)), __popc(leaders));
}

__device__ inline void sync(const thread_group& group, ACCELOPS_CALLER) { group.sync(site); }
__device__ inline void sync(const coalesced_group& group) { group.sync(); }
__device__ void sync(const grid_group&) = delete;  // accelops has no cooperative launches: use two kernels.

// Reductions and scans, over a tile or a coalesced group

#define ACCELOPS_OPERATION(name, formula)                       \
  template <class T>                                            \
  struct name {                                                 \
    __device__ T operator()(T a, T b) const { return formula; } \
  };
ACCELOPS_OPERATION(plus, a + b)
ACCELOPS_OPERATION(less, b < a ? b : a)
ACCELOPS_OPERATION(greater, a < b ? b : a)
ACCELOPS_OPERATION(bit_and, (a & b))
ACCELOPS_OPERATION(bit_or, a | b)
ACCELOPS_OPERATION(bit_xor, a ^ b)
#undef ACCELOPS_OPERATION

template <class Group, class T, class Operation = plus<T>>
__device__ T inclusive_scan(const Group& group, T value, Operation operation = {}) {
  for (unsigned delta = 1; delta < group.size(); delta *= 2) {
    const T before = group.shfl_up(value, delta);
    if (group.thread_rank() >= delta) value = operation(before, value);
  }
  return value;
}

template <class Group, class T, class Operation = plus<T>>
__device__ T exclusive_scan(const Group& group, T value, Operation operation = {}) {
  const T before = group.shfl_up(inclusive_scan(group, value, operation), 1);
  return group.thread_rank() ? before : T{};
}

template <class Group, class T, class Operation>
__device__ T reduce(const Group& group, T value, Operation operation) {
  return group.shfl(inclusive_scan(group, value, operation), group.size() - 1);
}

}  // namespace cooperative_groups
