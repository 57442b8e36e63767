// An extension as research code writes them, with a CPU path beside the CUDA one. `kernels.cu` has its kernels.
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#define CHECK_CUDA(x) AT_CHECK(x.type().is_cuda(), #x " must be a CUDA tensor")
#define CHECK_CPU(x) TORCH_CHECK(!x.is_cuda() && x.device().type() == at::kCPU, #x " must be a CPU tensor")

at::Tensor scale_cuda(at::Tensor input, double factor);
at::Tensor histogram(at::Tensor bins, at::Tensor weights, int64_t count);
at::Tensor warp_sums(at::Tensor input);
int fill(at::Tensor output, int count);
void fill_freed();
at::Tensor reversed_without_barrier(at::Tensor input);
int edition();

at::Tensor scale(at::Tensor input, at::Tensor factor) {
  CHECK_CUDA(input);
  CHECK_CPU(factor);
  const at::cuda::OptionalCUDAGuard guard(device_of(input));
  if (input.device().is_cpu() || input.device().type() != at::kCUDA) return input * 0;
  return input.is_cuda() ? scale_cuda(input, factor.item<double>()) : input * 0;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale", &scale);
  m.def("histogram", &histogram);
  m.def("warp_sums", &warp_sums);
  m.def("fill", &fill);
  m.def("fill_freed", &fill_freed);
  m.def("reversed_without_barrier", &reversed_without_barrier);
  m.def("edition", &edition);
}
