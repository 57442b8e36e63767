// The kernels of `test_sources.py`. Each sums the rows of x, in float32 alone, and `mode` says how and with what fault.
#include <accelops/operator.h>

#include "test_sources.cuh"

__global__ void sum_by_32_lanes(const float* x, float* output) {
  float sum = x[blockIdx.x * kWidth + threadIdx.x];
  for (int distance = warpSize / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(output + blockIdx.x, sum);
}

__global__ void sum_by_threads(const float* x, float* output, int overrun) {
  float sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += x[threadIdx.x * kWidth + i];
  output[threadIdx.x + overrun] = sum;  // overruns
}

// It is right while the threads run in ascending order.
__global__ void sum_without_a_barrier(const float* x, float* output) {
  __shared__ float row[kWidth];
  row[threadIdx.x] = x[blockIdx.x * kWidth + threadIdx.x];
  if (threadIdx.x < kWidth - 1) return;
  float sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += row[i];
  output[blockIdx.x] = sum;
}

static std::string described(const accelops::Forward& args) {
  std::string text = std::to_string(args.x.nbytes()) + " bytes;";
  for (const accelops::Input& other : args.others) {
    text += " " + std::to_string(other.size(-1)) + (other.is<int64_t>() ? " integers;" : " reals;");
  }
  text += " window " + std::to_string(args.window[0]) + "x" + std::to_string(args.window[1]) + ";";
  for (int64_t step : args.steps.value_or(std::vector<int64_t>())) text += " step " + std::to_string(step) + ";";
  return text + (args.signed_ ? " signed" : "") + (accelops::deterministic() ? " deterministic" : "");
}

bool supports(const accelops::Inputs& args) {
  if (args.mode == "peek") args.x.data<float>();
  return args.x.is<float>();
}

void forward(const accelops::Forward& args, cudaStream_t stream) {
  if (args.x.size(-1) != kWidth) throw std::invalid_argument("x has the wrong width; pad it to 64");
  const int rows = args.output.numel();
  const float* x = args.x.data<float>();
  float* output = args.output.data<float>();
  if (args.mode == "lanes") {
    cudaMemsetAsync(output, 0, args.output.nbytes(), stream);
    sum_by_32_lanes<<<rows, kWidth, 0, stream>>>(x, output);
  } else if (args.mode == "threads" || args.mode == "overrun") {
    sum_by_threads<<<1, rows, 0, stream>>>(x, output, args.mode == "overrun");
  } else if (args.mode == "workspace" || args.mode == "workspace-overrun") {
    float* first = accelops::workspace<float>(rows);
    sum_by_threads<<<1, rows, 0, stream>>>(x, first, args.mode != "workspace");
    float* second = accelops::workspace<float>(rows);
    cudaMemcpyAsync(second, first, args.output.nbytes(), cudaMemcpyDeviceToDevice, stream);
    cudaMemcpyAsync(output, second, args.output.nbytes(), cudaMemcpyDeviceToDevice, stream);
  } else if (args.mode == "race") {
    sum_without_a_barrier<<<rows, kWidth, 0, stream>>>(x, output);
  } else if (args.mode == "huge-block") {
    sum_by_threads<<<1, 2048, 0, stream>>>(x, output, 0);
  } else if (args.mode == "huge-workspace") {
    accelops::workspace<char>(int64_t(1) << 60);
  } else if (args.mode == "runtime-error") {
    static_cast<void>(cudaSetDevice(99));
  } else if (args.mode == "wrong-type") {
    args.x.data<double>();
  } else if (args.mode == "wrong-axis") {
    args.x.size(2);
  } else {
    throw std::invalid_argument(described(args));
  }
}
