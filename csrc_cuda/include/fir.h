// Resampling by a FIR filter of any geometry, as `ops/_fir.py` defines it. `polyphase.h` has the tuned forms.
#pragma once

#include "point.h"

namespace accelops {

// The source pixels that one target pixel reads along an axis, and the tap that meets the first of them.
struct Footprint {
  Index first;
  int count, tap;
};

struct FirAxis {
  Count source, target;
  Index padding;  // before the source, in upsampled pixels
  Count up;
  Index down;
  int taps;

  // Where a target pixel's first tap lies in the upsampled source.
  ANYWHERE Index start(Index pixel) const { return pixel * down - padding; }

  DEVICE Footprint footprint(Index pixel, Range among) const {
    const Range pixels = steps_within(taps, -start(pixel), up, source).within(among);
    return {pixels.begin, int(pixels.size()), int(pixels.begin * up - start(pixel))};
  }

  DEVICE Footprint footprint(Index pixel) const { return footprint(pixel, {0, source}); }

  FirAxis transposed() const { return {target, source, taps - 1 - padding, down, up, taps}; }

  bool is(int some_taps, int some_up, int some_down) const {
    return taps == some_taps && up == some_up && down == some_down;
  }

  bool fits_tiles() const { return source * up < kMostSide && target * down < kMostSide; }
};

// A filter's taps, in the order in which they meet the pixels. A separable filter has one row, and one that is left out
// has a single 1.
template <class S>
struct Filter {
  Scalars<S> tensor;
  int count;
  bool separable, mirrored;

  Filter(const TensorArgument& f, bool mirrored)
      : tensor(scalars<S>(f)), count(int(f.elements())), separable(f.rank == 1), mirrored(mirrored) {}

  static int height(const TensorArgument& f) { return f ? int(f.shape[0]) : 1; }
  static int width(const TensorArgument& f) { return f ? int(f.shape[f.rank - 1]) : 1; }

  // `taps` is the tensor, with its dtype or without.
  template <class V>
  DEVICE S at(V taps, int i) const {
    return tensor.data ? (taps + (mirrored ? count - 1 - i : i)).load()[0] : 1;
  }

  DEVICE S operator[](int i) const { return at(tensor, i); }
};

template <class S>
struct Resampling {
  FirAxis y, x;
  Filter<S> filter;
  S gain;

  // The one that takes the target's gradient to the source's.
  Resampling transposed() const {
    Resampling other{y.transposed(), x.transposed(), filter, gain};
    other.filter.mirrored = !filter.mirrored;
    return other;
  }

  // Whether both axes have this geometry, and are short enough for tiles.
  bool is(int taps, int up, int down) const {
    return y.is(taps, up, down) && x.is(taps, up, down) && y.fits_tiles() && x.fits_tiles();
  }

  // A target pixel, from pixel_at(i, j) for row i and column j of its footprint.
  template <class PixelAt>
  DEVICE S sum(Footprint rows, Footprint columns, PixelAt pixel_at) const {
    S total = 0;
    filter.tensor.template typed<1>([&](auto taps) {
#pragma unroll 1
      for (int i = 0; i < rows.count; ++i) {
        const int row = rows.tap + i * int(y.up);
        const int first = (filter.separable ? 0 : row * x.taps) + columns.tap;
        S line = 0;
#pragma unroll 2
        for (int j = 0; j < columns.count; ++j) {
          add_product(line, filter.at(taps, first + j * int(x.up)), pixel_at(i, j));
        }
        add_product(total, filter.separable ? filter.at(taps, row) : S(1), line);
      }
    });
    return total * gain;
  }

  // The same from a plane whose pixels are `step` elements apart. The padding gets no bias.
  DEVICE S pixel(Scalars<S> plane, Index step, S bias, Index row, Index column) const {
    const Footprint rows = y.footprint(row), columns = x.footprint(column);
    S value;
    (plane + (rows.first * x.source + columns.first) * step).template typed<1>([&](auto corner) {
      value = sum(rows, columns, [&](int i, int j) { return (corner + (i * x.source + j) * step).load()[0] + bias; });
    });
    return value;
  }
};

}  // namespace accelops
