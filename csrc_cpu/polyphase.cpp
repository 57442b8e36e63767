#include "polyphase.h"

namespace accelops::fir {
namespace {

constexpr int kRows = 8;             // of sums: enough to hide an FMA's latency, with registers left for six taps
constexpr Index kPieceColumns = 64;  // of one phase; a piece of a 12 by 12 downsampling then takes half of L1

// A grid of vectors.
template <class T>
struct Grid {
  T* first;
  Index down, across;
};

template <class T>
struct Sweep {
  typename Pass<T>::Strands strands;
  Grid<T> source, target;
  Index rows, columns;
};

template <class T, int Length, int Rows>
ACCELOPS_INLINE void add_strand(Vec<T> (&sums)[Rows], const T* source, Index down, const T* strand) {
  Vec<T> taps[Length];
  unroll<Length>([&](int k) ACCELOPS_LAMBDA { taps[k] = strand[k] - Vec<T>{}; });
  unroll<Rows + Length - 1>([&](auto row) ACCELOPS_LAMBDA {
    const Vec<T> pixels = Length > 1 ? opaque(load(source)) : load(source);
    source = opaque(source + down);
    unroll<Length>([&](auto k) ACCELOPS_LAMBDA {
      constexpr int kOutput = decltype(row)::value - decltype(k)::value;
      if constexpr (kOutput >= 0 && kOutput < Rows) sums[kOutput] += taps[k] * pixels;
    });
  });
}

// The rows from `row` on, `Rows` at a time and then fewer.
template <class T, int Length, int Rows = kRows>
ACCELOPS_INLINE void sweep_from(const Sweep<T>& sweep, Index row, Traffic& traffic) {
  const auto [offsets, taps, count] = sweep.strands;
  const Grid<T> source = sweep.source, target = sweep.target;
  for (; row + Rows <= sweep.rows; row += Rows) {
    const T* from = source.first + row * source.down;
    T* to = target.first + row * target.down;
    for (Index left = sweep.columns; left > 0; --left) {
      traffic.step(Rows * Length * count);
      Vec<T> sums[Rows] = {};
      for (Index i = 0; i < count; ++i) add_strand<T, Length>(sums, from + offsets[i], source.down, taps + i * Length);
      T* place = to;
      unroll<Rows>([&](int i) ACCELOPS_LAMBDA {
        store(place, sums[i]);
        place = opaque(place + target.down);
      });
      from += source.across;
      to += target.across;
    }
  }
  if constexpr (Rows > 1) sweep_from<T, Length, Rows / 2>(sweep, row, traffic);
}

template <class T>
ACCELOPS_NOINLINE void run_sweep(int length, const Sweep<T>& sweep, Traffic& traffic) {
  if (length == 6) return sweep_from<T, 6>(sweep, 0, traffic);
  if (length == 4) return sweep_from<T, 4>(sweep, 0, traffic);
  if (length == 2) return sweep_from<T, 2>(sweep, 0, traffic);
  sweep_from<T, 1>(sweep, 0, traffic);
}

constexpr bool has_shuffles(Index factor) { return factor == 2 || factor == 4; }

// Deals the columns of each row out to `stride` hands, which are `hands.across` apart. Other strides than 2 and 4 fill
// only as many hands as there are taps.
template <class T>
void deal(const T* source, Index pitch, Size size, Index stride, Index taps, Grid<T> hands) {
  constexpr int kN = kLanes<T>;
  for (Index row = 0; row < size.rows; ++row) {
    const T *from = source + row * pitch, *const end = from + size.columns;
    T* to = hands.first + row * hands.down;
    if (stride == 2) {
      for (; from < end; from += 2 * kN, to += kN) {
        const auto [even, odd] = unzip(load(from), load(from + kN));
        store(to, even);
        store(to + hands.across, odd);
      }
    } else if (stride == 4) {
      for (; from < end; from += 4 * kN, to += kN) {
        const auto low = unzip(load(from), load(from + kN)), high = unzip(load(from + 2 * kN), load(from + 3 * kN));
        unroll<2>([&](int i) ACCELOPS_LAMBDA {
          const auto [even, odd] = unzip(low[i], high[i]);
          store(to + i * hands.across, even);
          store(to + (i + 2) * hands.across, odd);
        });
      }
    } else {
      for (Index hand = 0; hand < std::min(stride, taps); ++hand) {
        T* place = to + hand * hands.across;
        for (Index column = hand; column < size.columns; column += stride) *place++ = from[column];
      }
    }
  }
}

// The inverse of dealing.
template <class T>
void merge(Grid<T> hands, Index period, Size size, T* target, Index pitch) {
  constexpr int kN = kLanes<T>;
  for (Index row = 0; row < size.rows; ++row) {
    const T* from = hands.first + row * hands.down;
    T *to = target + row * pitch, *const end = to + size.columns;
    const auto hand = [&](int i) ACCELOPS_LAMBDA { return load(from + i * hands.across); };
    if (period == 2) {
      for (; to < end; to += 2 * kN, from += kN) store_zipped(to, hand(0), hand(1));
    } else if (period == 4) {
      for (; to < end; to += 4 * kN, from += kN) {
        const Vec<T> a = hand(0), b = hand(1), c = hand(2), d = hand(3);
        store_zipped(to, shuffle<Zip<0>>(a, c), shuffle<Zip<0>>(b, d));
        store_zipped(to + 2 * kN, shuffle<Zip<1>>(a, c), shuffle<Zip<1>>(b, d));
      }
    } else {
      for (Index i = 0; i < std::min(period, size.columns); ++i) {
        const T* place = from + i * hands.across;
        for (Index column = i; column < size.columns; column += period) to[column] = *place++;
      }
    }
  }
}

// Row by row, as a correlation takes them, and times the gain.
template <class T>
std::vector<T> taps_of(const Resampling& resampling) {
  const Tensor& filter = resampling.filter;
  std::vector<T> taps(resampling.y.taps * resampling.x.taps, 1);
  if (filter) {
    const Index columns = filter.rank == 2 ? filter.shape[1] : 1;
    filter.read({0, filter.shape[0], filter.strides[0], columns, filter.strides[1]}, taps.data(), columns);
  }
  if (!resampling.flip_filter) std::reverse(taps.begin(), taps.end());
  for (T& tap : taps) tap = T(tap * resampling.gain);
  return taps;
}

// The longest strands that use up the taps of every phase.
int strand_length(const Axis& y) {
  Index common = 0;
  for (Index tap = 0; tap < std::min(y.taps, y.up * y.stride()); ++tap) {
    common = std::gcd(common, ceil_div(y.taps - tap, y.up * y.stride()));
  }
  return common % 6 == 0 ? 6 : common % 4 == 0 ? 4 : common % 2 == 0 ? 2 : 1;
}

}  // namespace

template <class T>
Pass<T>::Pass(const Resampling& resampling, Lanes lanes, Size most, Index source_pitch)
    : y_(resampling.y),
      x_(resampling.x),
      depth_(depth_of<T>(lanes)),
      period_{y_.period(), x_.period()},
      stride_{y_.stride(), x_.stride()},
      phases_{std::min(y_.up, y_.taps), std::min(x_.up, x_.taps)},
      deals_(lanes == Lanes::pixels && stride_.columns > 1),
      merges_(lanes == Lanes::pixels && period_.columns > 1),
      piece_{std::min<Index>(ceil_div(most.rows, period_.rows), kRows),
             even_size(ceil_div(most.columns, period_.columns * kLanes<T>), kPieceColumns / kLanes<T>) * kLanes<T>},
      hand_pitch_(round_up(std::min(piece_.columns, most.columns) + x_.taps_from(0) / stride_.columns,
                           has_shuffles(stride_.columns) ? kLanes<T> : 1)),
      dealt_pitch_(pitch_for<T>(stride_.columns * hand_pitch_)),
      dealt_(deals_ ? ((piece_.rows - 1) * stride_.rows + y_.taps_from(0)) * dealt_pitch_ + kLanes<T> : 0),
      unmerged_(merges_ ? period_.columns * piece_.pixels() : 0),
      length_(strand_length(y_)) {
  list_strands(taps_of<T>(resampling), deals_ ? dealt_pitch_ : source_pitch);
}

template <class T>
void Pass<T>::list_strands(const std::vector<T>& filter, Index pitch) {
  const Index apart = stride_.rows;
  const auto add_column = [&](Index row_tap, Index column_tap, Index offset) {
    for (Index row = 0; row < y_.taps_from(row_tap); ++row) {
      if (row / apart % length_) continue;  // an earlier strand has it
      offsets_.push_back(offset + row * pitch);
      for (Index k = 0; k < length_; ++k) {
        taps_.push_back(filter[(row_tap + (row + k * apart) * y_.up) * x_.taps + column_tap]);
      }
    }
  };
  for (Index phase = 0; phase < phases_.pixels(); ++phase) {
    const Index row_tap = phase / phases_.columns, column_tap = phase % phases_.columns;
    firsts_.push_back(offsets_.size());
    for (Index column = 0; column < x_.taps_from(column_tap); ++column) {
      const Index dealt = column % stride_.columns * hand_pitch_ + column / stride_.columns;
      add_column(row_tap, column_tap + column * x_.up, deals_ ? dealt : column * depth_);
    }
  }
  firsts_.push_back(offsets_.size());
}

template <class T>
typename Pass<T>::Strands Pass<T>::strands_from(Index row_tap, Index column_tap) const {
  if (row_tap >= phases_.rows || column_tap >= phases_.columns) return {};
  const Index* first = &firsts_[row_tap * phases_.columns + column_tap];
  return {&offsets_[*first], &taps_[*first * length_], first[1] - *first};
}

template <class T>
void Pass<T>::run(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic) {
  for (Index i = 0; i < std::min(period_.rows, ys.size()); ++i) {
    const Axis::Start row = y_.start(ys.begin + i);
    const Index rows = ceil_div(ys.size() - i, period_.rows), down = period_.rows * target.pitch;
    T* const first = target.at(ys.begin + i, xs.begin, depth_);
    if (deals_ || merges_) {
      run_in_pieces(source, row, first, down, rows, xs, traffic);
      continue;
    }
    for (Index j = 0; j < std::min(period_.columns, xs.size()); ++j) {
      const Axis::Start column = x_.start(xs.begin + j);
      const Grid<T> from{source.at(row.pixel, column.pixel, depth_), stride_.rows * source.pitch,
                         stride_.columns * kLanes<T>};
      const Grid<T> to{first + j * depth_, down, period_.columns * kLanes<T>};
      const Index columns = ceil_div((xs.size() - j) * depth_, to.across);
      run_sweep<T>(length_, {strands_from(row.tap, column.tap), from, to, rows, columns}, traffic);
    }
  }
}

// The rows of one phase, of which the first has this start.
template <class T>
void Pass<T>::run_in_pieces(const Sheet<T>& source, Axis::Start row, T* target, Index target_step, Index rows, Range xs,
                            Traffic& traffic) {
  const Grid<T> dealt{dealt_, dealt_pitch_, hand_pitch_}, unmerged{unmerged_, piece_.columns, piece_.pixels()};
  each_piece({0, rows}, piece_.rows, [&](Range band) {
    each_piece(xs, piece_.columns * period_.columns, [&](Range piece) {
      T* const corner = target + band.begin * target_step + piece.begin - xs.begin;
      for (Index j = 0; j < std::min(period_.columns, piece.size()); ++j) {
        const Axis::Start column = x_.start(piece.begin + j);
        const Strands strands = strands_from(row.tap, column.tap);
        const Index columns = merges_ ? ceil_div(piece.size() - j, period_.columns) : piece.size();
        Grid<T> from{source.at(row.pixel + band.begin * stride_.rows, column.pixel), stride_.rows * source.pitch,
                     kLanes<T>};
        if (deals_ && strands.count) {
          const Index taps = x_.taps_from(column.tap);
          const Size read{(band.size() - 1) * stride_.rows + y_.taps_from(row.tap),
                          (columns - 1) * stride_.columns + taps};
          deal(from.first, source.pitch, read, stride_.columns, taps, dealt);
          from = {dealt.first, stride_.rows * dealt.down, kLanes<T>};
        }
        const Grid<T> to = merges_ ? Grid<T>{unmerged.first + j * unmerged.across, unmerged.down, kLanes<T>}
                                   : Grid<T>{corner, target_step, kLanes<T>};
        run_sweep<T>(length_, {strands, from, to, band.size(), ceil_div(columns, kLanes<T>)}, traffic);
      }
      if (merges_) merge(unmerged, period_.columns, {band.size(), piece.size()}, corner, target_step);
    });
  });
}

template <class T>
Resampler<T>::Resampler(const Resampling& resampling, Lanes lanes, Size most, Index source_pitch)
    : y_(resampling.y),
      x_(resampling.x),
      rows_first_(y_.up >= y_.down),
      between_size_(!resampling.separable() ? most
                    : rows_first_           ? Size{y_.most_reach(most.rows), most.columns}
                                            : Size{most.rows, x_.most_reach(most.columns)}),
      between_(between_size_.rows, between_size_.columns * depth_of<T>(lanes), resampling.separable() ? 1 : 0),
      first_(!resampling.separable() ? resampling
             : rows_first_           ? resampling.horizontal()
                                     : resampling.vertical(),
             lanes, between_size_, source_pitch) {
  if (!resampling.separable()) return;
  second_.emplace(rows_first_ ? resampling.vertical() : resampling.horizontal(), lanes, most, between_.pitch);
}

template <class T>
void Resampler<T>::run(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic) {
  if (!second_) return first_.run(source, target, ys, xs, traffic);
  const Range rows = rows_first_ ? y_.reach(ys) : ys, columns = rows_first_ ? xs : x_.reach(xs);
  const Sheet<T> between{between_.sheet(0), between_.pitch, rows.begin, columns.begin};
  first_.run(source, between, rows, columns, traffic);
  second_->run(between, target, ys, xs, traffic);
}

template class Pass<float>;
template class Pass<double>;
template class Resampler<float>;
template class Resampler<double>;

}  // namespace accelops::fir
