// CUB's reductions, scans, loads, stores and exchanges over a block. Each has one algorithm, whichever is named.
#pragma once

#include "warp.h"

namespace emulator {

// Each warp scans its own values and leaves its total in shared memory, where every thread reads them all.
template <class T, int kThreads>
struct BlockTotals {
  using Warp = LogicalWarp<EMULATED_WARP>;
  struct Scanned {
    T before, all;  // The first thread has nothing before it.
  };

  // The last holds what comes before the block. Code puts its own data after these, and counts on a round size.
  static constexpr int kSlots = ((kThreads + EMULATED_WARP - 1) / EMULATED_WARP + 8) / 8 * 8;
  cub::Uninitialized<T> totals[kSlots];

  template <class Operation>
  Scanned scan(T value, Operation operation, int valid = kThreads) {
    if (accelops::lanes::block_size() != kThreads) {
      fail("the block's size is not the one that its CUB collective was given");
    }
    valid = max(min(valid, kThreads), 1);
    const int warp = accelops::lanes::rank_in_block() / EMULATED_WARP;
    const int lanes = min(valid - warp * EMULATED_WARP, Warp::size());
    value = Warp::scan(value, operation, lanes);
    if (Warp::rank() == lanes - 1) totals[warp].Alias() = value;
    T before = Warp::from(max(Warp::rank() - 1, 0), value);
    __syncthreads();
    T all = totals[0].Alias();
    for (int each = 1; each * EMULATED_WARP < valid; ++each) {
      if (each == warp && Warp::rank() < lanes) before = Warp::rank() ? T(operation(all, before)) : all;
      all = operation(all, totals[each].Alias());
    }
    __syncthreads();
    return {before, all};
  }

  // The whole first warp makes the call, and the block gets the answer of its first thread.
  template <class Callback>
  T ask(Callback& callback, T all) {
    if (accelops::lanes::rank_in_block() < EMULATED_WARP) {
      const T answer = callback(all);
      if (Warp::rank() == 0) totals[kSlots - 1].Alias() = answer;
    }
    __syncthreads();
    const T answer = totals[kSlots - 1].Alias();
    __syncthreads();
    return answer;
  }
};

// Loads and stores need no room here. They ask for about as much as on a GPU, so that what follows it is as aligned.
template <class T, int kCount>
struct alignas(kCount ? 16 : 1) Tile {
  unsigned char bytes[kCount ? kCount * sizeof(T) : 1];
};

// Where a thread's item lies in the block's tile.
template <int kItems, bool kStriped>
int place_in_tile(int item) {
  const int rank = accelops::lanes::rank_in_block();
  return kStriped ? item * int(accelops::lanes::block_size()) + rank : rank * kItems + item;
}

}  // namespace emulator

namespace cub {

enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
enum BlockLoadAlgorithm {
  BLOCK_LOAD_DIRECT,
  BLOCK_LOAD_STRIPED,
  BLOCK_LOAD_VECTORIZE,
  BLOCK_LOAD_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE,
  BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED
};
enum BlockStoreAlgorithm {
  BLOCK_STORE_DIRECT,
  BLOCK_STORE_STRIPED,
  BLOCK_STORE_VECTORIZE,
  BLOCK_STORE_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE,
  BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED
};

// The room of a load or a store, whose algorithms are numbered alike. Time slices take turns in one warp's room.
template <class T, int kThreads, int kItems, int kAlgorithm>
struct Transposing {
  static constexpr int kHolders = kAlgorithm == BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED ? 32 : kThreads;
  using Tile = emulator::Tile<T, (kAlgorithm >= BLOCK_LOAD_TRANSPOSE ? kHolders * kItems : 0)>;
};

// As on a GPU, only the first thread gets the result.
template <class T, int kX, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int kY = 1, int kZ = 1, int = 0>
class BlockReduce {
 public:
  using TempStorage = emulator::BlockTotals<T, kX * kY * kZ>;
  BlockReduce(TempStorage& storage) : storage_(storage) {}

