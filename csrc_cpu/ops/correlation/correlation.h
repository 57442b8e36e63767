// What correlation's two families of kernels share: `correlation_sweep.h` for a window of one pixel, and
// `correlation_general.h` for every other.
#pragma once

#include "launch.h"
#include "ops/correlation/arguments.h"
#include "tensor.h"
#include "window.h"

namespace accelops::correlation {

inline Range moved(Range range, Index by) { return {range.begin + by, range.end + by}; }

struct PatchAxis : WindowAxis<Index> {
  Index patch, step;  // the number of displacements, and the pixels in one
  Index centre;       // the displacement that does not shift

  Index shift(Index displacement) const { return (displacement - centre) * step; }

  // The displacements that take some pixel of `pixels` to one inside the map.
  Range reaching(Range pixels) const {
    return steps_within(size + pixels.size() - 1, pixels.end - 1 + shift(0), step, patch);
  }

  // The pixels of `pixels` that a displacement leaves inside the map.
  Range staying(Range pixels, Index displacement) const {
    return pixels.within({-shift(displacement), size - shift(displacement)});
  }
};

enum class Role { kOutput, kGradInput1, kGradInput2 };

// Each role pairs a map that stays with one that is displaced, and reads or writes the cost volume:
//
//   kOutput      volume = input1 (fixed) * input2 (displaced)
//   kGradInput1  grad_input1 (fixed) = volume * input2 (displaced)
//   kGradInput2  grad_input2 (fixed) = volume * input1 (displaced)
//
// Seen from input2 the displacements run backwards, so there the volume's patch axes are flipped, and its pixel is
// the displaced one.
struct Problem {
  Role role;
  Tensor fixed, displaced, volume;
  Index batch, channels;
  PatchAxis y, x;

  Problem(const Inputs& arguments, Role role, const Tensor& fixed, const Tensor& displaced, const Tensor& volume)
      : role(role),
        fixed(fixed),
        displaced(displaced),
        volume(volume),
        batch(fixed.shape[0]),
        channels(fixed.shape[1]),
        y(axis(arguments, 0)),
        x(axis(arguments, 1)) {}

  bool flipped() const { return role == Role::kGradInput2; }

  // Where the volume's row for a displacement starts, and the stride to the next `q`.
  Index volume_at(Index n, Index p, Index q, Index row, Index column) const {
    return flipped() ? volume.at(n, y.patch - 1 - p, x.patch - 1 - q, row, column) : volume.at(n, p, q, row, column);
  }

  Tile volume_tile(Index n, Index p, Range qs, Index row, Range columns) const {
    const Index stride = flipped() ? -volume.strides[2] : volume.strides[2];
    return {volume_at(n, p, qs.begin, row, columns.begin), qs.size(), stride, columns.size(), volume.strides[4]};
  }

 private:
  PatchAxis axis(const Inputs& arguments, int i) const {
    const Index patch = arguments.patch_size[i], centre = flipped() ? patch / 2 : (patch - 1) / 2;
    return {window_axis<Index>(arguments, i, fixed.shape[2 + i], volume.shape[3 + i], arguments.kernel_size[i]), patch,
            arguments.dilation_patch[i], centre};
  }
};

inline Tile map_tile(const Tensor& map, Index n, Range channels, Index row, Range columns) {
  return {map.at(n, channels.begin, row, columns.begin), channels.size(), map.strides[1], columns.size(),
          map.strides[3]};
}

}  // namespace accelops::correlation
