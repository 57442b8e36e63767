// A rectangle of an (N, C, H, W) tensor, held with channels in the lanes: each pixel is one vector.
//
// A stride, a dilation or a tiny map then costs a kernel nothing, and both memory formats share it. Planes are
// transposed in registers on their way in and out.
#pragma once

#include "lookahead.h"

namespace accelops {

// The rectangle may reach outside the map.
struct Patch {
  Index n;
  Index channel, channels, channel_step;  // the first, their number, and how far apart they are
  Range ys, xs;

  bool operator==(const Patch& other) const {
    return n == other.n && channel == other.channel && channels == other.channels && ys == other.ys && xs == other.xs;
  }
};

template <class T>
class Canvas {
 public:
  // Room for `depth` sheets, each of which holds one vector of channels. If they `overlap`, a last sheet that would
  // not be full holds the last whole vector of channels instead.
  Canvas(Index rows, Index columns, Index depth, bool overlap = false)
      : pitch((columns | 1) * kLanes<T>),
        depth_(depth),
        sheet_(pitch_for<T>(rows * pitch)),
        overlap_(overlap),
        data_(depth * sheet_) {}

  T* sheet(Index index) const { return data_ + index * sheet_; }
  Index sheet_size() const { return sheet_; }
  Index size() const { return depth_ * sheet_; }

  // Pixels outside the map are zero, and lanes past the last channel hold anything. A canvas serves one tensor, so it
  // does not read the same patch twice in a row.
  void read(const Tensor& tensor, const Patch& patch);
  void write(const Tensor& tensor, const Patch& patch) const;

  const Index pitch;

 private:
  const Index depth_, sheet_;
  const bool overlap_;
  Buffer<T> data_;
  Patch last_{-1, 0, 0, 0, {}, {}};
  Range ys_{}, xs_{};  // outside these, the canvas is known to be zero
};

}  // namespace accelops
