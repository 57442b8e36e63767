// The one inner loop of every FIR filter.
//
// A block of sums stays in registers while the filter's taps are walked, a strand at a time. A strand is a few taps
// that read the same vectors for different outputs, so that each vector is loaded once for all of them. That matters
// most along a row, where many loads straddle two cache lines.
#pragma once

#include "streaming.h"
#include "traffic.h"

namespace accelops::fir {

// The sums of a block. So many hide an FMA's latency, and leave registers for six taps.
constexpr int kSums = 8;

// The shape of a block, and how its sums become outputs.
struct Form {
  int rows;           // of the block
  int length, width;  // of a strand: its taps down a column, and along a row

  // With pixels in the lanes, a block that is not a single column can take one of these factors along the row.
  int up = 1;    // Its vectors are the phases, whose lanes take turns in the output.
  int down = 1;  // Neighbouring lanes have neighbouring taps, and add up to one output.
  int lag = 0;   // How far the second phase reads ahead of the first, if the two share their loads.

  constexpr bool is_column() const { return rows == kSums; }
  constexpr bool shares_phases() const { return up > 1 && width > 1; }

  // The vectors of outputs in each row of a unit. Only a block of one row has several units.
  constexpr int unit() const { return rows == 1 ? up : kSums / (rows * down); }
};

// Each form is compiled on its own, and a filter takes the last that suits it. One with a lag must come just before its
// twin without, which it replaces for tiles that start on the other phase. Doubles have only the first form.
// clang-format off
constexpr Form kForms[] = {
    {8, 1, 1},                                              // anything at all
    {8, 2, 1},          {8, 4, 1},       {8, 6, 1},         // down a column, or with channels in the lanes
    {1, 1, 1},          {1, 1, 1, 2},    {1, 1, 1, 1, 2},   // a row at a time
    {1, 1, 1, 4},       {1, 1, 6, 1, 4},                    // StyleGAN3's 24 taps along a row
    {1, 1, 6, 2, 1, 1}, {1, 1, 6, 2},    {1, 1, 6, 1, 2},   // its 12, and ADA's
    {4, 4, 1},          {4, 2, 1, 1, 2},                    // StyleGAN2's 4 by 4
    {4, 6, 1, 2},       {4, 6, 1, 1, 2},                    // StyleGAN3-R's 12 by 12
};
// clang-format on
template <class T>
constexpr int kFormCount = sizeof(T) == 4 ? std::size(kForms) : 1;

template <class T>
struct Sweep {
  struct Phase {
    const T* source;
    const T* taps;  // a vector for each, column by column of each strand
  } phases[4];
  const Index* offsets;  // from a phase's source to the first element of each strand
  Index strands;
  Index source_down, source_across;  // to the next row and to the next unit, as are the target's
  T* target;
  Index target_down, target_across;
  Index rows, units;
  bool streams;  // whether its stores, which must then fill whole cache lines, go past the caches

  void run(int form, Traffic& traffic) const;
};

}  // namespace accelops::fir
