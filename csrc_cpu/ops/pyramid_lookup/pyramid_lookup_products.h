// The lookup's small matrix products, between lists of cells and of pixels. All of its time is spent here.
#pragma once

#include "lookahead.h"
#include "pyramid_lookup_patch.h"

namespace accelops::pyramid_lookup {

// The queries are transposed in words of 8 bytes. Two floats of a cell then take one broadcast, which serves two
// vectors of half the pixels each. With one float, the loads would not keep up with the multiply-adds.
using Word = double;
template <class T>
constexpr int kInWord = sizeof(Word) / sizeof(T);

// From rows of `pitch` channels, one for each lane, to `kLanes<T>` words for each word of a row.
template <class T>
void transpose_words(const T* by_pixel, Index pitch, T* by_word) {
  constexpr int kSide = kLanes<Word>;
  for (Index channel = 0; channel < pitch; channel += kLanes<T>) {
    for (int half = 0; half < kInWord<T>; ++half) {
      Vec<Word> square[kSide];
      const T* const from = by_pixel + half * kSide * pitch + channel;
      T* const to = by_word + (channel + half) * kLanes<T>;
      unroll<kSide>([&](int i) ACCELOPS_LAMBDA { square[i] = load_as<Vec<Word>>(from + i * pitch); });
      transpose<Word>(square);
      unroll<kSide>([&](int i) ACCELOPS_LAMBDA { store(to + i * kInWord<T> * kLanes<T>, square[i]); });
    }
  }
}

// Each cell's products with all pixels of a tile, whose `queries` are by word.
template <class T>
ACCELOPS_NOINLINE void multiply_together(Features<T> cells, const T* queries, Index channels, T* patch,
                                         Lookahead& lookahead) {
  constexpr int kHalves = kInWord<T>, kCells = 6;  // Twelve sums and their operands fill AVX2's registers.
  for (Index first = 0; first < cells.count; first += kCells) {
    lookahead.step();
    Vec<T> sums[kCells][kHalves] = {};
    const T *from[kCells], *ahead[kCells];
    unroll<kCells>([&](int i) ACCELOPS_LAMBDA {
      from[i] = cells[first + i].channels;
      ahead[i] = cells[first + kCells + i].channels;
    });
    const auto add = [&](Index channel, size_t bytes) ACCELOPS_LAMBDA {
      Vec<T> pixels[kHalves];
      unroll<kHalves>([&](int h) ACCELOPS_LAMBDA { pixels[h] = opaque(load(queries + (channel + h) * kLanes<T>)); });
      unroll<kCells>([&](int i) ACCELOPS_LAMBDA {
        int64_t word = 0;
        std::memcpy(&word, from[i] + channel, bytes);
        const Vec<T> words = opaque(bit_cast<Vec<T>>(word + IntVec<Word>{}));
        unroll<kHalves>([&](int h) ACCELOPS_LAMBDA { sums[i][h] += pixels[h] * words; });
      });
    };
    Index channel = 0;
    while (channel + kHalves <= channels) {
      unroll<kCells>([&](int i) ACCELOPS_LAMBDA { __builtin_prefetch(ahead[i] + channel); });
      const Index end = lesser(channel + kLine<T>, channels - kHalves + 1);
      for (; channel < end; channel += kHalves) add(channel, sizeof(Word));
    }
    if (channel < channels) add(channel, sizeof(T));
    unroll<kCells>([&](int i) ACCELOPS_LAMBDA {
      if constexpr (kHalves == 2) {
        const auto [even, odd] = unzip(sums[i][0], sums[i][1]);
        sums[i][0] = even + odd;
      }
      store(patch + cells[first + i].place, sums[i][0]);
    });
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
// the sums of `Targets` of them stay in registers. One of those `ahead` is prefetched for each target.
template <int Targets, class T>
ACCELOPS_NOINLINE void add_weighted(Features<T> targets, Features<T> sources, Features<T> ahead, Index channels,
                                    const T* patch, Lookahead& lookahead) {
  constexpr int kVectors = kRegisterBytes == 64 || Targets == 1 ? 4 : 3;
  for (Index first = 0; first < targets.count; first += Targets) {
    lookahead.step();
    T* to[Targets];
    const T *weights[Targets], *later[Targets];
    unroll<Targets>([&](int i) ACCELOPS_LAMBDA {
      to[i] = targets[first + i].channels;
      later[i] = ahead[first + i].channels;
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
      unroll<Targets * ceil_div(R::kCount * R::kWidth, kLine<T>)>(
          [&](int i) ACCELOPS_LAMBDA { __builtin_prefetch(later[i % Targets] + channel + i / Targets * kLine<T>); });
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
