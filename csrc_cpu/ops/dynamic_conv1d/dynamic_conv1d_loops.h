// Dynamic convolution's inner loops. A head's channels are in the lanes. A few neighbouring steps stay in registers
// while the rows in their reach go by, so that each load serves all of them.
#pragma once

#include "inside.h"
#include "line_list.h"
#include "traffic.h"

namespace accelops::dynamic_conv1d {

constexpr int kSteps = 4;
constexpr int kVectors = ACCELOPS_VECTOR_BYTES == 64 ? 4 : 2;  // of each of those steps: half of the registers in all
constexpr int kLoneVectors = 8;                                // of a step on its own, to hide a multiply-add's latency

// The rows in reach of some steps. Row j is tap j - i of step i, if there is such a tap.
template <class T>
struct Reach {
  const T* row;  // the first of `rows`
  Index pitch;
  Range rows;  // those that lie in the sequence
  Index taps;
};

// Shuffles of 16 lanes that are one quick instruction each. The first takes runs of lanes from a and b in turn, out of
// the low or the high half of each quarter. The second takes the even or the odd quarters.
template <int Run, int High>
struct Interleave {
  static constexpr int lane(int i, int n) {
    return i / 4 * 4 + 2 * High + (Run == 1 ? i % 4 / 2 : i % 2) + i / Run % 2 * n;
  }
};
template <int Odd>
struct Quarters {
  static constexpr int lane(int i, int) { return (i / 4 * 2 + Odd) * 4 + i % 4; }
};
struct Across {  // transposes 4 by 4 lanes
  static constexpr int lane(int i, int) { return i % 4 * 4 + i / 4; }
};

// Lane i of each quarter of the result is that quarter's total in sums[i].
template <class V>
ACCELOPS_INLINE V add_within_quarters(const V (&sums)[4]) {
  const auto two = [](auto run, V a, V b) ACCELOPS_LAMBDA {
    return shuffle<Interleave<run, 0>>(a, b) + shuffle<Interleave<run, 1>>(a, b);
  };
  return two(Constant<2>{}, two(Constant<1>{}, sums[0], sums[1]), two(Constant<1>{}, sums[2], sums[3]));
}

// Lane 4 * i + r of the result is the total of lane i over the quarters of rows[r].
template <class V>
ACCELOPS_INLINE V add_quarters(const V (&rows)[4]) {
  const auto two = [](V a, V b) ACCELOPS_LAMBDA { return shuffle<Quarters<0>>(a, b) + shuffle<Quarters<1>>(a, b); };
  const V by_row = two(two(rows[0], rows[1]), two(rows[2], rows[3]));
  return shuffle<Across>(by_row, by_row);
}

// `Count` vectors of `Lanes` adjacent channels.
template <class T, int Lanes, int Count>
struct Channels {
  using V = Vec<T, Lanes>;

  // Step i's sums (+)= the sum over j of row j times weight[i * weight_i + j * weight_j].
  template <int Steps>
  static ACCELOPS_INLINE void weigh(Reach<T> reach, const T* weight, Index weight_i, Index weight_j, T* sums,
                                    Index sums_i, bool add, bool past_cache, LineList::Share ahead) {
    V block[Steps][Count] = {};
    Index j = reach.rows.begin;
    weight += j * weight_j;
    const auto rows_before = [&](Index end, bool all_steps) ACCELOPS_LAMBDA {
      for (; j < end; ++j) {
        ahead.step();
        V row[Count];
        unroll<Count>([&](int v) ACCELOPS_LAMBDA { row[v] = load_as<V>(reach.row + v * Lanes); });
        unroll<Steps>([&](int i) ACCELOPS_LAMBDA {
          if (!all_steps && !within(j - i, reach.taps)) return;
          const T factor = weight[i * weight_i];
          unroll<Count>([&](int v) ACCELOPS_LAMBDA { block[i][v] += factor * row[v]; });
        });
        reach.row = opaque(reach.row + reach.pitch);
        weight = opaque(weight + weight_j);
      }
    };
    if constexpr (Steps > 1) rows_before(std::min<Index>(reach.rows.end, Steps - 1), false);
    rows_before(std::min(reach.rows.end, reach.taps), true);
    if constexpr (Steps > 1) rows_before(reach.rows.end, false);
    ahead.finish();
    unroll<Steps * Count>([&](int n) ACCELOPS_LAMBDA {
      T* place = sums + n / Count * sums_i + n % Count * Lanes;
      const V sum = block[n / Count][n % Count];
      if (sizeof(V) * Count >= kCacheLine && past_cache) return stream(place, sum);
      store(place, add ? sum + load_as<V>(place) : sum);
    });
  }

