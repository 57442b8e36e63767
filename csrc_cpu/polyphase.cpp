#include "polyphase.h"

namespace accelops::fir {
namespace {

// Deals the columns of a row out to `stride` hands, of which only the first `used` are filled.
template <class T>
void deal(const T* row, Index columns, Index stride, Index used, T* hands, Index apart) {
  if (stride == 2) {
    for (Index i = 0; 2 * i < columns; i += kLanes<T>) {
      const auto [even, odd] = unzip(load(row + 2 * i), load(row + 2 * i + kLanes<T>));
      store(hands + i, even);
      store(hands + apart + i, odd);
    }
    return;
  }
  for (Index hand = 0; hand < used; ++hand) {
    T* place = hands + hand * apart;
    for (Index column = hand; column < columns; column += stride) *place++ = row[column];
  }
}

// A form's strands must use up the taps of every phase.
template <class T>
int form_for(const Axis& y, const Axis& x, Lanes lanes, Index stream_pitch) {
  const Index apart = y.up * y.stride();
  Index common = 0;
  for (Index tap = 0; tap < std::min(y.taps, apart); ++tap) common = std::gcd(common, ceil_div(y.taps - tap, apart));
  // A block that streams two of its rows through one set of L1 runs at a third of the speed.
  const bool rows_collide = y.period() * stream_pitch * sizeof(T) % 2048 == 0;
  const auto suits = [&](const Form& form) {
    if (common % form.length) return false;
    if (form.is_column()) return true;
    if (lanes == Lanes::channels || x.up != form.up || x.down != form.down || y.taps < y.up) return false;
    if (stream_pitch && form.rows > 1 && rows_collide) return false;
    // Without a factor a column is quicker, unless this form streams and has few loads that straddle cache lines.
    if (form.up * form.down == 1 && (!stream_pitch || (form.rows == 1 && x.taps > 1))) return false;
    return x.taps % (form.width * form.up * form.down) == 0;
  };
  int form = kFormCount<T> - 1;
  while (!suits(kForms[form])) --form;
  return form;
}

// Most steps here are powers of two, and a division would slow small tiles down.
Index steps_in(Index count, Index step) {
  return step & (step - 1) ? ceil_div(count, step) : (count + step - 1) >> __builtin_ctzll(step);
}

}  // namespace

template <class T>
Pass<T>::Pass(const Resampling& resampling, Lanes lanes, Size most, Index source_pitch, Index stream_pitch)
    : y_(resampling.y),
      x_(resampling.x),
      depth_(depth_of<T>(lanes)),
      period_{y_.period(), x_.period()},
      stride_{y_.stride(), x_.stride()},
      phases_{std::min(y_.up, y_.taps), std::min(x_.up, x_.taps)},
      form_(form_for<T>(y_, x_, lanes, stream_pitch)),
      streams_(stream_pitch && !kForms[form_].is_column()),
      deals_(lanes == Lanes::pixels && kForms[form_].is_column() && stride_.columns > 1),
      scatters_(lanes == Lanes::pixels && kForms[form_].is_column() && period_.columns > 1),
      hand_pitch_(round_up(ceil_div(most.columns, period_.columns) + x_.taps_from(0) / stride_.columns,
                           stride_.columns == 2 ? kLanes<T> : 1)),
      dealt_(y_.most_reach(most.rows), std::min(stride_.columns, x_.taps_from(0) + 1) * hand_pitch_, deals_),
      unscattered_(ceil_div(most.rows, period_.rows), ceil_div(most.columns, period_.columns), scatters_),
      taps_(y_.taps * x_.taps * kLanes<T>, {}) {
  list_strands(taps_of<T>(resampling), deals_ ? dealt_.pitch : source_pitch);
}

template <class T>
void Pass<T>::list_strands(const std::vector<T>& filter, Index pitch) {
  const Form form = kForms[form_];
  T* place = taps_;
  const auto add_strand = [&](const T* corner) {
    for (Index i = 0; i < form.width * form.length; ++i) {
      const T* taps = corner + i % form.length * stride_.rows * y_.up * x_.taps + i / form.length * form.down * x_.up;
      for (Index lane = 0; lane < kLanes<T>; ++lane) *place++ = taps[lane & (form.down - 1)];
    }
  };
  for (Index phase = 0; phase < phases_.pixels(); ++phase) {
    const Index row_tap = phase / phases_.columns, column_tap = phase % phases_.columns;
    firsts_.push_back(offsets_.size());
    for (Index column = 0; column < x_.taps_from(column_tap); column += form.width * form.down) {
      const Index dealt = column % stride_.columns * hand_pitch_ + column / stride_.columns;
      for (Index row = 0; row < y_.taps_from(row_tap); ++row) {
        if (row / stride_.rows % form.length) continue;  // an earlier strand has it
        offsets_.push_back(row * pitch + (deals_ ? dealt : column * depth_));
        add_strand(&filter[(row_tap + row * y_.up) * x_.taps + column_tap + column * x_.up]);
      }
    }
  }
  firsts_.push_back(offsets_.size());
}

template <class T>
ACCELOPS_INLINE void Pass<T>::aim(Sweep<T>& sweep, int phase, const Sheet<T>& source, Axis::Start row,
                                  Axis::Start column) const {
  const Form form = kForms[form_];
  const Index* first = &firsts_[row.tap * phases_.columns + column.tap];
  sweep.phases[phase] = {source.at(row.pixel, column.pixel, depth_),
                         taps_ + *first * form.length * form.width * kLanes<T>};
  sweep.offsets = &offsets_[*first];
  sweep.strands = first[1] - *first;
}

template <class T>
void Pass<T>::run(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic) {
  if (!kForms[form_].is_column()) return run_joined(source, target, ys, xs, traffic);
  for (Index x = xs.begin; x < std::min(xs.begin + period_.columns, xs.end); ++x) {
    run_phase(source, target, ys, {x, xs.end}, traffic);
  }
}

// All the phases along a row at once.
template <class T>
void Pass<T>::run_joined(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic) const {
  const Form form = kForms[form_];
  Sweep<T> sweep;
  sweep.source_down = stride_.rows * source.pitch;
  sweep.source_across = steps_in(form.unit(), form.up) * form.down * kLanes<T>;
  sweep.target_down = period_.rows * target.pitch;
  sweep.target_across = form.unit() * kLanes<T>;
  sweep.units = steps_in(xs.size(), sweep.target_across);
  sweep.streams = streams_;
  for (Index y = ys.begin; y < std::min(ys.begin + period_.rows, ys.end); ++y) {
    for (int i = 0; i < form.up; ++i) aim(sweep, i, source, y_.start(y), x_.start(xs.begin + i));
    sweep.target = target.at(y, xs.begin);
    sweep.rows = steps_in(ys.end - y, period_.rows);
    const bool lags = form.shares_phases() && sweep.phases[1].source != sweep.phases[0].source;
    sweep.run(lags ? form_ - 1 : form_, traffic);
  }
}

// The phase that has the first of `xs`.
template <class T>
void Pass<T>::run_phase(Sheet<T> source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic) {
  const Axis::Start column = x_.start(xs.begin);
  const Index columns = steps_in(xs.size(), period_.columns);
  if (const Index taps = x_.taps_from(column.tap); deals_ && taps > 0) {
    const Range rows = y_.reach(ys);
    const Sheet<T> dealt{dealt_.sheet(0), dealt_.pitch, rows.begin, column.pixel};
    for (Index y = rows.begin; y < rows.end; ++y) {
      deal(source.at(y, column.pixel), (columns - 1) * stride_.columns + taps, stride_.columns,
           std::min(stride_.columns, taps), dealt.at(y, column.pixel), hand_pitch_);
    }
    source = dealt;
  }
  Sweep<T> sweep;
  sweep.source_down = stride_.rows * source.pitch;
  sweep.source_across = (deals_ ? 1 : stride_.columns) * kLanes<T>;
  sweep.target_down = scatters_ ? unscattered_.pitch : period_.rows * target.pitch;
  sweep.target_across = (scatters_ ? 1 : period_.columns) * kLanes<T>;
  sweep.units = ceil_div(columns * depth_, kLanes<T>);
  sweep.streams = false;
  for (Index y = ys.begin; y < std::min(ys.begin + period_.rows, ys.end); ++y) {
    sweep.target = scatters_ ? unscattered_.sheet(0) : target.at(y, xs.begin, depth_);
    sweep.rows = steps_in(ys.end - y, period_.rows);
    if (const Axis::Start row = y_.start(y); row.tap < y_.taps && column.tap < x_.taps) {
      aim(sweep, 0, source, row, column);
      sweep.run(form_, traffic);
    } else {  // no tap meets a pixel
      for (Index i = 0; i < sweep.rows * sweep.units; ++i) {
        store(sweep.target + i / sweep.units * sweep.target_down + i % sweep.units * sweep.target_across, Vec<T>{});
      }
    }
    for (Index i = 0; scatters_ && i < sweep.rows; ++i) {
      T* const row = target.at(y + i * period_.rows, xs.begin);
      for (Index j = 0; j < columns; ++j) row[j * period_.columns] = sweep.target[i * sweep.target_down + j];
    }
  }
}

template <class T>
Resampler<T>::Resampler(const Resampling& resampling, Lanes lanes, Size most, Index source_pitch, Index stream_pitch)
    : y_(resampling.y), x_(resampling.x), rows_first_(y_.up >= y_.down) {
  if (!resampling.separable) {
    last_.emplace(resampling, lanes, most, source_pitch, stream_pitch);
    return;
  }
  const Resampling vertical = resampling.vertical(), horizontal = resampling.horizontal();
  const Resampling &first = rows_first_ ? horizontal : vertical, &last = rows_first_ ? vertical : horizontal;
  const Size size = most_reach(last, most);
  between_.emplace(size.rows, size.columns * depth_of<T>(lanes), 1);
  first_.emplace(first, lanes, size, source_pitch);
  last_.emplace(last, lanes, most, between_->pitch, stream_pitch);
}

template <class T>
void Resampler<T>::run(const Sheet<T>& source, const Sheet<T>& target, Range ys, Range xs, Traffic& traffic) {
  if (!first_) return last_->run(source, target, ys, xs, traffic);
  const Range rows = rows_first_ ? y_.reach(ys) : ys, columns = rows_first_ ? xs : x_.reach(xs);
  const Sheet<T> between{between_->sheet(0), between_->pitch, rows.begin, columns.begin};
  first_->run(source, between, rows, columns, traffic);
  last_->run(between, target, ys, xs, traffic);
}

template class Pass<float>;
template class Pass<double>;
template class Resampler<float>;
template class Resampler<double>;

}  // namespace accelops::fir
