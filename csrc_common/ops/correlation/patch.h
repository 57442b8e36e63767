// One axis of correlation's window and of its patch of displacements, for every device.
#pragma once

#include "arguments.h"
#include "window.h"

namespace accelops::correlation {

template <class Count>
struct PatchAxis : WindowAxis<Count> {
  Count patch, step;  // the number of displacements, and the pixels in one
  Index centre;       // the displacement that does not shift

  DEVICE Index shift(Index displacement) const { return (displacement - centre) * step; }

  // The displacements that take some of `count` pixels, of which this is the last, to one inside the map.
  DEVICE Range reaching(Index last, Index count) const {
    return steps_within(this->size + count - 1, last + shift(0), step, patch);
  }
  DEVICE Range reaching(Range pixels) const { return reaching(pixels.end - 1, pixels.size()); }

  // The pixels of `pixels` that a displacement leaves inside the map.
  DEVICE Range staying(Range pixels, Index displacement) const {
    return pixels.within({-shift(displacement), this->size - shift(displacement)});
  }
};

// `volume` is the output or its gradient. A `flipped` patch is seen from input2, so an even one has another centre.
template <class Count>
PatchAxis<Count> patch_axis(const Inputs& arguments, const TensorArgument& volume, int axis, bool flipped = false) {
  const Index size = arguments.input1.shape[2 + axis], outputs = volume.shape[3 + axis];
  const Index patch = arguments.patch_size[axis], centre = flipped ? patch / 2 : (patch - 1) / 2;
  const auto window = window_axis<Count>(arguments, axis, size, outputs, arguments.kernel_size[axis]);
  return {window, patch, arguments.dilation_patch[axis], centre};
}

}  // namespace accelops::correlation
