// The one sum behind a depthwise convolution and both of its gradients, on canvases of vectors:
//
//   sums[y][x] (+)= sum over i, j of factors[i][j] * source[y * target_step + i * term_step][x and j likewise]
//
// For the output and the input's gradient the targets are pixels and the terms are taps; for the weight's gradient it
// is the other way round. Up to fourteen sums stay in registers, and each factor is loaded once for all of them.
#pragma once

#include "lookahead.h"

namespace accelops::stencil {

constexpr Index kMostSums = 14;       // with a factor and a load, AVX2's sixteen registers
constexpr Index kClippedTerms = 100;  // from this many on, leaving out those in the padding pays for the divisions

// One axis. The source is counted in pixels, and the sums and factors in elements.
struct Line {
  Index targets, terms;
  Index first, target_step, term_step;  // in the source
  Range filled;                         // the source is zero outside this
  Index sum_step, factor_step;

  // The terms that are not zero for all of these targets.
  Range live(Index target, Index count) const {
    const Index span = (count - 1) * target_step;
    return steps_within(filled.size() + span, first + target * target_step + span - filled.begin, term_step, terms);
  }
};

template <class T>
struct Stencil {
  Line y, x;
  const T* source;
  Index pitch;  // of the source
  const T* factors;
  T* sums;
  const T* start;  // a vector to which each sum is added, or null to add it to what `sums` holds
  Lookahead& lookahead;
};

// `Columns` targets from `x` on, in the rows `ys`, `Rows` at a time. `Adjacent` targets read adjacent pixels.
template <class T, int Rows, int Columns, bool Adjacent>
ACCELOPS_NOINLINE void strip(const Stencil<T>& stencil, Range ys, Index x) {
  const Line &down = stencil.y, &across = stencil.x;
  const bool clipped = down.terms * across.terms >= kClippedTerms;
  const Range js = clipped ? across.live(x, Columns) : Range{0, across.terms};
  const Index column_step = Adjacent ? kLanes<T> : across.target_step * kLanes<T>;
  const Index row_step = down.target_step * stencil.pitch, term_step = across.term_step * kLanes<T>;
  const Index left = (across.first + x * across.target_step + js.begin * across.term_step) * kLanes<T>;
  const Index factor_step = across.factor_step, sum_step = across.sum_step, terms = js.size();

  for (Index y = ys.begin; y < ys.end; y += Rows) {
    stencil.lookahead.step();
    Vec<T> sums[Rows][Columns] = {};
    const Range is = !terms ? Range{} : clipped ? down.live(y, Rows) : Range{0, down.terms};
    for (Index i = is.begin; i < is.end; ++i) {
      const T* source = stencil.source + ((down.first + i * down.term_step) * stencil.pitch + y * row_step + left);
      const T* factors = stencil.factors + (i * down.factor_step + js.begin * factor_step);
      Index remaining = terms;
      do {
        const Vec<T> factor = opaque(load(factors));
        unroll<Rows>([&](int r) ACCELOPS_LAMBDA {
          const T* pixel = opaque(source + r * row_step);
          unroll<Columns>([&](int c) ACCELOPS_LAMBDA {
            sums[r][c] += factor * load(pixel);
            pixel = Adjacent ? pixel + column_step : opaque(pixel + column_step);
          });
        });
        source += term_step;
        factors += factor_step;
      } while (--remaining);
    }
    const auto finish = [&](auto base) ACCELOPS_LAMBDA {
      unroll<Rows>([&](int r) ACCELOPS_LAMBDA {
        T* sum = stencil.sums + (y + r) * down.sum_step + x * sum_step;
        unroll<Columns>([&](int c) ACCELOPS_LAMBDA {
          store(sum, sums[r][c] + base(sum));
          sum = opaque(sum + sum_step);
        });
      });
    };
    if (stencil.start) {
      finish([start = load(stencil.start)](const T*) ACCELOPS_LAMBDA { return start; });
    } else {
      finish([](const T* sum) ACCELOPS_LAMBDA { return load(sum); });
    }
  }
}

// Narrow strips take several rows at once, to have enough sums in flight.
constexpr Index rows_for(Index columns) { return std::min<Index>(kMostSums / columns, 3); }

// The calls of `lookahead.step()` that `apply` makes for this many targets.
inline Index steps_for(Index rows, Index columns) {
  const Index strips = ceil_div(columns, kMostSums);
  return strips * ceil_div(rows, rows_for(ceil_div(columns, strips)));
}

template <class T, int Columns, bool Adjacent>
void strips(const Stencil<T>& stencil, Index x) {
  constexpr int kRows = rows_for(Columns);
  const Index rows = stencil.y.targets, together = rows - rows % kRows;
  if (together) strip<T, kRows, Columns, Adjacent>(stencil, {0, together}, x);
  if (together < rows) strip<T, 1, Columns, Adjacent>(stencil, {together, rows}, x);
}

template <class T, bool Adjacent, int... I>
constexpr auto strips_by_width(std::integer_sequence<int, I...>) {
  return std::array{&strips<T, I + 1, Adjacent>...};
}

template <class T>
void apply(const Stencil<T>& stencil) {
  constexpr auto kWidths = std::make_integer_sequence<int, kMostSums>{};
  // float64 is there to check the others, and does without a second set of instances.
  static constexpr auto kSpread = strips_by_width<T, false>(kWidths),
                        kAdjacent = strips_by_width<T, sizeof(T) == 4>(kWidths);
  const Index columns = stencil.x.targets, count = ceil_div(columns, kMostSums);
  for (Index index = 0; index < count; ++index) {
    const Range xs = count == 1 ? Range{0, columns} : piece(columns, count, index);
    (stencil.x.target_step == 1 ? kAdjacent : kSpread)[xs.size() - 1](stencil, xs.begin);
  }
}

}  // namespace accelops::stencil
