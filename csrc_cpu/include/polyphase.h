// Resampling a thread's tile by a FIR filter, one phase at a time, so that no inserted zero is ever multiplied.
//
// The taps of a phase are cut into strands. A strand is a few taps of one of the filter's columns, which meet rows as
// far apart as the phase's outputs do. One inner loop then serves every geometry: the sums of a column of vectors stay
// in registers, and each row that is loaded serves all the taps of a strand. No filter is padded, so a NaN reaches only
// the outputs that read it.
//
// With channels in the lanes, the phases of a row are only strides. With pixels in the lanes, they are dealt out before
// a downsampling and merged after an upsampling, in pieces that stay in L1.
#pragma once

#include "planes.h"
#include "resampling.h"
#include "traffic.h"

namespace accelops::fir {

// The elements of one pixel.
enum class Lanes { pixels, channels };
template <class T>
constexpr Index depth_of(Lanes lanes) {
  return lanes == Lanes::pixels ? 1 : kLanes<T>;
}

// A part of a map in a thread's memory, which starts with pixel (y, x).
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
  Pass(const Resampling& resampling, Lanes lanes, Size most, Index source_pitch);

  // With pixels in the lanes, rows are read and written in whole vectors, so both sheets need the room of `Planes`.
  void run(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic);

  struct Strands {
    const Index* offsets;  // of the first element that each reads
    const T* taps;
    Index count;
  };

 private:
  void list_strands(const std::vector<T>& filter, Index pitch);
  Strands strands_from(Index row_tap, Index column_tap) const;
  void run_in_pieces(const Sheet<T>& source, Axis::Start row, T* target, Index target_step, Index rows, Range xs,
                     Traffic& traffic);

  const Axis y_, x_;
  const Index depth_;
  const Size period_, stride_;
  const Size phases_;  // that have any taps
  const bool deals_, merges_;
  const Size piece_;  // of one phase
  const Index hand_pitch_, dealt_pitch_;
  Buffer<T> dealt_, unmerged_;
  int length_ = 1;  // of every strand
  std::vector<Index> firsts_, offsets_;
  std::vector<T> taps_;
};

// Both passes of a separable filter, or the one of any other.
template <class T>
class Resampler {
 public:
  Resampler(const Resampling& resampling, Lanes lanes, Size most, Index source_pitch);
  void run(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic);

 private:
  const Axis y_, x_;
  const bool rows_first_;  // the horizontal pass costs more, so it takes the side that has fewer rows
  const Size between_size_;
  Planes<T> between_;
  Pass<T> first_;
  std::optional<Pass<T>> second_;
};

}  // namespace accelops::fir
