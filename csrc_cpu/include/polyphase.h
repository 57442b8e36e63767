// Resampling a thread's tile by a FIR filter, one phase at a time, so that no inserted zero is ever multiplied. No
// filter is padded either, so a NaN reaches only the outputs that read it.
//
// The phases down a column are only strides, and with channels in the lanes so are those along a row. With pixels in
// the lanes, a factor of 2 or 4 along a row takes a few shuffles in the sweep. For any other, the source's columns are
// dealt out to the phases before it, and its outputs are scattered afterwards.
#pragma once

#include "planes.h"
#include "resampling.h"
#include "sweep.h"

namespace accelops::fir {

// The elements of one pixel.
enum class Lanes { pixels, channels };
template <class T>
constexpr Index depth_of(Lanes lanes) {
  return lanes == Lanes::pixels ? 1 : kLanes<T>;
}

// A part of a map, which starts with pixel (y, x).
template <class T>
struct Sheet {
  T* data;
  Index pitch, y, x;

  T* at(Index row, Index column, Index depth = 1) const { return data + (row - y) * pitch + (column - x) * depth; }
};

// One pass of a filter that has both axes. A separable filter takes two.
template <class T>
class Pass {
 public:
  // For up to `most` outputs at a time, from sheets of this pitch.
  //
  // With pixels in the lanes it reads and writes rows in whole units, so the sheets need the room that `Planes` leave.
  // A `stream_pitch` is that of a target in a tensor's memory, whose rows are whole units and whole cache lines.
  Pass(const Resampling& resampling, Lanes lanes, Size most, Index source_pitch, Index stream_pitch = 0);

  // Whether it has a form for such a target, which it then writes past the caches.
  bool streams() const { return streams_; }

  void run(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic);

 private:
  void list_strands(const std::vector<T>& filter, Index pitch);
  void aim(Sweep<T>& sweep, int phase, const Sheet<T>& source, Axis::Start row, Axis::Start column) const;
  void run_joined(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic) const;
  void run_phase(Sheet<T> source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic);

  const Axis y_, x_;
  const Index depth_;
  const Size period_, stride_;
  const Size phases_;  // that have any taps
  const int form_;
  const bool streams_, deals_, scatters_;
  const Index hand_pitch_;
  Planes<T> dealt_, unscattered_;
  std::vector<Index> firsts_;  // of each phase's strands
  std::vector<Index> offsets_;
  Buffer<T> taps_;
};

// Both passes of a separable filter, or the one of any other.
template <class T>
class Resampler {
 public:
  Resampler(const Resampling& resampling, Lanes lanes, Size most, Index source_pitch, Index stream_pitch = 0);
  bool streams() const { return last_->streams(); }
  void run(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic);

 private:
  const Axis y_, x_;
  const bool rows_first_;  // the horizontal pass costs more, so it takes the side that has fewer rows
  std::optional<Planes<T>> between_;
  std::optional<Pass<T>> first_, last_;
};

}  // namespace accelops::fir
