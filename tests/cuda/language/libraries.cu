// The pieces of CUB and Thrust that the emulator has. The HIP mapping has neither.
#include <cublas_v2.h>
#include <curand_kernel.h>
#include <mma.h>
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/reduce.h>
#include <thrust/scan.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <cub/cub.cuh>
#include <cuda/std/type_traits>

#include "harness.h"

// Composition of x -> scale * x + shift, which does not commute.
struct Compose {
  __device__ uint2 operator()(uint2 first, uint2 second) const {
    return make_uint2(second.x * first.x, second.x * first.y + second.y);
  }
};

struct Carry {
  int total;
  __device__ int operator()(int sum) {
    total += sum;
    return total - sum;
  }
};

FACTS(collectives, 80) {
  using Reduce = cub::BlockReduce<int, 80>;
  using Scan = cub::BlockScan<int, 80>;
  using Chain = cub::BlockScan<uint2, 80, cub::BLOCK_SCAN_WARP_SCANS>;
  using Load = cub::BlockLoad<int, 80, 2, cub::BLOCK_LOAD_TRANSPOSE>;
  using Store = cub::BlockStore<int, 80, 2, cub::BLOCK_STORE_STRIPED>;
  using Exchange = cub::BlockExchange<int, 80, 2>;
  static_assert(sizeof(Load::TempStorage) % 16 == 0 && cuda::std::is_same<Load, Load>::value);
  __shared__ Exchange::TempStorage exchange;
  __shared__ Reduce::TempStorage reduce;
  __shared__ Scan::TempStorage scan;
  __shared__ Chain::TempStorage chain;
  __shared__ Load::TempStorage load;
  __shared__ Store::TempStorage store;
  __shared__ cub::WarpReduce<int, 16>::TempStorage warp_reduce[5];
  __shared__ cub::WarpScan<int, 16>::TempStorage warp_scan[5];
  const int self = threadIdx.x;

  const int sum = Reduce(reduce).Sum(self, 70);
  EXPECT(self || sum == 69 * 35);
  const int warps_sum = cub::WarpReduce<int, 16>(warp_reduce[self / 16]).Sum(self);
  EXPECT(self % 16 || warps_sum == 16 * self + 120);
  int before, all;
  cub::WarpScan<int, 16>(warp_scan[self / 16]).ExclusiveSum(3, before, all);
  EXPECT(before == self % 16 * 3 && all == 48);
  Scan(scan).ExclusiveSum(self, before, all);
  EXPECT(before == self * (self - 1) / 2 && all == 79 * 40);

  Carry carry{5};
  int items[2];
  for (int round = 0; round < 2; ++round) {
    __syncthreads();
    items[0] = items[1] = 1;
    Scan(scan).InclusiveSum(items, items, carry);
    EXPECT(items[1] == 5 + 160 * round + 2 * self + 2);
  }

  uint2 step = make_uint2(3, self), expected = make_uint2(1, 0);
  Chain(chain).InclusiveScan(step, step, Compose());
  for (int each = 0; each <= self; ++each) expected = Compose()(expected, make_uint2(3, each));
  EXPECT(step.x == expected.x && step.y == expected.y);

  items[0] = 2 * self;
  items[1] = 2 * self + 1;
  Exchange(exchange).BlockedToStriped(items, items);
  EXPECT(items[0] == self && items[1] == 80 + self);
  Store(store).Store(failed + 1, items);
  __syncthreads();
  Load(load).Load(failed + 1, items, 101, -1);
  EXPECT(items[0] == (self <= 50 ? 2 * self : -1) && items[1] == (self < 50 ? 2 * self + 1 : -1));
}

// The first of five columns of floats is given. Then come its sorted keys, their places, the same by Thrust, and sums.
EXPORTED const char* columns(void* data, size_t bytes) {
  const int count = bytes / sizeof(float) / 5;
  return on_device(data, bytes, [=](void* copy) {
    float* const keys = static_cast<float*>(copy);
    thrust::device_vector<float> places(count);
    thrust::sequence(places.begin(), places.end());
    thrust::device_vector<char> storage;
    size_t needed = 0;
    const auto twice = [&](auto call) {
      call(nullptr);
      storage.resize(needed);
      call(storage.data().get());
    };
    twice([&](void* room) {
      cub::DeviceRadixSort::SortPairs(room, needed, keys, keys + count, places.data().get(), keys + 2 * count, count);
    });
    twice([&](void* room) { cub::DeviceScan::InclusiveSum(room, needed, keys, keys + 4 * count, count); });
    const thrust::device_ptr<float> first(keys);
    thrust::sequence(thrust::device, keys + 3 * count, keys + 4 * count);
    thrust::stable_sort_by_key(first, first + count, first + 3 * count);
  });
}
