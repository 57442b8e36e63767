// The one sum behind a depthwise convolution and its gradients, on maps that have a vector of channels at each pixel:
//
//   target[y][x] = bias + sum over i, j of taps[i][j] * source[y * target_step + i * term_step][x and j likewise]
//
// A *strip* of one row of the target stays in registers. The window's columns are cut into *runs*, whose taps lie as
// far apart in the source as the strip's pixels do. A run's taps stay in registers too, so each pixel of the source is
// loaded and widened once for all of them. Pixels in the padding are skipped, so a map can be read where it lies.
#pragma once

#include <numeric>

#include "ahead.h"
#include "registers.h"
#include "streaming.h"

namespace accelops::stencil {

// A strip, a run and one pixel fill the registers.
constexpr int kStrip = kRegisters == 32 ? 14 : 8;
// The weight's gradient only reads its strip, so with few registers that stays in memory.
constexpr int kGradStrip = 14;
// float64 is there to check the others, and does with less code.
template <class T>
constexpr int kRun = sizeof(T) == 4 ? 7 : 3;
// For strips of two vectors and of less than one, which would not repay more code.
constexpr int kShortRun = 3;

// One axis, in pixels and taps.
struct Line {
  Index targets, terms;
  Index first, target_step, term_step;  // in the source
  Range filled;                         // the source is zero outside this
  Index pixel, pixel_step;              // the first target's place in its map, and the way to the next
  Index tap, tap_step;                  // likewise for the terms, in the window

  // The terms of a target that are inside the source.
  Range inside(Index target) const {
    return steps_within(filled.size(), first + target * target_step - filled.begin, term_step, terms);
  }
};

// The strides are in bytes. A sheet holds one vector of channels, and the last may overlap its neighbour.
struct Map {
  uintptr_t first;
  Index row, pixel, sheet, last_sheet;

  uintptr_t at(Index v) const { return first + std::min(v * sheet, last_sheet); }
};

struct Stencil {
  Line y, x;
  Map source, target, taps, bias;  // the taps and the bias are as wide as the sums
  Index channels;                  // fewer than a vector only with `kMasks`
  bool adds;                       // to what the target holds, in place of the bias
  bool streams;                    // the target is stored past the cache
};

// Whether a strip may take two vectors of these channels at once. An odd one out is done twice.
template <class T>
bool pairs_up(Index channels) {
  const Index sheets = ceil_div(channels, kLanes<T>);
  return kMasks && sizeof(T) == 4 && (sheets % 2 == 0 || sheets > 8);
}

template <class F, int... I>
ACCELOPS_INLINE void unroll_while(F body, std::integer_sequence<int, I...>) {
  (void)(body(Constant<I>{}) && ...);
}

// Calls body(0) to body(N - 1) with constants, until one returns false.
template <int N, class F>
ACCELOPS_INLINE void unroll_while(F body) {
  unroll_while(body, std::make_integer_sequence<int, N>{});
}

// It takes a stencil's strips in turn, and keeps its tables from one stencil to the next.
template <class T>
class Walker {
 public:
  Ahead ahead{};

  // Writes the target.
  template <class Format>
  void convolve(const Stencil& stencil) {
    if constexpr (kMasks) {
      if (stencil.channels < kLanes<T>) return convolve<Format, 1, kShortRun, true>(stencil);
    }
    if constexpr (kMasks && sizeof(T) == 4) {
      if (suits_pairs(stencil)) return convolve<Format, 2, kShortRun, false>(stencil);
    }
    convolve<Format, 1, kRun<T>, false>(stencil);
  }

  // Reads the target as a gradient, and adds to the taps and to the bias.
  template <class Format>
  void correlate(const Stencil& stencil) {
    each_strip(stencil, kGradStrip, kRun<T>, [&](const Strip& strip) { correlate<Format>(stencil, strip); });
  }

 private:
  using V = Vec<T>;

