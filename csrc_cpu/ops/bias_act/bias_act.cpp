// The output is one row of elements, cut into tiles. A task owns a run of batches of tiles, and its own totals for the
// bias's gradient, which are added in order at the end.
//
// A dense input goes straight from memory through the registers to the output. Any other passes through a buffer, as
// does a last tile that ends inside a run of signs.
#include <limits>

#include "bias_act_channels.h"
#include "bias_act_loops.h"
#include "bias_act_source.h"

namespace accelops::bias_act {
namespace {

// Where the tiles go. It may be left out.
struct Output : Tensor {
  // An output that is larger than the last cache would only pass through it, and each line would first be read. That
  // cache grows with the cores.
  Output(const Launch& launch, const Tensor& tensor)
      : Tensor(tensor),
        past_cache(bytes() >= (24 + 4 * launch.call.threads) << 20 &&
                   reinterpret_cast<uintptr_t>(data) % kCacheLine == 0) {}

  const bool past_cache;
};

// The tiles of one call, their tasks, and the workspace that those share.
template <class T>
class Pass {
 public:
  // Each of `b` and `grad_b` is left out if the pass has no use for it.
  Pass(Launch& launch, const Inputs& inputs, const Tensor& b, const Tensor& grad_b)
      : launch_(launch), planes_(inputs, b || grad_b), grad_b_(grad_b), length_(tile_length<T>(planes_)) {
    const Index channels = planes_.channels;
    launch.expect_work(double(planes_.elements) * (is_smooth(inputs) ? 4 : 1));
    tasks_ = std::min(batches(), launch.threads() == 1 ? 1 : kTasksPerThread * launch.threads());
    if (grad_b) tasks_ = std::clamp<Index>(planes_.elements / (2 * channels), 1, tasks_);  // for the workspace's limit

    const bool converts_b = b && !(b.holds<T>() && b.strides[0] == 1);
    const Index total_bytes = grad_b ? tasks_ * channels * sizeof(double) : 0;
    char* workspace = launch.workspace<char>(total_bytes + (converts_b ? channels * sizeof(T) : 0));
    totals_ = reinterpret_cast<double*>(workspace);
    b_ = static_cast<T*>(converts_b ? workspace + total_bytes : b.data);
    if (converts_b) b.read({0, 1, 0, channels, b.strides[0]}, b_, channels);
  }

  // Calls body(tile, channels) for each tile.
  template <class Body>
  void each_tile(Body body) const {
    launch_.parallel(tasks_, [&] {
      return [&](Index task) {
        double* totals = grad_b_ ? totals_ + task * planes_.channels : nullptr;
        if (totals) std::fill_n(totals, planes_.channels, 0);
        Channels<T> channels(planes_, b_, totals);
        for (Range own = piece(batches(), tasks_, task); own.size(); ++own.begin) {
          Index batch = own.begin;
          each_piece(next_piece(batch, planes_.elements, kBatch * length_), length_, [&](Range tile) {
            channels.move_to(tile);
            body(tile, channels);
          });
          channels.add_to_totals();
        }
        finish_streaming();
      };
    });
    if (grad_b_) add_up();
  }

 private:
  static constexpr Index kTasksPerThread = 8;  // so that a thread that is held up gets help
  static constexpr Index kBatch = 16;          // tiles, after which the sums go on in double

  Index batches() const { return ceil_div(planes_.elements, kBatch * length_); }

  void add_up() const {
    for (Index task = 1; task < tasks_; ++task) {
      for (Index i = 0; i < planes_.channels; ++i) totals_[i] += totals_[task * planes_.channels + i];
    }
    each_piece({0, planes_.channels}, kTile, [&](Range some) {
      T sums[kTile];
      std::copy_n(totals_ + some.begin, some.size(), sums);
      grad_b_.write({some.begin, 1, 0, some.size(), 1}, sums, some.size());
    });
  }

