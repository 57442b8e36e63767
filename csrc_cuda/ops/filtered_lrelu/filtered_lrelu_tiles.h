// filtered_lrelu with the filters of StyleGAN3, which is bound by arithmetic. A block has a tile of the target, and a
// row of shared memory for each fine row that the tile reads. It takes three steps:
//
// 1. Lanes have columns of the source, which they upsample from global memory into the rows.
// 2. Each thread walks along one row, 16 fine pixels at a time. It upsamples them, activates them and downsamples them
//    in its registers, and puts the results back into its row, behind what it has yet to read.
// 3. Lanes have columns of the target, which they downsample from the rows into global memory.
//
// A radial filter has two axes, and is applied whole by the later of its two steps. The earlier one only copies.
#pragma once

#include "filtered_lrelu.h"
#include "plane_tiles.h"

namespace accelops::filtered_lrelu {

constexpr int kLobes = 6;       // StyleGAN3's filters have so many taps for each step of their factor
constexpr int kFineRows = 128;  // of a tile, with a thread for each
constexpr int kStep = 16;       // fine pixels, which are whole spans of the source and of the target for every factor
constexpr int kUpRun = 32;      // rows that a lane makes at a time in the first step

using Step = Array<float, kStep>;

// The activation of a step, whose signs are two groups in a word. Few steps have a pixel near the clamp, and the others
// need not test for it one by one.
class StepActivation {
 public:
  // With given signs, the caller applies the gain.
  StepActivation(double slope, double gain, std::optional<double> clamp)
      : leaky_(slope, gain, clamp),
        gain_(float(gain)),
        negative_gain_(float(slope * gain)),
        calm_(float(0.999 * lesser(clamp.value_or(kLargest), kLargest) / greater(gain * greater(slope, 1), 1))),
        flat_bits_(slope ? 0xff00ff00 : 0xffffffff) {}

  DEVICE unsigned apply(Step& fine) const {
    float largest = 0;
    UNROLLED(i, kStep) largest = fmaxf(largest, fabsf(fine[i]));
    SignBits bits{};
    if (largest < calm_) {
      UNROLLED(i, kStep) {
        const bool negative = fine[i] <= 0;
        bits.add(bit_of(i), {negative, false});
        fine[i] *= negative ? negative_gain_ : gain_;
      }
    } else {
      UNROLLED(i, kStep) fine[i] = activated(leaky_, false, fine[i], bits, bit_of(i));
    }
    return bits.word;
  }

  DEVICE void apply_derivative(Step& fine, SignBits bits) const {
    UNROLLED(i, kStep) {
      if (bits[bit_of(i)].negative) fine[i] *= negative_gain_;
    }
    if (const SignBits flat{bits.word & flat_bits_}; flat.word) {
      UNROLLED(i, kStep) {
        if (flat[bit_of(i)].negative || flat[bit_of(i)].clamped) fine[i] = 0;
      }
    }
  }

 private:
  static constexpr double kLargest = std::numeric_limits<float>::max();
  static DEVICE int bit_of(int pixel) { return pixel + pixel / kSignGroup * kSignGroup; }

  Leaky<float> leaky_;
  float gain_, negative_gain_;
  float calm_;          // No smaller pixel is clamped or infinite.
  unsigned flat_bits_;  // Those that make the derivative 0.
};

// Where everything lies in shared memory, in words, for rows of so many steps.
template <int Up, bool RadialUp, int Down, bool RadialDown>
struct TileLayout {
  static constexpr int kUpTaps = kLobes * Up, kDownTaps = kLobes * Down;
  static constexpr int kRead = kStep / Up, kWritten = RadialDown ? kStep : kStep / Down;  // by a step
  static constexpr int kSourceRows = RadialUp ? kFineRows / Up + kLobes - 1 : 0;
  static constexpr int kDownRun = RadialDown ? 7 : Down == 2 ? 15 : 13;  // rows that a lane makes in the last step

  int steps;

  constexpr int source_width() const { return int(round_up(steps * kRead + kLobes, kSpan<float>)); }
  constexpr int source_pitch() const { return odd_pitch(source_width()); }
  constexpr int source_in_row() const { return greater(kWritten - kRead, 0) * (steps - 1); }
  constexpr int pitch() const {
    return odd_pitch(greater(RadialUp ? 0 : source_in_row() + source_width(), steps * kWritten));
  }
  constexpr int sign_pitch() const { return (steps + 1) | 1; }

