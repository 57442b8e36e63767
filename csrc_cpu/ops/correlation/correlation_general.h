// Correlation with any window, stride and padding.
//
// A window only sums the products of single pixels, so the channels are walked along whole rows, in vectors, and the
// window is applied once to the result (output) or once to the incoming gradient (gradients). A task owns a piece of
// one row: for a few displacements of the output, or a few channels of a gradient.
#pragma once

#include "correlation.h"

namespace accelops::correlation {

constexpr Index kPiece = 256;  // columns of a map in one pass
constexpr Index kDepth = 32;   // channels or displacements in one pass: 32 KB of float

// The outputs whose window has its tap `tap` in `pixels`.
inline Range outputs_reading(const PatchAxis& axis, Index tap, Range pixels) {
  return steps_within(pixels.size(), axis.pixel(0, tap) - pixels.begin, axis.stride, axis.outputs);
}

// Calls body(output, pixel) for each tap of the windows of `outputs` that falls in `pixels`.
template <class F>
ACCELOPS_INLINE void each_tap(const PatchAxis& axis, Range outputs, Range pixels, F body) {
  const Index spread = (outputs.size() - 1) * axis.stride, last = axis.pixel(outputs.end - 1, 0);
  const Range taps = steps_within(pixels.size() + spread, last - pixels.begin, axis.dilation, axis.kernel);
  for (Index tap = taps.begin; tap < taps.end; ++tap) {
    const Range reading = outputs_reading(axis, tap, pixels);
    const Index end = std::min(reading.end, outputs.end);
    for (Index output = std::max(reading.begin, outputs.begin); output < end; ++output) {
      body(output, axis.pixel(output, tap));
    }
  }
}

// The outputs whose windows span some of `pixels`.
inline Range outputs_spanning(const PatchAxis& axis, Range pixels) {
  return outputs_reading(axis, axis.kernel - 1, {pixels.begin, pixels.end + axis.span()});
}

template <class T>
class General {
 public:
  explicit General(const Problem& problem)
      : problem_(problem),
        y_(problem.y),
        x_(problem.x),
        pitch_(pitch_for<T>(std::min(kPiece, std::max(x_.size, x_.outputs)))),
        fixed_(kDepth * pitch_),
        displaced_(kDepth * pitch_),
        sums_(kDepth * pitch_),
        line_(pitch_),
        covered_(pitch_) {}

  static Index tasks(const Problem& problem) {
    const PatchAxis &y = problem.y, &x = problem.x;
    return problem.role == Role::kOutput
               ? problem.batch * y.patch * y.outputs * ceil_div(x.patch, kDepth) * ceil_div(x.outputs, kPiece)
               : problem.batch * y.size * ceil_div(problem.channels, kDepth) * ceil_div(x.size, kPiece);
  }

  void operator()(Index task) {
    std::fill_n(&sums_[0], kDepth * pitch_, 0);
    if (problem_.role == Role::kOutput) return output(task);
    gradient(task);
  }

 private:
  void output(Index task) {
    const Range outputs = next_piece(task, x_.outputs, kPiece);
    const Range qs = next_piece(task, x_.patch, kDepth);
    const Index p = peel(task, y_.patch);
    const Index ho = peel(task, y_.outputs);
    const Index n = task;
    const Range read{std::max<Index>(x_.pixel(outputs.begin, 0), 0),
                     std::min(x_.pixel(outputs.end - 1, x_.kernel - 1) + 1, x_.size)};
    each_tap(y_, {ho, ho + 1}, y_.staying({0, y_.size}, p), [&](Index, Index row) {
      each_piece(read, kPiece, [&](Range columns) {
        each_piece({0, problem_.channels}, kDepth, [&](Range channels) {
          problem_.fixed.read(map_tile(problem_.fixed, n, channels, row, columns), &fixed_[0], pitch_);
          for (Index q = qs.begin; q < qs.end; ++q) {
            const Range inside = x_.staying(columns, q);
            if (!inside.size()) continue;
            read_displaced(n, channels, row + y_.shift(p), moved(inside, x_.shift(q)));
            multiply_rows(fixed_ + (inside.begin - columns.begin), channels.size(), inside.size());
            T* sums = sums_ + (q - qs.begin) * pitch_;
            each_tap(x_, outputs, inside,
                     [&](Index wo, Index x) { sums[wo - outputs.begin] += line_[x - inside.begin]; });
          }
        });
      });
    });
    problem_.volume.write(problem_.volume_tile(n, p, qs, ho, outputs), &sums_[0], pitch_);
  }