  // Steps and offsets are in bytes.
  struct Strip {
    Index pixels, target, target_step, source_step, tap_step;
    Index source_down, tap_down;  // to the window's next row
  };
  struct Row {
    Index terms, tap, source, target;  // only the terms that are inside the source
  };
  struct Run {
    Index taps, tap, source;
    uint32_t inside;  // a bit for each pixel of the source that it reads
  };
  struct Second {
    Index tap, source, target;  // from a pair's first vector to its second
  };
  struct Cursor {
    uintptr_t tap, source;
    uint32_t inside;
  };

  // Two vectors fill the strip on a narrow map, and share the set-up of a stride's short runs.
  static bool suits_pairs(const Stencil& stencil) {
    const Line& x = stencil.x;
    const bool gains = x.terms <= kShortRun * x.target_step && (x.targets <= kStrip / 2 || x.target_step > 1);
    return (gains || stencil.streams) && !stencil.adds && pairs_up<T>(stencil.channels);
  }

  template <class F>
  void each_strip(const Stencil& stencil, Index width, Index longest, F body) {
    const Line &y = stencil.y, &x = stencil.x;
    // With a dilation, a strip takes targets that are some way apart. If too few are, each tap is a run of its own.
    const Index common = std::gcd(x.target_step, x.term_step);
    const bool shares = x.term_step == common || x.targets * common >= 4 * x.term_step;
    const Index apart = shares ? x.term_step / common : 1, period = shares ? x.target_step / common : x.terms;
    Strip strip{};
    strip.target_step = apart * x.pixel_step * stencil.target.pixel;
    strip.source_step = apart * x.target_step * stencil.source.pixel;
    strip.tap_step = period * x.tap_step * stencil.taps.pixel;
    strip.source_down = y.term_step * stencil.source.row;
    strip.tap_down = y.tap_step * stencil.taps.row;
    find_rows(stencil);
    for (Index phase = 0; phase < apart; ++phase) {
      for (Index target = phase; target < x.targets; target += width * apart) {
        strip.pixels = std::min(ceil_div(x.targets - target, apart), width);
        strip.target = (x.pixel + target * x.pixel_step) * stencil.target.pixel;
        find_runs(stencil, target, strip.pixels, apart, period, longest);
        body(strip);
      }
    }
  }

  ACCELOPS_NOINLINE void find_rows(const Stencil& stencil) {
    const Line& y = stencil.y;
    rows_.resize(y.targets);
    for (Index row = 0; row < y.targets; ++row) {
      const Index top = y.first + row * y.target_step;
      const Range inside = y.inside(row);
      rows_[row] = {inside.size(), (y.tap + inside.begin * y.tap_step) * stencil.taps.row,
                    (top + inside.begin * y.term_step) * stencil.source.row,
                    (y.pixel + row * y.pixel_step) * stencil.target.row};
    }
  }

  // For `pixels` targets from `target` on, which are `apart`. A run takes one term in each `period`.
  ACCELOPS_NOINLINE void find_runs(const Stencil& stencil, Index target, Index pixels, Index apart, Index period,
                                   Index longest) {
    const Line& x = stencil.x;
    runs_.clear();
    for (Index start = 0; start < std::min(period, x.terms); ++start) {
      const Index terms = ceil_div(x.terms - start, period);
      each_piece({0, terms}, even_size(terms, longest), [&](Range run) {
        const Index term = start + run.begin * period, left = x.first + target * x.target_step + term * x.term_step;
        const Range inside =
            steps_within(x.filled.size(), left - x.filled.begin, apart * x.target_step, pixels + run.size() - 1);
        if (!inside.size()) return;
        runs_.push_back({run.size(), (x.tap + term * x.tap_step) * stencil.taps.pixel, left * stencil.source.pixel,
                         (1u << inside.end) - (1u << inside.begin)});
      });
    }
  }

