#include "sweep.h"

// These loops compile several times sooner than as many lambdas in `unroll` would.
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); ++i)

namespace accelops::fir {
namespace {

template <class V>
ACCELOPS_INLINE std::array<V, 2> zip(V even, V odd) {
  return {shuffle<Zip<0>>(even, odd), shuffle<Zip<1>>(even, odd)};
}

// `Rows` by `Units` of a sweep.
template <class T, int Which, int Rows, int Units>
class Block {
 public:
  static constexpr Form kForm = kForms[Which];
  static constexpr int kLength = kForm.length, kWidth = kForm.width, kUp = kForm.up, kDown = kForm.down,
                       kLag = kForm.lag;
  static constexpr int kOutputs = Units * kForm.unit(), kVectors = kOutputs * kDown;  // in each row

  ACCELOPS_INLINE Block() {
    UNROLLED(i, Rows * kVectors) sums_[i / kVectors][i % kVectors] = Vec<T>{};
  }

  ACCELOPS_INLINE void add_strand(const Sweep<T>& sweep, Index from, Index down, Index strand) {
    const Index first = from + sweep.offsets[strand], tap = strand * kLength * kWidth * kLanes<T>;
    const auto [source, taps] = sweep.phases[0];
    if constexpr (kForm.shares_phases()) {
      add_phases(source + first, taps + tap, sweep.phases[1].taps + tap);
    } else if constexpr (kWidth > 1) {
      add_along_row(source + first, taps + tap);
    } else {
      UNROLLED(i, kUp) add_down_column(i, sweep.phases[i].source + first, down, sweep.phases[i].taps + tap);
    }
  }

  template <bool Streams>
  ACCELOPS_INLINE void write(T* target, Index down) const {
    UNROLLED(row, Rows) {
      UNROLLED(group, kOutputs / kUp) {
        const auto outputs = joined(&sums_[row][group * kUp * kDown]);
        UNROLLED(i, kUp) {
          T* const place = target + (group * kUp + i) * kLanes<T>;
          Streams ? stream(place, outputs[i]) : store(place, outputs[i]);
        }
      }
      target = opaque(target + down);
    }
  }

 private:
  static ACCELOPS_INLINE Vec<T> held(const T* vectors, int index) { return opaque(load(vectors + index * kLanes<T>)); }

  // Each row serves every tap.
  ACCELOPS_INLINE void add_down_column(int phase, const T* source, Index down, const T* strand) {
    constexpr int kRead = Rows + kLength - 1;
    Vec<T> taps[kLength];
    UNROLLED(k, kLength) taps[k] = held(strand, k);
    UNROLLED(row, kRead) {
      source = opaque(row ? source + down : source);
      UNROLLED(i, kVectors / kUp) {
        const bool shared = kLength > 1 && row > 0 && row < kRead - 1;
        const Vec<T> pixels = shared ? held(source, i) : load(source + i * kLanes<T>);
        UNROLLED(k, kLength) {
          if (row - k >= 0 && row - k < Rows) sums_[row - k][i * kUp + phase] += taps[k] * pixels;
        }
      }
    }
  }

  // What one vector of sums reads for a tap, its neighbour reads for the tap that is `kApart` earlier.
  ACCELOPS_INLINE void add_along_row(const T* source, const T* strand) {
    constexpr int kApart = kLanes<T> / kDown, kFirsts = std::min(kApart, kWidth);
    UNROLLED(first, kFirsts) {
      const int count = (kWidth - first + kApart - 1) / kApart;
      Vec<T> taps[kWidth];
      UNROLLED(k, kWidth) {
        if (k < count) taps[k] = held(strand, first + k * kApart);
      }
      UNROLLED(i, kVectors + kWidth - 1) {
        if (i >= kVectors + count - 1) continue;
        const T* const place = source + first * kDown;
        const Vec<T> pixels = count > 1 ? held(place, i) : load(place + i * kLanes<T>);
        UNROLLED(k, kWidth) {
          if (k < count && i - k >= 0 && i - k < kVectors) sums_[0][i - k] += taps[k] * pixels;
        }
      }
    }
  }