  constexpr int down_taps() const { return RadialUp ? kUpTaps * kUpTaps : kUpTaps; }
  constexpr int rows() const { return down_taps() + (RadialDown ? kDownTaps * kDownTaps : kDownTaps); }
  constexpr int signs() const { return rows() + kFineRows * pitch(); }
  constexpr int source() const { return signs() + kFineRows * sign_pitch(); }
  constexpr int bytes() const { return (source() + kSourceRows * source_pitch()) * sizeof(float); }

  // Beyond 9 steps, fewer blocks would share a multiprocessor for little less halo.
  static constexpr TileLayout widest() {
    TileLayout layout{9};
    while (layout.bytes() > hardware::kTileBytes) --layout.steps;
    return layout;
  }
};

template <int Up, bool RadialUp, int Down, bool RadialDown>
struct FusedTiles {
  using Layout = TileLayout<Up, RadialUp, Down, RadialDown>;
  static constexpr int kUpTaps = Layout::kUpTaps, kDownTaps = Layout::kDownTaps, kDownRun = Layout::kDownRun;
  static constexpr int kRead = Layout::kRead, kWritten = Layout::kWritten;
  static constexpr int kSteps = Layout::widest().steps, kBytes = Layout::widest().bytes();
  static constexpr int kPitch = Layout::widest().pitch(), kSourceInRow = Layout::widest().source_in_row();
  static constexpr int kSourcePitch = Layout::widest().source_pitch(), kSignPitch = Layout::widest().sign_pitch();
  static constexpr int kDownTapsAt = Layout::widest().down_taps(), kRowsAt = Layout::widest().rows();
  static constexpr int kSignsAt = Layout::widest().signs(), kSourceAt = Layout::widest().source();
  static constexpr int kThreads = kFineRows, kBlocks = RadialUp ? 3 : 4;

  using Downsampling = Polyphase<kDownTaps, 1, Down>;
  static constexpr int kLag = kLobes - 1;  // A step ends the sums of target pixels that began so many before it.
  static constexpr int kFitting = (kFineRows - (Up - 1) - kDownTaps) / Down + 1;
  static constexpr int kHeight = RadialDown ? kFitting / kDownRun * kDownRun : kFitting;
  static constexpr int kMostWidth = (kSteps * kStep - kDownTaps) / Down + 1;

  Tensors<float> tensors;
  Filter<float> up_filter, down_filter;
  float gain;  // of the upsampling
  StepActivation activation;
  Point source_size, target_size;
  Point up_padding, down_padding;
  Tiling tiling;

  // A block that writes signs must begin at a group of them. Lanes have pairs of columns for a radial filter.
  static int width(bool writes_signs) {
    const int multiple = writes_signs || RadialDown ? kSignGroup / Down : 1;
    return kMostWidth / multiple * multiple;
  }

  // The part of the fine map that a tile reads.
  struct Window {
    Point corner, size;
    Point source;  // the first pixel that it reads in turn
    int phase;     // the tap at which its first column meets that
    int lead;      // rows of shared memory before its first, with which each run of `Up` rows reads the same sources

    DEVICE int rows() const { return lead + size.y; }
    DEVICE int steps() const { return unsigned(size.x + kStep - 1) / kStep; }
    DEVICE int source_columns() const { return unsigned(size.x + kUpTaps - 2 - phase) / Up + 1; }
  };

  static DEVICE float* up_taps() { return shared<float>(); }
  static DEVICE float* down_taps() { return shared<float>() + kDownTapsAt; }
  static DEVICE float* row(int y) { return shared<float>() + kRowsAt + y * kPitch; }
  static DEVICE unsigned* sign_words(int y) { return shared<unsigned>() + kSignsAt + y * kSignPitch; }
  static DEVICE unsigned short* sign_groups(int y) { return reinterpret_cast<unsigned short*>(sign_words(y)); }
  static DEVICE float* source_row(int y) { return shared<float>() + kSourceAt + y * kSourcePitch; }

  DEVICE void operator()(Index task) const {
    const Tile tile = tiling[task];
    const Window window = window_of(tile);
    const float bias = tensors.bias_of(tile.plane);
    stage_taps(up_filter, RadialUp ? gain : 1, up_taps());
    stage_taps(down_filter, 1, down_taps());
    if (tensors.signs.given) reread(*this).stage_signs(tile.plane, window);
    reread(*this).upsample_columns(tile.plane, window, bias);
    __syncthreads();
    if (int(threadIdx.x) < window.rows()) reread(*this).walk_row(window);
    __syncthreads();
    if (tensors.signs.are_written()) reread(*this).store_signs(tile, window);
    const float total = reread(*this).downsample_columns(tile, window.lead);
    reread(*this).tensors.bias_sums.add(tile.plane, task, total);
  }