  // Calls body(its length as a constant, its cursor) for each run, in each of the window's rows inside the source.
  template <int Longest, class F>
  ACCELOPS_INLINE void each_run(const Strip& strip, const Row& row, uintptr_t source, uintptr_t taps, F body) const {
    if (!row.terms) return;
    for (const Run& run : runs_) {
      unroll_while<Longest>([&](auto k) ACCELOPS_LAMBDA {
        if (run.taps != k + 1) return true;
        Cursor at{taps + row.tap + run.tap, source + row.source + run.source, run.inside};
        Index left = row.terms;
        do {
          body(Constant<k + 1>{}, Cursor{at.tap, at.source, opaque(at.inside)});
          at.tap += strip.tap_down;
          at.source += strip.source_down;
        } while (--left);
        return false;
      });
    }
  }

  // Addresses are integers, since those in the padding lie outside their tensor.
  static ACCELOPS_INLINE void* place(uintptr_t address) { return reinterpret_cast<void*>(address); }
  static ACCELOPS_INLINE void advance(uintptr_t& address, Index step) { address = opaque(address + step); }

  static ACCELOPS_INLINE void add_to(void* sum, V term) { store(sum, load_as<V>(sum) + term); }

  // A strip has `Sheets` vectors of channels, and a run at most `Longest` taps.
  template <class Format, int Sheets, int Longest, bool Partial>
  void convolve(const Stencil& stencil) {
    each_strip(stencil, kStrip / Sheets, Longest,
               [&](const Strip& strip) { convolve<Format, Sheets, Longest, Partial>(stencil, strip); });
  }

  template <class Format, int Sheets, int Longest, bool Partial>
  ACCELOPS_NOINLINE void convolve(const Stencil& stencil, const Strip strip) {
    constexpr int kPixels = kStrip / Sheets;
    const Converter<Format, T, Partial> lanes(stencil.channels);
    constexpr bool kMayAdd = Sheets == 1 && std::is_same_v<Format, Plain<T>>;  // only canvases do
    const bool adds = kMayAdd && stencil.adds;
    const Index sheets = ceil_div(stencil.channels, kLanes<T>);
    for (Index v = 0; v < sheets; v += Sheets) {
      const auto to_second = [&](const Map& map) { return Index(map.at(std::min(v + 1, sheets - 1)) - map.at(v)); };
      const uintptr_t source = stencil.source.at(v), taps = stencil.taps.at(v), targets = stencil.target.at(v);
      const Second second{to_second(stencil.taps), to_second(stencil.source), to_second(stencil.target)};
      V bias[Sheets] = {};
      if (!adds)
        unroll<Sheets>([&](int s) { bias[s] = load_as<V>(place(stencil.bias.at(v) + s * to_second(stencil.bias))); });
      for (const Row& row : rows_) {
        ahead.step(Sheets * strip.pixels);
        V sums[kPixels][Sheets];
        unroll<kPixels * Sheets>([&](int i) ACCELOPS_LAMBDA { sums[i / Sheets][i % Sheets] = bias[i % Sheets]; });
        each_run<Longest>(strip, row, source, taps, [&](auto k, Cursor at) ACCELOPS_LAMBDA {
          add_to_strip<decltype(k)::value>(lanes, strip, at, second, sums);
        });
        const auto finish = [&](auto write) ACCELOPS_LAMBDA {
          uintptr_t target = targets + row.target + strip.target;
          unroll_while<kPixels>([&, pixels = opaque(strip.pixels)](int p) ACCELOPS_LAMBDA {
            unroll<Sheets>([&](int s) ACCELOPS_LAMBDA { write(place(target + s * second.target), sums[p][s]); });
            advance(target, strip.target_step);
            return p + 1 < pixels;
          });
        };
        if (kMayAdd && adds) {
          finish([&](void* to, V sum) ACCELOPS_LAMBDA { lanes.write(to, sum + lanes.read(to)); });
        } else if (Sheets == 2 && stencil.streams) {
          finish([&](void* to, V sum) ACCELOPS_LAMBDA { stream(to, lanes.narrow(sum)); });
        } else {
          finish([&](void* to, V sum) ACCELOPS_LAMBDA { lanes.write(to, sum); });
        }
      }
    }
  }