  ACCELOPS_INLINE void add_phases(const T* source, const T* even, const T* odd) {
    UNROLLED(column, kWidth + kLag) {
      const bool has_even = column < kWidth, has_odd = column >= kLag;
      const Vec<T> even_tap = has_even ? held(even, column) : Vec<T>{};
      const Vec<T> odd_tap = has_odd ? held(odd, column - kLag) : Vec<T>{};
      UNROLLED(i, Units) {
        const Vec<T> pixels = held(source + column, i);
        if (has_even) sums_[0][2 * i] += even_tap * pixels;
        if (has_odd) sums_[0][2 * i + 1] += odd_tap * pixels;
      }
    }
  }

  static ACCELOPS_INLINE std::array<Vec<T>, kUp> joined(const Vec<T>* sums) {
    if constexpr (kUp == 4) {
      const auto even = zip(sums[0], sums[2]), odd = zip(sums[1], sums[3]);
      const auto low = zip(even[0], odd[0]), high = zip(even[1], odd[1]);
      return {low[0], low[1], high[0], high[1]};
    } else if constexpr (kUp == 2) {
      return zip(sums[0], sums[1]);
    } else if constexpr (kDown == 4) {
      return {add_pairs<1, kLanes<T>>(add_pairs<1, kLanes<T>>(sums[0], sums[1]),
                                      add_pairs<1, kLanes<T>>(sums[2], sums[3]))};
    } else if constexpr (kDown == 2) {
      return {add_pairs<1, kLanes<T>>(sums[0], sums[1])};
    } else {
      return {sums[0]};
    }
  }

  Vec<T> sums_[Rows][kVectors];
};

// From one row and unit on, in blocks of this size. Those of half the size then take what is left.
template <class T, int Which, int Rows = kForms[Which].rows,
          int Units = kSums / (Rows * kForms[Which].unit() * kForms[Which].down)>
ACCELOPS_NOINLINE void run_from(const Sweep<T>& sweep, Index row, Index unit, Traffic& traffic) {
  using Sums = Block<T, Which, Rows, Units>;
  const Index source_down = sweep.source_down, target_down = sweep.target_down, strands = sweep.strands;
  const Index work = strands * kForms[Which].length * kForms[Which].width * Rows * Sums::kVectors;
  const Index blocks = (sweep.units - unit) / Units;
  for (; blocks && row + Rows <= sweep.rows; row += Rows) {
    Index from = row * source_down + unit * sweep.source_across;
    T* to = sweep.target + row * target_down + unit * sweep.target_across;
    for (Index left = blocks; left > 0; --left) {
      traffic.step(work);
      Sums sums;
      Index strand = 0;
      do {
        sums.add_strand(sweep, from, source_down, strand);
      } while (++strand < strands);
      if (!kForms[Which].is_column() && sweep.streams) {
        sums.template write<true>(to, target_down);
      } else {
        sums.template write<false>(to, target_down);
      }
      from += Units * sweep.source_across;
      to += Units * sweep.target_across;
    }
  }
  if constexpr (Rows > 1) {
    if (row < sweep.rows) run_from<T, Which, Rows / 2, Units>(sweep, row, 0, traffic);
  } else if constexpr (Units > 1) {
    unit += blocks * Units;
    if (unit < sweep.units) run_from<T, Which, Rows, Units / 2>(sweep, 0, unit, traffic);
  }
}

template <class T, int... Which>
constexpr auto runners(std::integer_sequence<int, Which...>) {
  return std::array{run_from<T, Which>...};
}

}  // namespace

template <class T>
void Sweep<T>::run(int form, Traffic& traffic) const {
  static constexpr auto kRunners = runners<T>(std::make_integer_sequence<int, kFormCount<T>>{});
  kRunners[form](*this, 0, 0, traffic);
}

template struct Sweep<float>;
template struct Sweep<double>;

}  // namespace accelops::fir