  DEVICE Window window_of(const Tile& tile) const {
    const Point corner{tile.corner.y * Down - down_padding.y, tile.corner.x * Down - down_padding.x};
    const Point start{corner.y - up_padding.y, corner.x - up_padding.x};
    const Point phase{-start.y & (Up - 1), -start.x & (Up - 1)};
    return {.corner = corner,
            .size = {Downsampling::reach(tile.size.y), Downsampling::reach(tile.size.x)},
            .source = {(start.y + phase.y) / Up, (start.x + phase.x) / Up},
            .phase = phase.x,
            .lead = Up - 1 - phase.y};
  }

  // Outside the fine map the pixels are zeros, so any signs will do.
  DEVICE void stage_signs(Index plane, const Window& window) const {
    constexpr int kRun = 16;
    const Point size{int(tensors.signs.height), int(tensors.signs.pitch)};
    each_run(unsigned(window.rows() + kRun - 1) / kRun, 2 * window.steps() + 1, [&](int run, int column) {
      const Point top{window.corner.y - window.lead + run * kRun, (window.corner.x >> 3) + column};
      const auto groups = load_nearest<kRun>(tensors.signs.row(plane, 0).groups, size, top);
      unsigned short* const first = sign_groups(run * kRun) + column;
      UNROLLED(i, kRun) first[i * 2 * kSignPitch] = groups[i];
    });
  }

  DEVICE void upsample_columns(Index plane, const Window& window, float bias) const {
    using Upsampling = Polyphase<kUpTaps, Up, 1, Up - 1>;
    if constexpr (RadialUp) {
      const Point size{Upsampling::reach(window.rows()), window.source_columns()};
      stage_columns<kSourcePitch>(tensors.source, plane, source_size, window.source, size, bias, source_row(0));
    } else {
      __syncthreads();  // The taps are there.
      auto taps = load_tile<kUpTaps>(up_taps());
      UNROLLED(i, kUpTaps) taps[i] *= gain;
      each_run(unsigned(window.rows() + kUpRun - 1) / kUpRun, window.source_columns(), [&](int run, int x) {
        const Point top{window.source.y + run * (kUpRun / Up), window.source.x + x};
        const auto column = load_column<Upsampling::reach(kUpRun)>(tensors.source, plane, source_size, top, bias);
        Patch<kUpRun, 1> sums{};
        add_filtered<Upsampling>(sums, taps, [&](int i) { return column[i]; });
        UNROLLED(i, kUpRun) row(run * kUpRun + i)[kSourceInRow + x] = sums[i][0];
      });
    }
  }

  // A fine row meets every other row of a radial filter. Its thread keeps them all, or else loads them in parts.
  static constexpr int kUpRows = RadialUp ? hardware::kRadialRows : 1, kParts = RadialUp ? kLobes / kUpRows : 1;
  using RowTaps = Patch<kUpRows, kUpTaps>;

  static DEVICE RowTaps row_taps(int part) {
    const int first = RadialUp ? ~threadIdx.x % Up + part * kUpRows * Up : 0;
    return load_taps<kUpRows, kUpTaps>(up_taps() + first * kUpTaps, Up * kUpTaps);
  }

  template <int Phase = 0>
  static DEVICE Step upsampled(const float* source, const RowTaps& kept, int phase) {
    if constexpr (Phase + 1 < Up) {
      if (phase != Phase) return upsampled<Phase + 1>(source, kept, phase);
    }
    using X = Polyphase<kUpTaps, Up, 1, Phase>;
    Patch<1, kStep> fine{};
#pragma unroll 1
    for (int part = 0; part < kParts; ++part) {
      const auto row_at = [&](int i) {
        return load_line<X::reach(kStep)>(source + (part * kUpRows + i) * kSourcePitch);
      };
      if constexpr (kParts == 1) {
        add_filtered<Polyphase<kUpRows>, X>(fine, kept, row_at);
      } else {
        add_filtered<Polyphase<kUpRows>, X>(fine, row_taps(part), row_at);
      }
    }
    return fine[0];
  }

  // A step's signs begin `shift` pixels into the first of three groups.
  static DEVICE SignBits shifted(const unsigned* words, int shift) {
    const unsigned low = words[0], high = words[1];
    return {__byte_perm(__byte_perm(low, high, 0x6420) >> shift, __byte_perm(low, high, 0x7531) >> shift, 0x5140)};
  }

