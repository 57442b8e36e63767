// A tile's bias, and the sums for its gradient. Both have a place for each element of the tile, so that the loops over
// it know nothing of channels. They are made again only when the next tile has other channels in those places.
#pragma once

#include <numeric>

#include "launch.h"
#include "ops/bias_act/planes.h"
#include "sign_bits.h"

namespace accelops::bias_act {

constexpr Index kTile = 1024;  // The four buffers of this many floats take half of the first cache.

// Whole periods if they fit, since all tiles then have the same channels.
template <class T>
Index tile_length(const Planes& planes) {
  const Index unit = std::lcm(planes.period(), kSignRun<T>);
  return unit <= kTile ? kTile / unit * unit : kTile;
}

template <class T>
class Channels {
 public:
  // Each of `b` and `totals` is dense, or null.
  Channels(const Planes& planes, const T* b, double* totals) : planes_(planes), b_(b), totals_(totals) {
    std::fill_n(bias, round_up(std::min(kTile, planes.elements), kSignRun<T>), -T(0));  // This keeps a zero's sign.
  }

  alignas(kCacheLine) T bias[kTile + kLanes<T>];
  alignas(kCacheLine) T sums[kTile] = {};

  void move_to(Range tile) {
    Index phase = tile.begin % planes_.period();
    if (phase % planes_.size + tile.size() <= planes_.size) phase -= phase % planes_.size;
    if (phase == phase_ && tile.size() == length_) return;
    add_to_totals();
    phase_ = phase;
    length_ = tile.size();
    if (b_) spread_bias();
  }

  void add_to_totals() {
    if (!totals_) return;
    each_stretch([&](Index place, Index count, Index channel) { totals_[channel] += sum_of(sums + place, count); },
                 [&](Index place, Index count, Index channel) {
                   for (Index i = 0; i < count; ++i) totals_[channel + i] += sums[place + i];
                 });
    std::fill_n(sums, round_up(length_, kSignRun<T>), T(0));
  }

 private:
  // Calls plane(place, count, channel) for each plane in the tile. Planes of one element go to `run` instead, with as
  // many neighbouring channels as there are.
  template <class Plane, class Run>
  ACCELOPS_INLINE void each_stretch(Plane plane, Run run) const {
    const Index size = planes_.size, channels = planes_.channels, length = length_;
    Index channel = phase_ / size, left = size - phase_ % size;
    if (size == 1) {
      for (Index place = 0; place < length; place += channels - std::exchange(channel, 0)) {
        run(place, std::min(channels - channel, length - place), channel);
      }
      return;
    }
    for (Index place = 0; place < length; place += std::exchange(left, size)) {
      plane(place, std::min(left, length - place), channel);
      if (++channel == channels) channel = 0;
    }
  }

  // A plane's last vector may reach into the next plane, which then overwrites it.
  void spread_bias() {
    each_stretch(
        [&, b = b_](Index place, Index count, Index channel) {
          const Vec<T> value = b[channel] - Vec<T>{};
          for (Index i = 0; i < count; i += kLanes<T>) store(bias + place + i, value);
        },
        [&](Index place, Index count, Index channel) { std::copy_n(b_ + channel, count, bias + place); });
  }

  static ACCELOPS_INLINE T sum_of(const T* values, Index count) {
    Vec<T> lanes{};
    Index i = 0;
    for (; i + kLanes<T> <= count; i += kLanes<T>) lanes += load(values + i);
    return std::accumulate(values + i, values + count, add_lanes<kLanes<T>>(lanes)[0]);
  }

  const Planes planes_;
  const T* const b_;
  double* const totals_;
  Index phase_ = 0, length_ = 0;  // of the tile, where the phase is its first element's place in the period
};

}  // namespace accelops::bias_act
