// Dynamic convolution's inner loops. A head's channels are in the lanes. A few neighbouring steps stay in registers
// while the rows in their reach go by, so that each load serves all of them.
#pragma once

#include "inside.h"
#include "line_list.h"
#include "registers.h"
#include "streaming.h"

namespace accelops::dynamic_conv1d {

constexpr int kSteps = 4;
constexpr int kVectors = ACCELOPS_VECTOR_BYTES == 64 ? 4 : 2;  // Each step has this many: half of the registers in all.
// Eight sums do not hide the latency of AVX2's multiply-adds, so there a deep head takes blocks of twelve.
constexpr bool kHasDeepBlocks = ACCELOPS_VECTOR_BYTES == 32;
constexpr int kDeepSteps = 3, kDeepVectors = 4;
constexpr int kLoneVectors = 8;  // A step on its own takes this many, to hide a multiply-add's latency.

// The rows in reach of some steps. Row j is tap j - i of step i, if there is such a tap.
template <class T>
struct Reach {
  const T* row;  // the first of `rows`
  Index pitch;
  Range rows;  // those that lie in the sequence
  Index taps;
};

struct Across {  // transposes 4 by 4 lanes
  static constexpr int lane(int i, int) { return i % 4 * 4 + i / 4; }
};

// Lane 4 * i + r of the result is the total of lane i over the quarters of rows[r].
template <class V>
ACCELOPS_INLINE V add_quarters(const V (&rows)[4]) {
  const V by_row = add_pairs<4, 16>(add_pairs<4, 16>(rows[0], rows[1]), add_pairs<4, 16>(rows[2], rows[3]));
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
        if (all_steps) {
          V factors[Steps];
          unroll<Steps>([&](int i) ACCELOPS_LAMBDA { factors[i] = opaque(weight[i * weight_i] - V{}); });
          unroll<Count>([&](int v) ACCELOPS_LAMBDA {
            const V loaded = load_as<V>(reach.row + v * Lanes), row = Steps > 1 ? opaque(loaded) : loaded;
            unroll<Steps>([&](int i) ACCELOPS_LAMBDA { block[i][v] += factors[i] * row; });
          });
        } else {
          unroll<Steps>([&](int i) ACCELOPS_LAMBDA {
            if (!within(j - i, reach.taps)) return;
            const T factor = weight[i * weight_i];
            const T* row = kRegisters == 32 ? reach.row : opaque(reach.row);  // There is no room to hold it.
            unroll<Count>([&](int v) ACCELOPS_LAMBDA { block[i][v] += factor * load_as<V>(row + v * Lanes); });
          });
        }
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
    Index left = reach.rows.size();
    dots += reach.rows.begin;
    const auto whole_groups = [&](auto rows) ACCELOPS_LAMBDA {
      for (; left >= rows; left -= rows) {
        ahead.step();
        dot_rows<rows>(reach.row, reach.pitch, rows, grad, dots);
        reach.row += left > rows ? rows * reach.pitch : 0;
        dots += rows;
      }
    };
    const auto last_group = [&](auto rows) ACCELOPS_LAMBDA {
      T rest[rows] = {};
      dot_rows<rows>(reach.row, reach.pitch, left, grad, rest);
      unroll<rows - 1>([&](int i) ACCELOPS_LAMBDA {
        if (i < left) dots[i] += rest[i];
      });
      left = 0;
    };
    // A long sum's latency needs eight of them side by side.
    if constexpr (std::is_same_v<V, Vec<float, 8>> && Count > 2) {
      whole_groups(Constant<8>{});
      if (left > 4) last_group(Constant<8>{});
    }
    whole_groups(Constant<4>{});
    if (left) last_group(Constant<4>{});
    ahead.finish();
  }

  // totals[i] += `grad` times row i. The rows past `count` repeat the last.
  template <int Rows>
  static ACCELOPS_INLINE void dot_rows(const T* first, Index pitch, Index count, const T* grad, T* totals) {
    const T* rows[Rows];
    unroll<Rows>([&](int i) ACCELOPS_LAMBDA { rows[i] = i ? opaque(rows[i - 1] + (i < count ? pitch : 0)) : first; });
    V sums[Rows];
    unroll<Count>([&](int v) ACCELOPS_LAMBDA {
      const V factor = opaque(load_as<V>(opaque(grad) + v * Lanes));
      unroll<Rows>([&](int i) ACCELOPS_LAMBDA {
        const V product = factor * load_as<V>(rows[i] + v * Lanes);
        sums[i] = opaque(v ? sums[i] + product : product);
      });
    });
    if constexpr (Rows == 8) {
      store(totals, load_as<V>(totals) + add_pairs<4, 8>(add_within_fours(sums), add_within_fours(sums + 4)));
    } else {
      add_totals<T, Lanes>(totals, sums);
    }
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
          rows[r] = opaque(add_within_fours(sums));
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