  Launch& launch_;
  const Planes planes_;
  const Tensor grad_b_;
  const Index length_;
  Index tasks_;
  T* b_;
  double* totals_;
};

// The tile as whole runs of T, in the buffer unless it lies so in memory. The loop is to write the buffer.
template <class T>
Span widened(const Source& source, Range tile, T* buffer) {
  const Index count = round_up(tile.size(), kSignRun<T>);
  if (source.dense() && source.tensor.dtype == kDtype<T> && count == tile.size()) {
    return {source.tensor.address(tile.begin), buffer, count, kDtype<T>};
  }
  source.read(tile, buffer);
  std::fill(buffer + tile.size(), buffer + count, std::numeric_limits<T>::quiet_NaN());  // It sets no bit of the signs.
  return {buffer, buffer, count, kDtype<T>};
}

// Calls loop(span) to make a tile of the output, which may be left out, from that of the source.
template <class T, class Loop>
void transform(const Source& source, const Output& output, Range tile, bool takes_halves, Loop loop) {
  const bool direct = output && tile.size() % kSignRun<T> == 0 && (takes_halves || output.dtype == kDtype<T>);
  if (direct && source.dense()) {
    return loop(Span{source.tensor.address(tile.begin), output.address(tile.begin), tile.size(), output.dtype,
                     output.past_cache});
  }
  alignas(kCacheLine) T buffer[kTile];
  loop(widened(source, tile, buffer));
  if (output) output.write({tile.begin, 1, 0, tile.size(), 1}, buffer, tile.size());
}

// The tile's signs as whole runs, in the buffer unless they lie so in memory. If they are left out, no bit is set.
template <class T>
const uint8_t* signs_of(const TensorArgument& signs, Range tile, uint8_t* buffer) {
  const uint8_t* data = static_cast<const uint8_t*>(signs.data);
  const bool dense = signs && signs.strides[0] == 2 && signs.strides[1] == 1;
  if (dense && tile.size() % kSignRun<T> == 0) return data + sign_bytes(tile.begin);
  std::fill_n(buffer, sign_bytes(kTile), 0);
  for (Index i = 0; signs && i < sign_bytes(round_up(tile.size(), kSignGroup)); ++i) {
    buffer[i] = data[(tile.begin / kSignGroup + i / 2) * signs.strides[0] + i % 2 * signs.strides[1]];
  }
  return buffer;
}

}  // namespace

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Pass<T> pass(launch, arguments, arguments.b, TensorArgument{});
  const Output output(launch, arguments.output);
  const Source x = Source(arguments, arguments.x).untransposed<T>(launch, arguments, output);
  if (is_smooth(arguments)) {
    const Smooth<T> smooth(arguments);
    const auto loop = arguments.derivative ? activate_smoothly<T, 1> : activate_smoothly<T, 0>;
    pass.each_tile([&](Range tile, Channels<T>& channels) {
      transform<T>(x, output, tile, false, [&](Span span) { loop(smooth, span, channels.bias); });
    });
    return "bias_act_tiled";
  }
  const Leaky<T> leaky = leaky_of<T>(arguments);
  pass.each_tile([&](Range tile, Channels<T>& channels) {
    transform<T>(x, output, tile, true, [&](Span span) {
      uint8_t buffer[sign_bytes(kTile)];
      if (arguments.fixed_signs) {
        times_slopes<T, false>(leaky, span, channels.bias, signs_of<T>(arguments.fixed_signs, tile, buffer));
      } else if (arguments.signs) {
        uint8_t* signs = static_cast<uint8_t*>(arguments.signs.data) + sign_bytes(tile.begin);
        const bool ragged = span.count > tile.size();
        activate<T, true>(leaky, span, channels.bias, ragged ? buffer : signs);
        if (ragged) std::copy_n(buffer, sign_bytes(round_up(tile.size(), kSignGroup)), signs);
      } else {
        activate<T, false>(leaky, span, channels.bias, nullptr);
      }
    });
  });
  return "bias_act_tiled";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Pass<T> pass(launch, arguments, is_smooth(arguments) ? arguments.b : TensorArgument{}, arguments.grad_b);
  const Output grad_x(launch, arguments.grad_x);
  const Source grad = Source(arguments, arguments.grad_output).untransposed<T>(launch, arguments, grad_x);
  if (is_smooth(arguments)) {
    const Smooth<T> smooth(arguments);
    const Source x(arguments, arguments.x);
    const auto loop = arguments.derivative ? activate_smoothly<T, 2> : activate_smoothly<T, 1>;
    pass.each_tile([&](Range tile, Channels<T>& channels) {
      alignas(kCacheLine) T slopes[kTile];
      loop(smooth, widened(x, tile, slopes), channels.bias);
      transform<T>(grad, grad_x, tile, true, [&](Span span) { multiply_and_sum(span, slopes, channels.sums); });
    });
    return "bias_act_backward_tiled";
  }
  const Leaky<T> leaky = leaky_of<T>(arguments);
  const TensorArgument& signs = arguments.fixed_signs ? arguments.fixed_signs : arguments.signs;
  pass.each_tile([&](Range tile, Channels<T>& channels) {
    transform<T>(grad, grad_x, tile, true, [&](Span span) {
      uint8_t buffer[sign_bytes(kTile)];
      times_slopes<T, true>(leaky, span, channels.sums, signs_of<T>(signs, tile, buffer));
    });
  });
  return "bias_act_backward_tiled";
}

}  // namespace accelops::bias_act

ACCELOPS_ENTRY_POINTS(bias_act)
