// FIR filters whose geometry is known at compile time, on patches of pixels in a thread's registers.
//
// No product with an inserted zero is ever made, and none with a tap that the filter lacks, so a NaN reaches only the
// pixels that read it.
#pragma once

#include "fir.h"

namespace accelops {

template <int Height, int Width>
using Patch = Array<Array<float, Width>, Height>;

// One axis. Source pixel 0 meets target pixel 0 at the tap `Phase`.
template <int Taps, int Up = 1, int Down = 1, int Phase = 0>
struct Polyphase {
  static constexpr int kTaps = Taps;

  // How many source pixels these targets read.
  static ANYWHERE constexpr int reach(int targets) { return ((targets - 1) * Down + Taps - 1 - Phase) / Up + 1; }

  // Calls body(target, tap) for those of the first N targets that read this source pixel.
  template <int N, class Body>
  static DEVICE void each_target(int source, Body body) {
    const int place = source * Up + Phase;
#pragma unroll
    for (int step = (Taps - 1) / Down; step >= 0; --step) {
      const int target = place / Down - step, tap = place % Down + step * Down;
      if (target >= 0 && target < N && tap < Taps) body(target, tap);
    }
  }

  template <int N, int M>
  static DEVICE void add(Array<float, N>& sums, const Array<float, M>& sources, const Array<float, Taps>& taps) {
#pragma unroll
    for (int source = 0; source < M; ++source) {
      each_target<N>(source, [&](int target, int tap) { add_product(sums[target], taps[tap], sources[source]); });
    }
  }
};

// Filters along both axes at once. row_at(i) gives row i of the source.
template <class Y, class X, int Height, int Width, class RowAt>
DEVICE void add_filtered(Patch<Height, Width>& sums, const Patch<Y::kTaps, X::kTaps>& taps, RowAt row_at) {
  constexpr int kRows = Y::reach(Height);
  UNROLLED(i, kRows) {
    const auto row = row_at(i);
    Y::template each_target<Height>(i, [&](int target, int tap) { X::add(sums[target], row, taps[tap]); });
  }
}

// Filters down the columns only.
template <class Y, int Height, int Width, class RowAt>
DEVICE void add_filtered(Patch<Height, Width>& sums, const Array<float, Y::kTaps>& taps, RowAt row_at) {
  constexpr int kRows = Y::reach(Height);
  UNROLLED(i, kRows) {
    const auto row = row_at(i);
    Y::template each_target<Height>(i, [&](int target, int tap) {
#pragma unroll
      for (int j = 0; j < Width; ++j) add_product(sums[target][j], taps[tap], row[j]);
    });
  }
}

}  // namespace accelops
