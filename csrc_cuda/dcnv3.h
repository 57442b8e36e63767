// DCNv3's launches, for float and double. DCNv4 has them too.
#pragma once

#include "launch.h"

namespace accelops::dcnv3 {

// Places among the call's tensors. One tensor for both the offset and the mask is a packed one.
struct Operands {
  int input, offset, mask;
};

// Returns whether its lanes had whole vectors of channels.
template <class S>
bool sample(Launch& launch, Operands operands, int output);

// The output's gradient is the call's first tensor.
template <class S>
void gradients(Launch& launch, Operands operands, Operands grads);

}  // namespace accelops::dcnv3
