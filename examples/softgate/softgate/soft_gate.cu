// A thread owns one element. For the bias's gradient a block owns one column, so that its sum has a fixed order.
#include <accelops/operator.h>

using accelops::Sum;

constexpr int kThreads = 256;

template <class T>
struct Gate {
  const T* x;
  const T* bias;  // It is null if there is none.
  int64_t count;
  int64_t width;
  Sum<T> gain;

  __device__ Sum<T> shifted(int64_t i) const { return Sum<T>(x[i]) + (bias ? Sum<T>(bias[i % width]) : 0); }

  __device__ Sum<T> value(int64_t i) const {
    const Sum<T> z = shifted(i);
    return gain * z / (1 + exp(-z));
  }

  __device__ Sum<T> slope(int64_t i) const {
    const Sum<T> z = shifted(i);
    const Sum<T> open = 1 / (1 + exp(-z));
    return gain * open * (1 + z * (1 - open));
  }
};

template <class T>
__global__ void apply_gate(Gate<T> gate, T* output) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < gate.count) output[i] = T(gate.value(i));
}

template <class T>
__global__ void x_gradient(Gate<T> gate, const T* grad, T* grad_x) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < gate.count) grad_x[i] = T(Sum<T>(grad[i]) * gate.slope(i));
}

template <class T>
__global__ void bias_gradient(Gate<T> gate, const T* grad, T* grad_bias) {
  __shared__ Sum<T> sums[kThreads];
  Sum<T> sum = 0;
  for (int64_t i = threadIdx.x * gate.width + blockIdx.x; i < gate.count; i += kThreads * gate.width) {
    sum += Sum<T>(grad[i]) * gate.slope(i);
  }
  sums[threadIdx.x] = sum;
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) grad_bias[blockIdx.x] = T(sums[0]);
}

template <class T>
Gate<T> gate_of(const accelops::Inputs& args) {
  return {args.x.data<T>(), args.bias.data<T>(), args.x.numel(), args.bias.numel(), Sum<T>(args.gain)};
}

unsigned blocks_for(int64_t count) { return (count + kThreads - 1) / kThreads; }

// The definition broadcasts any bias. These kernels take only one that lies along the last axis.
bool supports(const accelops::Inputs& args) {
  if (!args.bias) return true;
  return args.x.dim() > 0 && args.bias.dim() == 1 && args.bias.size(0) == args.x.size(-1);
}

void forward(const accelops::Forward& args, cudaStream_t stream) {
  accelops::dispatch(args.x, [&](auto zero) {
    using T = decltype(zero);
    const Gate<T> gate = gate_of<T>(args);
    apply_gate<<<blocks_for(gate.count), kThreads, 0, stream>>>(gate, args.output.data<T>());
  });
}

void backward(const accelops::Backward& args, cudaStream_t stream) {
  accelops::dispatch(args.x, [&](auto zero) {
    using T = decltype(zero);
    const Gate<T> gate = gate_of<T>(args);
    const T* grad = args.grad_output.data<T>();
    if (args.grad_x) x_gradient<<<blocks_for(gate.count), kThreads, 0, stream>>>(gate, grad, args.grad_x.data<T>());
    if (args.grad_bias) bias_gradient<<<gate.width, kThreads, 0, stream>>>(gate, grad, args.grad_bias.data<T>());
  });
}
