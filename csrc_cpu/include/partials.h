// A gradient that sums over the whole batch, as a shared weight's does.
//
// The batch is cut into parts, each of which sums into a copy of its own, and the copies are then added in order. That
// needs no atomics and gives the same bits on every run.
#pragma once

#include "launch.h"
#include "tensor.h"

namespace accelops {

// How many parts keep the threads busy, if each has `owners` tasks. The copies must fit the workspace's limit.
inline Index parts_for(const Launch& launch, Index owners, Index items, Index most) {
  Index parts = 1;
  while (!launch.balanced(owners * parts) && parts < std::min(items, most)) ++parts;
  return parts;
}

template <class T>
class Partials {
 public:
  // `total` is dense, with `size` elements, or not needed. The copies start `offset` bytes into the workspace.
  Partials(const Launch& launch, const Tensor& total, Index size, Index parts, Index offset = 0)
      : total_(total), size_(size), parts_(total ? parts : 1), offset_(offset), call_(launch.call) {}

  Index bytes() const { return parts_ > 1 ? parts_ * size_ * sizeof(T) : 0; }

  Tensor part(Index index) const {
    Tensor copy = total_;
    if (parts_ > 1) {
      copy.data = copies() + index * size_;
      copy.dtype = kDtype<T>;
    }
    return copy;
  }

  void add_up() const {
    if (parts_ == 1) return;
    T* sums = copies();
    for (Index part = 1; part < parts_; ++part) {
      for (Index i = 0; i < size_; ++i) sums[i] += sums[part * size_ + i];
    }
    total_.write({0, 1, 0, size_, 1}, sums, size_);
  }

 private:
  T* copies() const { return reinterpret_cast<T*>(static_cast<char*>(call_.workspace) + offset_); }

  const Tensor total_;
  const Index size_, parts_, offset_;
  const accelops_call& call_;
};

}  // namespace accelops
