// CUB's reductions and scans over a warp. As on a GPU, only the first lane gets the result of a reduction.
#pragma once

#include "basics.h"

namespace emulator {

// A logical warp of `kLanes` threads, of which the last of a block may have fewer.
template <int kLanes>
struct LogicalWarp {
  static_assert(kLanes >= 1 && kLanes <= EMULATED_WARP, "a logical warp of CUB cannot be wider than a warp");

  static int rank() { return accelops::lanes::lane() % kLanes; }
  static int size() {
    return min(kLanes, int(accelops::lanes::block_size() - accelops::lanes::rank_in_block()) + rank());
  }

  template <class T>
  static T from(int source, T value) {
    const int first = accelops::lanes::lane() - rank();
    return accelops::lanes::shuffle(accelops::lanes::Mask(~0ull >> (64 - size()) << first), value, first + source);
  }

  // Lanes from `valid` on may hold anything, so the operation never sees them.
  template <class T, class Operation>
  static T scan(T value, Operation operation, int valid = kLanes) {
    for (int delta = 1; delta < size(); delta *= 2) {
      const T before = from(max(rank() - delta, 0), value);
      if (rank() >= delta && rank() < valid) value = operation(before, value);
    }
    return value;
  }
};

}  // namespace emulator

namespace cub {

template <class T, int kLanes = EMULATED_WARP, int = 0>
class WarpReduce {
  using Warp = emulator::LogicalWarp<kLanes>;

 public:
  struct TempStorage {};
  WarpReduce(TempStorage&) {}

  template <class Operation>
  T Reduce(T value, Operation operation, int valid = kLanes) {
    const T all = Warp::from(max(min(valid, Warp::size()) - 1, 0), Warp::scan(value, operation, valid));
    return Warp::rank() == 0 ? all : value;
  }
  T Sum(T value, int valid = kLanes) { return Reduce(value, cub::Sum(), valid); }
};

template <class T, int kLanes = EMULATED_WARP, int = 0>
class WarpScan {
  using Warp = emulator::LogicalWarp<kLanes>;

 public:
  struct TempStorage {};
  WarpScan(TempStorage&) {}

  T Broadcast(T value, unsigned source) { return Warp::from(source, value); }

  template <class Operation>
  void InclusiveScan(T value, T& result, Operation operation) {
    result = Warp::scan(value, operation);
  }
  template <class Operation>
  void InclusiveScan(T value, T& result, Operation operation, T& all) {
    result = Warp::scan(value, operation);
    all = Broadcast(result, Warp::size() - 1);
  }
  template <class Operation>
  void ExclusiveScan(T value, T& result, T initial, Operation operation, T& all) {
    InclusiveScan(value, value, operation, all);
    const T before = Warp::from(max(Warp::rank() - 1, 0), value);
    result = Warp::rank() ? T(operation(initial, before)) : initial;
  }
  template <class Operation>
  void ExclusiveScan(T value, T& result, T initial, Operation operation) {
    T all = value;
    ExclusiveScan(value, result, initial, operation, all);
  }

  template <class... All>
  void InclusiveSum(T value, T& result, All&... all) {
    InclusiveScan(value, result, Sum(), all...);
  }
  template <class... All>
  void ExclusiveSum(T value, T& result, All&... all) {
    ExclusiveScan(value, result, T{}, Sum(), all...);
  }
};

}  // namespace cub