  // dots[j] += `grad` times row j.
  static ACCELOPS_INLINE void dot(Reach<T> reach, const T* grad, T* dots, LineList::Share ahead) {
    V grads[Count], sums[4];
    unroll<Count>([&](int v) ACCELOPS_LAMBDA { grads[v] = opaque(load_as<V>(grad + v * Lanes)); });
    const T* row = reach.row;
    const auto four_rows = [&](T* totals, Index rows) ACCELOPS_LAMBDA {
      ahead.step();
      unroll<4>([&](int i) ACCELOPS_LAMBDA {
        sums[i] = grads[0] * load_as<V>(row);
        unroll<Count - 1>([&](int v) ACCELOPS_LAMBDA { sums[i] += grads[v + 1] * load_as<V>(row + (v + 1) * Lanes); });
        if (i + 1 < rows) row = opaque(row + reach.pitch);
      });
      add_totals<T, Lanes>(totals, sums);
    };
    Index count = reach.rows.size();
    dots += reach.rows.begin;
    for (; count >= 4; count -= 4) {
      four_rows(dots, 4);
      row += count > 4 ? reach.pitch : 0;
      dots += 4;
    }
    ahead.finish();
    if (!count) return;
    T rest[4] = {};
    four_rows(rest, count);
    unroll<3>([&](int i) ACCELOPS_LAMBDA {
      if (i < count) dots[i] += rest[i];
    });
  }

  // Step i's dots[j - i] (+)= its `grad` times row j, for four steps. Those of four rows fill a vector of 16 lanes,
  // which costs less than adding up each one's lanes on its own.
  static ACCELOPS_INLINE void dot_four(Reach<T> reach, const T* grad, Index grad_i, T* dots, Index dots_i, bool add,
                                       LineList::Share ahead) {
    if constexpr (Lanes == 16 && !Inside<T>::kTouchesOthers) {
      V grads[4][Count];
      unroll<4 * Count>([&](int n) ACCELOPS_LAMBDA {
        grads[n / Count][n % Count] = opaque(load_as<V>(grad + n / Count * grad_i + n % Count * Lanes));
      });
      for (Index j = reach.rows.begin; j < reach.rows.end; j += 4) {
        const Index left = reach.rows.end - j;
        V rows[4];
        unroll<4>([&](int r) ACCELOPS_LAMBDA {
          ahead.step();
          V sums[4];
          unroll<Count>([&](int v) ACCELOPS_LAMBDA {
            const V row = opaque(load_as<V>(reach.row + v * Lanes));
            unroll<4>([&](int i) ACCELOPS_LAMBDA { sums[i] = v ? sums[i] + grads[i][v] * row : grads[i][v] * row; });
          });
          reach.row = opaque(reach.row + (r + 1 < left ? reach.pitch : 0));
          rows[r] = opaque(add_within_quarters(sums));
        });
        const V by_step = add_quarters(rows);
        if (!add && j >= 3 && left >= 4 && j + 4 <= reach.taps) {
          unroll<4>([&](int i) ACCELOPS_LAMBDA {
            store(dots + i * dots_i + j - i,
                  Vec<T, 4>{by_step[4 * i], by_step[4 * i + 1], by_step[4 * i + 2], by_step[4 * i + 3]});
          });
          continue;
        }
        unroll<4>([&](int i) ACCELOPS_LAMBDA {
          const Range taps = Range{i - j, i - j + reach.taps}.within({0, std::min<Index>(left, 4)});
          const Inside<T> lanes = Inside<T>::of({taps.begin + 4 * i, taps.end + 4 * i});
          T* place = dots + i * dots_i + j - i - 4 * i;
          lanes.write(place, add ? by_step + lanes.read(place) : by_step);
        });
      }
      ahead.finish();
    }
  }
};

}  // namespace accelops::dynamic_conv1d
