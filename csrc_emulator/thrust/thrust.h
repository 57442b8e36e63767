// The part of Thrust that the standard library can stand in for. The host does the work, so it is not checked.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <tuple>
#include <vector>

#include "../cub/device.h"

namespace thrust {

using std::distance, std::max, std::min, std::swap;
using std::equal_to, std::greater, std::less, std::minus, std::multiplies, std::negate, std::plus;
using std::get, std::make_pair, std::make_tuple, std::pair, std::tie, std::tuple;

template <class T = void>
using maximum = cub::Max;
template <class T = void>
using minimum = cub::Min;

// Pointers and vectors

template <class T>
class device_ptr {
 public:
  using iterator_category = std::random_access_iterator_tag;
  using value_type = std::remove_cv_t<T>;
  using difference_type = ptrdiff_t;
  using pointer = T*;
  using reference = T&;

  device_ptr() = default;
  explicit device_ptr(T* address) : address_(address) {}
  template <class Other>
  device_ptr(device_ptr<Other> other) : address_(other.get()) {}

  T* get() const { return address_; }
  T& operator*() const { return *address_; }
  T& operator[](ptrdiff_t index) const { return address_[index]; }
  device_ptr operator+(ptrdiff_t steps) const { return device_ptr(address_ + steps); }
  device_ptr operator-(ptrdiff_t steps) const { return device_ptr(address_ - steps); }
  ptrdiff_t operator-(device_ptr other) const { return address_ - other.address_; }
  device_ptr& operator+=(ptrdiff_t steps) { return *this = *this + steps; }
  device_ptr& operator-=(ptrdiff_t steps) { return *this = *this - steps; }
  device_ptr& operator++() { return *this += 1; }
  device_ptr& operator--() { return *this -= 1; }
  device_ptr operator++(int) { return device_ptr(address_++); }
  device_ptr operator--(int) { return device_ptr(address_--); }
  bool operator==(device_ptr other) const { return address_ == other.address_; }
  bool operator!=(device_ptr other) const { return address_ != other.address_; }
  bool operator<(device_ptr other) const { return address_ < other.address_; }

 private:
  T* address_ = nullptr;
};

template <class T>
device_ptr<T> device_pointer_cast(T* address) {
  return device_ptr<T>(address);
}
template <class T>
T* raw_pointer_cast(device_ptr<T> pointer) {
  return pointer.get();
}
template <class T>
T* raw_pointer_cast(T* address) {
  return address;
}

// Kernels may touch what it allocates.
template <class T>
struct device_allocator {
  using value_type = T;
  device_allocator() = default;
  template <class Other>
  device_allocator(device_allocator<Other>) {}

  T* allocate(size_t count) {
    void* address;
    if (cudaMalloc(&address, count * sizeof(T)) != cudaSuccess) throw std::bad_alloc();
    return static_cast<T*>(address);
  }
  void deallocate(T* address, size_t) { cudaFree(address); }
  bool operator==(device_allocator) const { return true; }
  bool operator!=(device_allocator) const { return false; }
};

template <class T>
struct device_vector : std::vector<T, device_allocator<T>> {
  using Base = std::vector<T, device_allocator<T>>;
  using Base::Base;
  device_vector() = default;
  device_vector(const std::vector<T>& host) : Base(host.begin(), host.end()) {}
  device_ptr<T> data() { return device_ptr<T>(Base::data()); }
  device_ptr<const T> data() const { return device_ptr<const T>(Base::data()); }
};

template <class T>
struct host_vector : std::vector<T> {
  using std::vector<T>::vector;
  host_vector() = default;
  template <class Allocator>
  host_vector(const std::vector<T, Allocator>& other) : std::vector<T>(other.begin(), other.end()) {}
};

// Algorithms. Each may be given a policy first, which changes nothing.

struct execution_policy {
  execution_policy on(cudaStream_t) const { return {}; }
};
inline constexpr execution_policy device, host, seq;

namespace cuda {
inline constexpr execution_policy par, par_nosync;
}

namespace standard {

using std::copy, std::copy_if, std::copy_n, std::count, std::count_if, std::fill, std::fill_n, std::for_each;
using std::inclusive_scan, std::max_element, std::min_element, std::remove_if, std::reverse, std::stable_sort;
using std::transform, std::unique;

template <class Keys, class... Order>
void sort(Keys first, Keys last, Order... order) {
  std::stable_sort(first, last, order...);
}

template <class Keys, class Values, class Order = std::less<>>
void stable_sort_by_key(Keys first, Keys last, Values values, Order order = {}) {
  std::vector<std::pair<emulator::ValueOf<Keys>, emulator::ValueOf<Values>>> pairs;
  for (ptrdiff_t i = 0; i < last - first; ++i) pairs.emplace_back(first[i], values[i]);
  std::stable_sort(pairs.begin(), pairs.end(), [&](const auto& a, const auto& b) { return order(a.first, b.first); });
  for (size_t i = 0; i < pairs.size(); ++i) std::tie(first[i], values[i]) = pairs[i];
}

template <class... Arguments>
void sort_by_key(Arguments... arguments) {
  standard::stable_sort_by_key(arguments...);
}

template <class Out, class T = emulator::ValueOf<Out>>
void sequence(Out first, Out last, T start = 0, T step = 1) {
  for (ptrdiff_t i = 0; i < last - first; ++i) first[i] = start + step * T(i);
}

template <class In, class T = emulator::ValueOf<In>, class Operation = std::plus<T>>
T reduce(In first, In last, T initial = {}, Operation operation = {}) {
  return first == last ? initial : T(operation(initial, emulator::fold<T>(first, last - first, operation)));
}

template <class In, class Out, class T = emulator::ValueOf<In>, class Operation = std::plus<>>
Out exclusive_scan(In first, In last, Out out, T initial = {}, Operation operation = {}) {
  return std::exclusive_scan(first, last, out, initial, operation);
}

}  // namespace standard

#define EMULATOR_ALGORITHM(name)                             \
  template <class First, class... Rest>                      \
  auto name(First first, Rest... rest) {                     \
    if constexpr (std::is_same_v<First, execution_policy>) { \
      return standard::name(rest...);                        \
    } else {                                                 \
      return standard::name(first, rest...);                 \
    }                                                        \
  }
EMULATOR_ALGORITHM(copy)
EMULATOR_ALGORITHM(copy_if)
EMULATOR_ALGORITHM(copy_n)
EMULATOR_ALGORITHM(count)
EMULATOR_ALGORITHM(count_if)
EMULATOR_ALGORITHM(exclusive_scan)
EMULATOR_ALGORITHM(fill)
EMULATOR_ALGORITHM(fill_n)
EMULATOR_ALGORITHM(for_each)
EMULATOR_ALGORITHM(inclusive_scan)
EMULATOR_ALGORITHM(max_element)
EMULATOR_ALGORITHM(min_element)
EMULATOR_ALGORITHM(reduce)
EMULATOR_ALGORITHM(remove_if)
EMULATOR_ALGORITHM(reverse)
EMULATOR_ALGORITHM(sequence)
EMULATOR_ALGORITHM(sort)
EMULATOR_ALGORITHM(sort_by_key)
EMULATOR_ALGORITHM(stable_sort)
EMULATOR_ALGORITHM(stable_sort_by_key)
EMULATOR_ALGORITHM(transform)
EMULATOR_ALGORITHM(unique)
#undef EMULATOR_ALGORITHM

}  // namespace thrust