  template <int K, class Reader, int Pixels, int Sheets>
  static ACCELOPS_INLINE void add_to_strip(const Reader& lanes, const Strip& strip, Cursor at, const Second& second,
                                           V (&sums)[Pixels][Sheets]) {
    V taps[K][Sheets];
    unroll<K>([&](int j) ACCELOPS_LAMBDA {
      if (j) advance(at.tap, strip.tap_step);
      unroll<Sheets>([&](int s) ACCELOPS_LAMBDA { taps[j][s] = load_as<V>(place(at.tap + s * second.tap)); });
    });
    unroll_while<Pixels + K - 1>([&](auto q) ACCELOPS_LAMBDA {
      constexpr int Q = q, kFirst = std::max(Q - K + 1, 0), kCount = std::min(Q + 1, Pixels) - kFirst;
      if (Q) advance(at.source, strip.source_step);
      if (__builtin_expect(!(at.inside & 1u << Q), false)) return at.inside >> Q != 0;
      unroll<Sheets>([&](int s) ACCELOPS_LAMBDA {
        const V pixel = opaque(lanes.read(place(at.source + s * second.source)));
        unroll<kCount>([&](int i) ACCELOPS_LAMBDA { sums[kFirst + i][s] += taps[Q - kFirst - i][s] * pixel; });
      });
      return true;
    });
  }

  template <class Format>
  ACCELOPS_NOINLINE void correlate(const Stencil& stencil, const Strip strip) {
    const Converter<Format, T, kMasks> lanes(stencil.channels);
    for (Index v = 0; v * kLanes<T> < stencil.channels; ++v) {
      const uintptr_t source = stencil.source.at(v), taps = stencil.taps.at(v), targets = stencil.target.at(v);
      void* const bias = place(stencil.bias.at(v));
      for (const Row& row : rows_) {
        ahead.step(strip.pixels);
        V grads[kGradStrip] = {}, totals[2] = {};
        uintptr_t target = targets + row.target + strip.target;
        unroll_while<kGradStrip>([&, pixels = opaque(strip.pixels)](int p) ACCELOPS_LAMBDA {
          grads[p] = lanes.read(place(target));
          advance(target, strip.target_step);
          totals[p % 2] += grads[p];
          return p + 1 < pixels;
        });
        add_to(bias, totals[0] + totals[1]);
        const V* const factors = kRegisters == 32 ? grads : opaque(&grads[0]);
        each_run<kRun<T>>(strip, row, source, taps, [&](auto k, Cursor at) ACCELOPS_LAMBDA {
          add_to_run<decltype(k)::value>(lanes, strip, at, factors);
        });
      }
    }
  }

  // It stops at the strip's last pixel, so that a NaN in the source reaches only the taps that read it.
  template <int K, class Reader>
  static ACCELOPS_INLINE void add_to_run(const Reader& lanes, const Strip& strip, Cursor at, const V* grads) {
    V sums[K] = {}, ring[K];
    const Index pixels = opaque(strip.pixels);
    unroll_while<kGradStrip + K - 1>([&](auto q) ACCELOPS_LAMBDA {
      if (q) advance(at.source, strip.source_step);
      ring[q % K] = __builtin_expect(at.inside & 1u << q, true) ? lanes.read(place(at.source)) : V{};
      constexpr int p = q - (K - 1);
      if constexpr (p >= 0) {
        const V grad = kRegisters == 32 ? grads[p] : opaque(grads[p]);
        unroll<K>([&](int j) ACCELOPS_LAMBDA { sums[j] += grad * ring[(p + j) % K]; });
      }
      return p < 0 || p + 1 < pixels;
    });
    unroll<K>([&](int j) ACCELOPS_LAMBDA {
      add_to(place(at.tap), sums[j]);
      advance(at.tap, strip.tap_step);
    });
  }

  std::vector<Row> rows_;
  std::vector<Run> runs_;  // of the current strip
};

}  // namespace accelops::stencil
