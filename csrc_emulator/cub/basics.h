// CUB's operators and small tools.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "../../csrc_common/cuda/lanes.h"

#define CUB_VERSION 200800
#define CUB_PTX_WARP_THREADS EMULATED_WARP
#define CUB_WARP_THREADS(architecture) EMULATED_WARP

namespace cub {

struct Sum {
  template <class A, class B>
  auto operator()(const A& a, const B& b) const {
    return a + b;
  }
};

struct Max {
  template <class A, class B>
  std::common_type_t<A, B> operator()(const A& a, const B& b) const {
    return b > a ? b : a;
  }
};

struct Min {
  template <class A, class B>
  std::common_type_t<A, B> operator()(const A& a, const B& b) const {
    return b < a ? b : a;
  }
};

template <class K, class V>
struct KeyValuePair {
  using Key = K;
  using Value = V;
  Key key;
  Value value;
  KeyValuePair() = default;
  KeyValuePair(const Key& key, const Value& value) : key(key), value(value) {}
};

// Of equal values, these two choose the lower key.
struct ArgMax {
  template <class Pair>
  Pair operator()(const Pair& a, const Pair& b) const {
    return b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};

struct ArgMin {
  template <class Pair>
  Pair operator()(const Pair& a, const Pair& b) const {
    return b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a;
  }
};

// Rounded up.
template <int kNumber>
struct Log2 {
  static constexpr int VALUE = kNumber > 1 ? 32 - __builtin_clz(kNumber - 1) : 0;
};

template <int kNumber>
struct PowerOfTwo {
  static constexpr bool VALUE = (kNumber & (kNumber - 1)) == 0;
};

// Room for a T, which may lie in shared memory or in a union because it has no constructor.
template <class T>
struct Uninitialized {
  alignas(T) unsigned char bytes[sizeof(T)];
  T& Alias() { return reinterpret_cast<T&>(*this); }
};

inline void CTA_SYNC() { __syncthreads(); }
inline unsigned LaneId() { return accelops::lanes::lane(); }
inline int RowMajorTid(int, int, int) { return accelops::lanes::rank_in_block(); }

template <int kLanes>
accelops::lanes::Mask WarpMask(unsigned warp) {
  return accelops::lanes::Mask(
      ~0ull >> (64 - kLanes) << (PowerOfTwo<kLanes>::VALUE && kLanes < EMULATED_WARP ? warp * kLanes : 0));
}

template <int kLanes, class T, class Mask>
T ShuffleIndex(T value, int source, Mask members) {
  const int lane = LaneId() / kLanes * kLanes + source % kLanes;
  return accelops::lanes::shuffle(members, value, lane);
}

template <int kLanes, class T, class Mask>
T ShuffleUp(T value, int delta, int first, Mask members) {
  const int rank = LaneId() % kLanes;
  return ShuffleIndex<kLanes>(value, rank - delta >= first ? rank - delta : rank, members);
}

template <int kLanes, class T, class Mask>
T ShuffleDown(T value, int delta, int last, Mask members) {
  const int rank = LaneId() % kLanes;
  return ShuffleIndex<kLanes>(value, rank + delta <= last ? rank + delta : rank, members);
}

}  // namespace cub