  template <class Operation>
  T Reduce(T value, Operation operation, int valid = kX * kY * kZ) {
    const T all = storage_.scan(value, operation, valid).all;
    return accelops::lanes::rank_in_block() == 0 ? all : value;
  }
  template <int kItems, class Operation>
  T Reduce(T (&items)[kItems], Operation operation) {
    T value = items[0];
    for (int i = 1; i < kItems; ++i) value = operation(value, items[i]);
    return Reduce(value, operation);
  }
  T Sum(T value, int valid = kX * kY * kZ) { return Reduce(value, cub::Sum(), valid); }
  template <int kItems>
  T Sum(T (&items)[kItems]) {
    return Reduce(items, cub::Sum());
  }

 private:
  TempStorage& storage_;
};

// The values are one T or an array of them. An optional last argument either receives the block's total, or is called
// with it and returns what comes before the block.
template <class T, int kX, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int kY = 1, int kZ = 1, int = 0>
class BlockScan {
 public:
  using TempStorage = emulator::BlockTotals<T, kX * kY * kZ>;
  BlockScan(TempStorage& storage) : storage_(storage) {}

  template <class Items, class Operation, class... Last>
  void InclusiveScan(const std::remove_cv_t<Items>& items, Items& results, Operation operation, Last&... last) {
    scan<true>(items, results, nullptr, operation, last...);
  }
  template <class Items, class Operation, class... All>
  void ExclusiveScan(const std::remove_cv_t<Items>& items, Items& results, T initial, Operation operation,
                     All&... all) {
    scan<false>(items, results, &initial, operation, all...);
  }
  template <class Items, class Operation, class Callback,
            class = std::enable_if_t<!std::is_convertible_v<Operation, T>>>
  void ExclusiveScan(const std::remove_cv_t<Items>& items, Items& results, Operation operation, Callback& callback) {
    scan<false>(items, results, nullptr, operation, callback);
  }
  template <class Items, class... Last>
  void InclusiveSum(const std::remove_cv_t<Items>& items, Items& results, Last&... last) {
    scan<true>(items, results, nullptr, Sum(), last...);
  }
  template <class Items, class... Last>
  void ExclusiveSum(const std::remove_cv_t<Items>& items, Items& results, Last&... last) {
    const T zero{};
    scan<false>(items, results, &zero, Sum(), last...);
  }

 private:
  template <bool kInclusive, class Items, class Operation, class... Last>
  void scan(const Items& given, Items& wanted, const T* initial, Operation operation, Last&... last) {
    static_assert(std::is_same_v<std::remove_extent_t<Items>, T> && sizeof...(Last) <= 1,
                  "the emulator's BlockScan lacks this overload");
    constexpr int kItems = sizeof(Items) / sizeof(T);
    const T* const items = reinterpret_cast<const T*>(&given);
    T* const results = reinterpret_cast<T*>(&wanted);

    T own = items[0];
    for (int i = 1; i < kItems; ++i) own = operation(own, items[i]);
    auto [running, all] = storage_.scan(own, operation);

    T prefix = all;
    if constexpr ((std::is_same_v<Last, T> && ...)) {
      ((last = all), ...);
    } else {
      prefix = storage_.ask(last..., all);
      initial = &prefix;
    }
    const bool first = accelops::lanes::rank_in_block() == 0;
    if (initial) running = first ? *initial : T(operation(*initial, running));

    for (int i = 0; i < kItems; ++i) {
      const T next = i == 0 && first && !initial ? items[i] : T(operation(running, items[i]));
      results[i] = kInclusive ? next : running;
      running = next;
    }
  }

  TempStorage& storage_;
};

// The transposing algorithms wait for the block or the warp on a GPU, and code may count on that.
template <class T, int kX, int kItems, BlockLoadAlgorithm kAlgorithm = BLOCK_LOAD_DIRECT, int kY = 1, int kZ = 1,
          int = 0>
struct BlockLoad {
  using TempStorage = typename Transposing<T, kX * kY * kZ, kItems, kAlgorithm>::Tile;
  BlockLoad() = default;
  BlockLoad(TempStorage&) {}

