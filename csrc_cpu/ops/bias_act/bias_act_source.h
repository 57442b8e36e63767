// An input of any strides, read in the order in which the output lies in memory.
#pragma once

#include "launch.h"
#include "ops/bias_act/planes.h"
#include "tensor.h"

namespace accelops::bias_act {

class Source {
 public:
  Source(const Inputs& inputs, const Tensor& tensor) : tensor(tensor) {
    for (Index place = 0, step = 1; place < tensor.rank; ++place) {
      const Index size = tensor.shape[axis_at(inputs, place)], stride = tensor.strides[axis_at(inputs, place)];
      if (size == 1) continue;
      if (count_ && stride == axes_[count_ - 1].size * axes_[count_ - 1].stride) {
        axes_[count_ - 1].size *= size;
      } else {
        axes_[count_++] = {size, stride, step};
      }
      step *= size;
    }
  }

  Tensor tensor;

  // Whether it lies in memory as the output does.
  bool dense() const { return count_ <= 1 && axes_[0].stride == 1; }

  template <class T>
  void read(Range range, T* buffer) const {
    const Axis across = axes_[0], down = axes_[1];
    for (Index first = range.begin; first < range.end;) {
      const Index left = range.end - first;
      const Index columns = std::min(across.size - first % across.size, left);
      const Index rows = columns < across.size ? 1 : std::min(down.size - first / columns % down.size, left / columns);
      tensor.read({origin_of(first), rows, down.stride, columns, across.stride}, buffer + (first - range.begin),
                  columns);
      first += rows * columns;
    }
  }

  // `read` would fetch a cache line for each element of an input in the other memory format. This copies such an input
  // to the output instead, a square at a time, and returns the source to read from then on.
  template <class T>
  Source untransposed(Launch& launch, const Inputs& inputs, const Tensor& output) const {
    const Axis across = axes_[0];
    const Axis* down = std::find_if(axes_, axes_ + count_, [](const Axis& axis) { return axis.stride == 1; });
    if (!output || down == axes_ + count_ || across.stride < kLanes<T>) return *this;
    if (std::min(across.size, down->size) < kLanes<T>) return *this;

    constexpr Index kSide = 64;  // A square of floats takes half of the first cache.
    const Index maps = output.elements() / (across.size * down->size);
    launch.parallel_runs(maps * ceil_div(across.size, kSide) * ceil_div(down->size, kSide), [&] {
      return [&, square = Buffer<T>(kSide * kSide, {})](Index item) {
        const Range rows = next_piece(item, down->size, kSide);
        const Range columns = next_piece(item, across.size, kSide);
        Index first = rows.begin * down->step + columns.begin;
        for (const Axis* axis = axes_ + 1; axis < axes_ + count_; ++axis) {
          if (axis != down) first += peel(item, axis->size) * axis->step;
        }
        tensor.read<T>({origin_of(first), rows.size(), 1, columns.size(), across.stride}, square, kSide);
        output.write<T>({first, rows.size(), down->step, columns.size(), 1}, square, kSide);
      };
    });
    return {inputs, output};
  }

 private:
  struct Axis {
    Index size = 1;
    Index stride = 1;  // in the input
    Index step = 1;    // in the output
  };

  Index origin_of(Index element) const {
    Index origin = 0;
    for (int i = 0; i < count_; ++i) origin += peel(element, axes_[i].size) * axes_[i].stride;
    return origin;
  }

  Axis axes_[ACCELOPS_MAX_RANK];  // The innermost is first, and those that continue one another are merged.
  int count_ = 0;
};

}  // namespace accelops::bias_act
