// What the lookup's kernels know of the pyramid on every device.
#pragma once

#include "ops/pyramid_lookup/arguments.h"

namespace accelops::pyramid_lookup {

template <class S>
void check_dtypes(const Inputs& inputs) {
  for (const TensorArgument* tensor : {&inputs.queries, &inputs.fine, &inputs.coarse, &inputs.coords}) {
    if (*tensor && tensor->dtype != kDtype<S>) {
      throw Failure{"the lookup's operands must be all float32 or all float64; convert half types to float32"};
    }
  }
}

// The pixels that come before a further level's own in a sample of `coarse`. The sides are those of `fine`.
ANYWHERE Index pixels_before(int level, int height, int width) {
  Index pixels = 0;
  for (int earlier = 1; earlier < level; ++earlier) pixels += Index(height >> earlier) * (width >> earlier);
  return pixels;
}

}  // namespace accelops::pyramid_lookup