  DEVICE void walk_row(const Window& window) const {
    const unsigned y = threadIdx.x;
    const float* source = RadialUp ? source_row(y / Up) : row(y) + kSourceInRow;
    const RowTaps taps = row_taps(0);
    [[maybe_unused]] const auto down = load_tile<kDownTaps>(down_taps());
    [[maybe_unused]] Array<float, kLag + kStep / Down> sums{};
#pragma unroll 1
    for (int step = 0; step < window.steps(); ++step) {
      Step fine = upsampled(source + step * kRead, taps, window.phase);
      if (tensors.signs.given) {
        activation.apply_derivative(fine, shifted(sign_words(y) + step, window.corner.x & (kSignGroup - 1)));
      } else {
        sign_words(y)[step] = activation.apply(fine);
      }
      Array<float, kWritten> results;
      if constexpr (RadialDown) {
        results = fine;
      } else {
        Polyphase<kDownTaps, 1, Down, kLag * Down>::add(sums, fine, down);
        UNROLLED(i, kWritten) results[i] = sums[i];
        UNROLLED(i, kLag + kWritten) sums[i] = i < kLag ? sums[i + kWritten] : 0;
      }
      store_tile(row(y) + step * kWritten, results);
    }
  }

  // A tile writes the signs up to where the next one's begin. Only forward writes any, and it has no `down_padding`.
  DEVICE void store_signs(const Tile& tile, const Window& window) const {
    constexpr int kRun = 8;
    const bool lowest = tile.corner.y + tile.size.y == target_size.y;
    const bool last = tile.corner.x + tile.size.x == target_size.x;
    const int rows = lowest ? window.size.y : tile.size.y * Down, columns = last ? window.size.x : tile.size.x * Down;
    const int pitch = int(tensors.signs.pitch);
    const unsigned runs = unsigned(rows + kRun - 1) / kRun;
    const unsigned groups = unsigned(columns + kSignGroup - 1) / kSignGroup;
    each_run(runs, groups, [&](int run, int group) {
      const unsigned in_row = 0x101 * bits_within<kSignGroup>(group * kSignGroup, columns);
      unsigned short* cursor =
          tensors.signs.row(tile.plane, window.corner.y + run * kRun).groups + (window.corner.x >> 3) + group;
      const unsigned short* const first = sign_groups(window.lead + run * kRun) + group;
      UNROLLED(i, kRun) {
        const unsigned short bits = first[i * 2 * kSignPitch] & in_row;
        if (i < rows - run * kRun) write_global(cursor, bits);
        cursor += pitch;
      }
    });
  }

  // It returns the sum of this thread's pixels. A last run may read rows past the tile's, for pixels that it drops.
  DEVICE float downsample_columns(const Tile& tile, int lead) const {
    constexpr int kColumns = RadialDown ? 2 : 1;
    float total = 0;
    const unsigned runs = unsigned(tile.size.y + kDownRun - 1) / kDownRun;
    each_run(runs, unsigned(tile.size.x + kColumns - 1) / kColumns, [&](int run, int column) {
      const Point own{run * kDownRun, column * kColumns}, size{tile.size.y - own.y, tile.size.x - own.x};
      const auto sums = downsampled<kColumns>(row(lead + own.y * Down), own.x);
      const Index corner = (Index(tile.plane) * target_size.y + tile.corner.y + own.y) * target_size.x + tile.corner.x;
      if (tensors.target.data) store_narrow(tensors.target, corner + own.x, target_size.x, sums, size);
      if (!tensors.bias_sums.partials) return;
      UNROLLED(i, kDownRun)
        UNROLLED(j, kColumns) {
          if (i < afresh(size.y) && j < size.x) total += sums[i][j];
        }
    });
    return total;
  }

  template <int Columns>
  static DEVICE Patch<kDownRun, Columns> downsampled(const float* top, int x) {
    Patch<kDownRun, Columns> sums{};
    if constexpr (RadialDown) {
#pragma unroll 1
      for (int half = 0; half < Down; ++half) {  // The registers hold every other row of the filter.
        const auto taps = load_taps<kLobes, kDownTaps>(down_taps() + half * kDownTaps, Down * kDownTaps);
        add_filtered<Polyphase<kLobes>, Downsampling>(sums, taps, [&](int i) {
          return load_line<Downsampling::reach(Columns)>(top + (half + i * Down) * kPitch + x * Down);
        });
      }
    } else {
      add_filtered<Downsampling>(sums, load_tile<kDownTaps>(down_taps()),
                                 [&](int i) { return Array<float, 1>{top[i * kPitch + kLag + x]}; });
    }
    return sums;
  }
};

}  // namespace accelops::filtered_lrelu