  template <class Iterator>
  void Load(Iterator tile, T (&items)[kItems], int valid = INT_MAX) {
    for (int i = 0; i < kItems; ++i) {
      const int place = emulator::place_in_tile<kItems, kAlgorithm == BLOCK_LOAD_STRIPED>(i);
      if (place < valid) items[i] = tile[place];
    }
    if (kAlgorithm == BLOCK_LOAD_TRANSPOSE || kAlgorithm == BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED) __syncthreads();
    if (kAlgorithm == BLOCK_LOAD_WARP_TRANSPOSE) __syncwarp();
  }
  template <class Iterator, class Padding>
  void Load(Iterator tile, T (&items)[kItems], int valid, Padding padding) {
    for (T& item : items) item = padding;
    Load(tile, items, valid);
  }
};

template <class T, int kX, int kItems, BlockStoreAlgorithm kAlgorithm = BLOCK_STORE_DIRECT, int kY = 1, int kZ = 1,
          int = 0>
struct BlockStore {
  using TempStorage = typename Transposing<T, kX * kY * kZ, kItems, kAlgorithm>::Tile;
  BlockStore() = default;
  BlockStore(TempStorage&) {}

  template <class Iterator>
  void Store(Iterator tile, T (&items)[kItems], int valid = INT_MAX) {
    if (kAlgorithm == BLOCK_STORE_TRANSPOSE || kAlgorithm == BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED) __syncthreads();
    if (kAlgorithm == BLOCK_STORE_WARP_TRANSPOSE) __syncwarp();
    for (int i = 0; i < kItems; ++i) {
      const int place = emulator::place_in_tile<kItems, kAlgorithm == BLOCK_STORE_STRIPED>(i);
      if (place < valid) tile[place] = items[i];
    }
  }
};

template <class T, int kX, int kItems, bool kTimeSliced = false, int kY = 1, int kZ = 1, int = 0>
class BlockExchange {
 public:
  using TempStorage = emulator::Tile<T, kX * kY * kZ * kItems>;
  BlockExchange(TempStorage& storage) : tile_(reinterpret_cast<T*>(&storage)) {}

  void BlockedToStriped(const T (&items)[kItems], T (&results)[kItems]) { exchange<false>(items, results); }
  void StripedToBlocked(const T (&items)[kItems], T (&results)[kItems]) { exchange<true>(items, results); }
  void BlockedToStriped(T (&items)[kItems]) { exchange<false>(items, items); }
  void StripedToBlocked(T (&items)[kItems]) { exchange<true>(items, items); }

 private:
  template <bool kFromStriped>
  void exchange(const T* items, T* results) {
    for (int i = 0; i < kItems; ++i) tile_[emulator::place_in_tile<kItems, kFromStriped>(i)] = items[i];
    __syncthreads();
    for (int i = 0; i < kItems; ++i) results[i] = tile_[emulator::place_in_tile<kItems, !kFromStriped>(i)];
    if (kTimeSliced) __syncthreads();
  }

  T* tile_;
};

// One value of each thread, in segments that the threads of one warp each walk through.
template <class T, int kThreads, int = 0>
struct BlockRakingLayout {
  static constexpr int SHARED_ELEMENTS = kThreads;
  static constexpr int SEGMENT_LENGTH = (kThreads + EMULATED_WARP - 1) / EMULATED_WARP;
  static constexpr int RAKING_THREADS = (kThreads + SEGMENT_LENGTH - 1) / SEGMENT_LENGTH;
  static constexpr bool UNGUARDED = kThreads % RAKING_THREADS == 0;
  struct TempStorage : Uninitialized<T[RAKING_THREADS * SEGMENT_LENGTH]> {};

  static T* PlacementPtr(TempStorage& storage, unsigned thread) { return storage.Alias() + thread; }
  static T* RakingPtr(TempStorage& storage, unsigned thread) { return storage.Alias() + thread * SEGMENT_LENGTH; }
};

}  // namespace cub
