// The lookup's small matrix products, between lists of cells and of pixels. All of its time is spent here.
#pragma once

#include "pyramid_lookup_patch.h"

namespace accelops::pyramid_lookup {

template <class T>
constexpr Index kLine = kCacheLine / sizeof(T);

// Each cell's products with all pixels of a tile. `queries` has a vector of those pixels for each channel.
template <class T>
ACCELOPS_NOINLINE void multiply_together(Features<T> cells, const T* queries, Index channels, T* patch) {
  constexpr int kCells = 10;  // Their sums hide the latency of two units, and their addresses fit the registers.
  for (Index first = 0; first < cells.count; first += kCells) {
    Vec<T> sums[kCells] = {};
    const T* from[kCells];
    unroll<kCells>([&](int i) ACCELOPS_LAMBDA { from[i] = cells[first + i].channels; });
    const auto add = [&](Index channel) ACCELOPS_LAMBDA {
      const Vec<T> pixels = opaque(load(queries + channel * kLanes<T>));
      unroll<kCells>([&](int i) ACCELOPS_LAMBDA { sums[i] += pixels * from[i][channel]; });
    };
    for (Index channel = 0; channel < channels; ++channel) add(channel);
    unroll<kCells>([&](int i) ACCELOPS_LAMBDA { store(patch + cells[first + i].place, sums[i]); });
  }
}

// Each cell's product with one pixel. The lanes hold channels.
template <class T>
ACCELOPS_NOINLINE void multiply_alone(Features<T> cells, Feature<T> pixel, Index channels, T* patch) {
  for (Index first = 0; first < cells.count; first += 4) {
    Vec<T> sums[4] = {};
    const T* from[4];
    unroll<4>([&](int i) ACCELOPS_LAMBDA { from[i] = cells[first + i].channels; });
    Index channel = 0;
    for (; channel + kLanes<T> <= channels; channel += kLanes<T>) {
      const Vec<T> query = load(pixel.channels + channel);
      unroll<4>([&](int i) ACCELOPS_LAMBDA { sums[i] += query * load(from[i] + channel); });
    }
    T totals[4] = {};
    add_totals<T, kLanes<T>>(totals, sums);
    for (; channel < channels; ++channel) {
      unroll<4>([&](int i) ACCELOPS_LAMBDA { totals[i] += pixel.channels[channel] * from[i][channel]; });
    }
    unroll<4>([&](int i) ACCELOPS_LAMBDA { patch[cells[first + i].place + pixel.place] = totals[i]; });
  }
}

template <class T, int Lanes, int Count>
struct Run {  // of channels
  using Vector = Vec<T, Lanes>;
  static constexpr int kWidth = Lanes, kCount = Count;
};

// Adds to each of the `targets` all the `sources`, each times their element of the patch. The lanes hold channels, and
// the sums of `Targets` of them stay in registers.
template <int Targets, class T>
ACCELOPS_NOINLINE void add_weighted(Features<T> targets, Features<T> sources, Index channels, const T* patch) {
  constexpr int kVectors = kRegisterBytes == 64 || Targets == 1 ? 4 : 3;
  for (Index first = 0; first < targets.count; first += Targets) {
    T* to[Targets];
    const T* weights[Targets];
    unroll<Targets>([&](int i) ACCELOPS_LAMBDA {
      to[i] = targets[first + i].channels;
      weights[i] = patch + targets[first + i].place;
    });
    each_width<Run, T, kVectors>(channels, [&](auto run, Index channel) ACCELOPS_LAMBDA {
      using R = decltype(run);
      using V = typename R::Vector;
      V sums[Targets][R::kCount];
      const auto each_sum = [&](auto body) ACCELOPS_LAMBDA {
        unroll<Targets>([&](int i) ACCELOPS_LAMBDA {
          unroll<R::kCount>([&](int k) ACCELOPS_LAMBDA { body(sums[i][k], to[i] + channel + k * R::kWidth); });
        });
      };
      each_sum([](V& sum, T* place) ACCELOPS_LAMBDA { sum = load_as<V>(place); });
      const Feature<T>* source = sources.first;
      do {
        V terms[R::kCount];
        const T* const from = source->channels + channel;
        unroll<R::kCount>([&](int k) ACCELOPS_LAMBDA { terms[k] = opaque(load_as<V>(from + k * R::kWidth)); });
        unroll<Targets>([&](int i) ACCELOPS_LAMBDA {
          const T weight = weights[i][source->place];
          unroll<R::kCount>([&](int k) ACCELOPS_LAMBDA { sums[i][k] += terms[k] * weight; });
        });
      } while (++source != sources.first + sources.count);
      each_sum([](V& sum, T* place) ACCELOPS_LAMBDA { store(place, sum); });
    });
  }
}

}  // namespace accelops::pyramid_lookup
