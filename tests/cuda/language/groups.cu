// Warp functions with CUDA's masks, and cooperative groups. Every fact holds for warps of 32 and of 64.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "harness.h"

namespace cg = cooperative_groups;

FACTS(warps, 128) {
  const int lanes = warpSize, lane = threadIdx.x % lanes;
  EXPECT(__shfl_sync(0xffffffff, lane, lanes - 1) == lanes - 1);
  EXPECT(__shfl_sync(0xffffffff, 0.5 * lane, 9, 8) == 0.5 * (lane / 8 * 8 + 1));
  EXPECT(__shfl_down_sync(0xffffffff, lane, 1, 16) == lane + (lane % 16 < 15));
  EXPECT(__shfl_up_sync(0xffffffff, (long long)lane << 40, 1) == (long long)max(lane - 1, 0) << 40);
  EXPECT(float(__shfl_xor_sync(0xffffffff, half(lane), 1)) == (lane ^ 1));
  EXPECT(__high2float(__shfl_xor_sync(0xffffffff, __floats2bfloat162_rn(0, lane), 2)) == (lane ^ 2));
  EXPECT(__any_sync(0xffffffff, lane == lanes - 1));
  EXPECT(!__all_sync(0xffffffff, lane < lanes - 1));
  EXPECT(__ballot_sync(0xffffffff, true) == 0xffffffff);
  EXPECT(__popc(__ballot_sync(0xffffffff, lane % 2)) == lanes / 2);
  EXPECT(__ffs(__ballot_sync(0xffffffff, lane == lanes - 1)) == lanes);
  EXPECT(__popc(__match_any_sync(0xffffffff, lane % 4)) == lanes / 4);
  EXPECT(__reduce_add_sync(0xffffffff, lane) == lanes * (lanes - 1) / 2);
  const auto odd = __ballot_sync(0xffffffff, lane % 2);
  EXPECT(int(odd >> lane & 1) == lane % 2);
  if (lane % 2) {
    EXPECT(__reduce_min_sync(odd, lane) == 1);
  }
  const unsigned few = __ballot_sync(0xffffffff, lane < 3);
  EXPECT(few == 7 && __activemask() != 0);
  __syncwarp();
}

// This loses lanes of a wavefront of 64.
FACTS(narrow_ballot, 64) {
  const unsigned votes = __ballot_sync(0xffffffff, true);
  EXPECT(votes == 0xffffffff);
}

FACTS(groups, dim3(16, 4, 2)) {
  __shared__ int ranks[128];
  const cg::thread_block block = cg::this_thread_block();
  const int self = block.thread_rank();
  ranks[self] = self;
  block.sync();
  EXPECT(ranks[127 - self] == 127 - self && block.size() == 128 && cg::this_grid().thread_rank() == unsigned(self));
  cg::sync(block);

  const cg::thread_block_tile<32> tile = cg::tiled_partition<32>(block);
  const int rank = tile.thread_rank();
  EXPECT(rank == self % 32 && int(tile.meta_group_rank()) == self / 32 && tile.meta_group_size() == 4);
  EXPECT(cg::reduce(tile, self, cg::plus<int>()) == self / 32 * 1024 + 496);
  EXPECT(cg::reduce(tile, float(rank), cg::greater<float>()) == 31);
  EXPECT(cg::exclusive_scan(tile, 2) == 2 * rank);
  EXPECT(tile.shfl_down(self, 1) == self + (rank < 31));
  EXPECT(tile.any(self == 40) == (self / 32 == 1));
  if (self < 32) {
    EXPECT(tile.ballot(rank % 2) == 0xaaaaaaaa);
    tile.sync();
  }

  const auto four = cg::tiled_partition<4>(tile);
  EXPECT(four.shfl_xor(self, 3) == (self ^ 3) && int(four.meta_group_rank()) == rank / 4);
  EXPECT(four.ballot(rank % 4 == 1) == 2);
  const auto thirds = cg::labeled_partition(tile, rank % 3);
  EXPECT(cg::reduce(thirds, 1, cg::plus<int>()) == 11 - (rank % 3 == 2) && int(thirds.thread_rank()) == rank / 3);
}