  void gradient(Index task) {
    const Range columns = next_piece(task, x_.size, kPiece);
    const Range channels = next_piece(task, problem_.channels, kDepth);
    const Index row = peel(task, y_.size);
    const Index n = task;
    const Range ps = y_.reaching({row, row + 1}), qs = x_.reaching(columns);
    for (Index p = ps.begin; p < ps.end; ++p) {
      for (Index q = qs.begin; q < qs.end; ++q) {
        const Range inside = x_.staying(columns, q), displaced = moved(inside, x_.shift(q));
        const bool flipped = problem_.flipped();
        if (!spread(n, p, q, flipped ? row + y_.shift(p) : row, flipped ? displaced : inside)) continue;
        read_displaced(n, channels, row + y_.shift(p), displaced);
        add_rows(sums_ + (inside.begin - columns.begin), channels.size(), inside.size());
      }
    }
    problem_.fixed.write(map_tile(problem_.fixed, n, channels, row, columns), &sums_[0], pitch_);
  }

  void read_displaced(Index n, Range channels, Index row, Range columns) {
    problem_.displaced.read(map_tile(problem_.displaced, n, channels, row, columns), &displaced_[0], pitch_);
  }

  // line = the sum over channels of fixed * displaced.
  void multiply_rows(const T* __restrict fixed, Index channels, Index count) {
    T* __restrict line = line_;
    const T* __restrict displaced = displaced_;
    std::fill_n(line, count, 0);
    for (Index c = 0; c < channels; ++c) {
      for (Index x = 0; x < count; ++x) line[x] += fixed[x] * displaced[x];
      fixed += pitch_;
      displaced += pitch_;
    }
  }

  // sums += line * displaced. A NaN in a pixel that no window covers must not get in.
  void add_rows(T* __restrict sums, Index channels, Index count) {
    const T* __restrict line = line_;
    const T* __restrict displaced = displaced_;
    const Int<T>* __restrict covered = covered_;
    for (Index c = 0; c < channels; ++c) {
      for (Index x = 0; x < count; ++x) sums[x] += line[x] * keep(covered[x], displaced[x]);
      sums += pitch_;
      displaced += pitch_;
    }
  }

  // line = for each of these pixels of input1, the gradients of the outputs whose windows cover it. False if none does.
  bool spread(Index n, Index p, Index q, Index row, Range columns) {
    std::fill_n(&line_[0], columns.size(), 0);
    std::fill_n(&covered_[0], columns.size(), 0);
    bool any = false;
    each_tap(y_, outputs_spanning(y_, {row, row + 1}), {row, row + 1}, [&](Index ho, Index) {
      each_piece(outputs_spanning(x_, columns), pitch_, [&](Range outputs) {
        problem_.volume.read(problem_.volume_tile(n, p, {q, q + 1}, ho, outputs), &fixed_[0], pitch_);
        each_tap(x_, outputs, columns, [&](Index wo, Index x) {
          line_[x - columns.begin] += fixed_[wo - outputs.begin];
          covered_[x - columns.begin] = -1;
          any = true;
        });
      });
    });
    return any;
  }

  const Problem& problem_;
  const PatchAxis y_, x_;
  const Index pitch_;
  Buffer<T> fixed_, displaced_, sums_, line_;
  Buffer<Int<T>> covered_;
};

}  // namespace accelops::correlation
