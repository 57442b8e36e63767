// Channels-last tensors without a copy, for the operators that ask for them. `_layouts.py` is the caller.
//
// An operator gets contiguous tensors, unless its file has ACCELOPS_CHANNELS_LAST(name). Then each of its inputs and
// outputs that has four axes is either contiguous or dense and channels-last, whichever the user's tensor is.
//
// Such a file also defines `choose_layouts(const ForwardArguments&)` and `choose_layouts(const BackwardArguments&)`.
// They see those layouts once for like calls, and may `ask_for` others where the kernels lack a mixture. The backend
// copies the tensors that differ.
#pragma once

#include <initializer_list>

#include "entry.h"

namespace accelops {

// Whether the axes lie in memory in this order, the innermost first. An axis of one element fits anywhere.
inline bool has_order(const TensorArgument& tensor, std::initializer_list<int> axes) {
  Index stride = 1;
  for (const int axis : axes) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

// As in torch, a tensor with one channel or with one pixel has both layouts.
inline bool is_contiguous(const TensorArgument& tensor) { return tensor.rank != 4 || has_order(tensor, {3, 2, 1, 0}); }
inline bool is_channels_last(const TensorArgument& tensor) {
  return tensor.rank == 4 && has_order(tensor, {1, 3, 2, 0});
}

enum class Layout : char { kContiguous, kChannelsLast };

// The layout of the results, for an operator that has the option `channels_last`.
template <class Inputs>
Layout layout_of_results(const Inputs& inputs) {
  return inputs.channels_last ? Layout::kChannelsLast : Layout::kContiguous;
}

// Only `choose_layouts` may call this: there, a tensor's data is one byte that holds its layout.
inline void ask_for(Layout layout, std::initializer_list<TensorArgument> tensors) {
  for (const TensorArgument& tensor : tensors) {
    if (tensor && tensor.rank == 4) *static_cast<Layout*>(tensor.data) = layout;
  }
}

}  // namespace accelops

#define ACCELOPS_CHANNELS_LAST(name)                                                 \
  ACCELOPS_EXPORT int accelops_##name##_layouts(accelops_call* call, int backward) { \
    return accelops::status_of(*call, [&] {                                          \
      if (backward) {                                                                \
        accelops::name::choose_layouts(accelops::name::BackwardArguments(*call));    \
      } else {                                                                       \
        accelops::name::choose_layouts(accelops::name::ForwardArguments(*call));     \
      }                                                                              \
      return "";                                                                     \
    });                                                                              \
  }
