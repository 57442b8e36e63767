// CUB's reductions, scans and sorts over an array. The host does them, so their accesses are not checked.
#pragma once

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>
#include <vector>

#include "basics.h"

namespace emulator {

// A first call, without storage, only asks how much it needs.
template <class Work>
cudaError_t unless_asking(void* storage, size_t& bytes, Work work) {
  if (storage) {
    work();
  } else {
    bytes = 1;
  }
  return cudaSuccess;
}

// Bits `begin` to `end` of a key, in a form that sorts as the key does.
template <class Key>
uint64_t radix(Key key, int begin, int end) {
  static_assert(std::is_arithmetic_v<Key>, "the emulator's DeviceRadixSort takes only C++'s own numbers as keys");
  constexpr uint64_t kSign = uint64_t(1) << (8 * sizeof(Key) - 1);
  uint64_t bits = 0;
  if (key != 0) __builtin_memcpy(&bits, &key, sizeof(Key));
  if (std::is_signed_v<Key>) bits = std::is_floating_point_v<Key> && bits & kSign ? ~bits : bits ^ kSign;
  return begin < end ? bits << (64 - end) >> (64 - end + begin) : 0;
}

template <class Key, class Value>
void radix_sort(const Key* keys, Key* sorted_keys, const Value* values, Value* sorted_values, size_t count, int begin,
                int end, bool descending) {
  std::vector<std::pair<uint64_t, size_t>> order(count);
  for (size_t i = 0; i < count; ++i) order[i] = {radix(keys[i], begin, end) ^ -uint64_t(descending), i};
  std::sort(order.begin(), order.end());
  for (size_t i = 0; i < count; ++i) {
    sorted_keys[i] = keys[order[i].second];
    if (values) sorted_values[i] = values[order[i].second];
  }
}

// In a tree, as on a GPU: a running sum of floats would lose far more.
template <class Total, class In, class Operation>
Total fold(In in, size_t count, Operation& operation) {
  if (count == 1) return *in;
  return operation(fold<Total>(in, count / 2, operation), fold<Total>(in + count / 2, count - count / 2, operation));
}

template <class Iterator>
using ValueOf = typename std::iterator_traits<Iterator>::value_type;

}  // namespace emulator

namespace cub {

struct DeviceReduce {
  template <class In, class Out, class Operation, class T>
  static cudaError_t Reduce(void* storage, size_t& bytes, In in, Out out, size_t count, Operation operation, T initial,
                            cudaStream_t = nullptr) {
    using Total = std::decay_t<decltype(operation(initial, *in))>;
    return emulator::unless_asking(storage, bytes, [&] {
      *out = count ? operation(initial, emulator::fold<Total>(in, count, operation)) : initial;
    });
  }
  template <class In, class Out>
  static cudaError_t Sum(void* storage, size_t& bytes, In in, Out out, size_t count, cudaStream_t = nullptr) {
    return Reduce(storage, bytes, in, out, count, cub::Sum(), emulator::ValueOf<Out>());
  }
  template <class In, class Out>
  static cudaError_t Max(void* storage, size_t& bytes, In in, Out out, size_t count, cudaStream_t = nullptr) {
    static_assert(std::numeric_limits<emulator::ValueOf<In>>::is_specialized);
    return Reduce(storage, bytes, in, out, count, cub::Max(), std::numeric_limits<emulator::ValueOf<In>>::lowest());
  }
  template <class In, class Out>
  static cudaError_t Min(void* storage, size_t& bytes, In in, Out out, size_t count, cudaStream_t = nullptr) {
    static_assert(std::numeric_limits<emulator::ValueOf<In>>::is_specialized);
    return Reduce(storage, bytes, in, out, count, cub::Min(), std::numeric_limits<emulator::ValueOf<In>>::max());
  }
};

struct DeviceScan {
  template <class In, class Out, class Operation>
  static cudaError_t InclusiveScan(void* storage, size_t& bytes, In in, Out out, Operation operation, size_t count,
                                   cudaStream_t = nullptr) {
    using Total = std::decay_t<decltype(operation(*in, *in))>;
    return emulator::unless_asking(storage, bytes, [&] {
      if (count == 0) return;
      const Total first = *in;
      *out = first;
      std::inclusive_scan(in + 1, in + count, out + 1, operation, first);
    });
  }
  template <class In, class Out, class Operation, class T>
  static cudaError_t ExclusiveScan(void* storage, size_t& bytes, In in, Out out, Operation operation, T initial,
                                   size_t count, cudaStream_t = nullptr) {
    using Total = std::decay_t<decltype(operation(initial, *in))>;
    return emulator::unless_asking(storage, bytes,
                                   [&] { std::exclusive_scan(in, in + count, out, Total(initial), operation); });
  }
  template <class In, class Out>
  static cudaError_t InclusiveSum(void* storage, size_t& bytes, In in, Out out, size_t count, cudaStream_t = nullptr) {
    return InclusiveScan(storage, bytes, in, out, Sum(), count);
  }
  template <class In, class Out>
  static cudaError_t ExclusiveSum(void* storage, size_t& bytes, In in, Out out, size_t count, cudaStream_t = nullptr) {
    return ExclusiveScan(storage, bytes, in, out, Sum(), emulator::ValueOf<In>(), count);
  }
};

template <class T>
struct DoubleBuffer {
  T* d_buffers[2];
  int selector = 0;
  DoubleBuffer(T* current = nullptr, T* alternate = nullptr) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

#define EMULATOR_SORTS(suffix, descending)                                                                            \
  template <class Key, class Value>                                                                                   \
  static cudaError_t SortPairs##suffix(void* storage, size_t& bytes, const Key* keys, Key* sorted_keys,               \
                                       const Value* values, Value* sorted_values, size_t count, int begin = 0,        \
                                       int end = 8 * sizeof(Key), cudaStream_t = nullptr) {                           \
    return emulator::unless_asking(storage, bytes, [&] {                                                              \
      emulator::radix_sort(keys, sorted_keys, values, sorted_values, count, begin, end, descending);                  \
    });                                                                                                               \
  }                                                                                                                   \
  template <class Key, class Value>                                                                                   \
  static cudaError_t SortPairs##suffix(void* storage, size_t& bytes, DoubleBuffer<Key>& keys,                         \
                                       DoubleBuffer<Value>& values, size_t count, int begin = 0,                      \
                                       int end = 8 * sizeof(Key), cudaStream_t = nullptr) {                           \
    return emulator::unless_asking(storage, bytes, [&] {                                                              \
      emulator::radix_sort(keys.Current(), keys.Alternate(), values.Current(), values.Alternate(), count, begin, end, \
                           descending);                                                                               \
      keys.selector ^= 1;                                                                                             \
      values.selector ^= 1;                                                                                           \
    });                                                                                                               \
  }                                                                                                                   \
  template <class Key>                                                                                                \
  static cudaError_t SortKeys##suffix(void* storage, size_t& bytes, const Key* keys, Key* sorted_keys, size_t count,  \
                                      int begin = 0, int end = 8 * sizeof(Key), cudaStream_t = nullptr) {             \
    return SortPairs##suffix<Key, Key>(storage, bytes, keys, sorted_keys, nullptr, nullptr, count, begin, end);       \
  }

struct DeviceRadixSort {
  EMULATOR_SORTS(, false)
  EMULATOR_SORTS(Descending, true)
};

#undef EMULATOR_SORTS

}  // namespace cub
