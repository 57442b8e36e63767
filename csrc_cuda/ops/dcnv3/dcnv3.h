// DCNv3's launches, for float and double. DCNv4 has them too.
#pragma once

#include "sampler.h"
#include "window.h"

namespace accelops::dcnv3 {

// The operands, or their gradients. DCNv4 gives its one tensor as both the offset and the mask.
struct Operands {
  const TensorArgument &input, &offset, &mask;

  // It compares the arguments and not their data, since two operands of DCNv3 may share their memory.
  bool packed() const { return &offset == &mask; }
};

struct Problem : Operands {
  WindowAxis<Index> y, x;
  Index groups;
  bool remove_center;
  double scale;

  // The arguments are DCNv3's or DCNv4's, which have the same input and options.
  template <class Arguments>
  Problem(const Arguments& arguments, const TensorArgument& offset, const TensorArgument& mask)
      : Operands{arguments.input, offset, mask},
        y(window_axis<Index>(arguments, 0, input.shape[1], offset.shape[1], arguments.kernel_size[0])),
        x(window_axis<Index>(arguments, 1, input.shape[2], offset.shape[2], arguments.kernel_size[1])),
        groups(arguments.groups),
        remove_center(arguments.remove_center),
        scale(arguments.offset_scale) {}
};

// Returns whether it took the tuned path.
template <class S>
bool sample(Launch& launch, const Problem& problem, const TensorArgument& output);

template <class S>
bilinear::Method gradients(Launch& launch, const Problem& problem, const TensorArgument& grad_output,
                           const Operands& grads);

}  // namespace accelops::dcnv3
