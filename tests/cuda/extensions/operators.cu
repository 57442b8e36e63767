// An extension without a Python module. Each implementation gives a number that says which one ran.
#include <ATen/ATen.h>
#include <ATen/core/op_registration/op_registration.h>
#include <torch/library.h>

__global__ void mark_kernel(float* output) { *output = MARK; }

at::Tensor on_cuda(const at::Tensor& input) {
  TORCH_INTERNAL_ASSERT(input.device().type() == at::DeviceType::CUDA);
  at::Tensor output = at::empty({}, input.options());
  mark_kernel<<<1, 1>>>(output.mutable_data_ptr<float>());
  return output;
}

at::Tensor on_cpu(const at::Tensor& input) { return at::full({}, -1, input.options()); }

TORCH_LIBRARY_IMPL(emulated_test, CUDA, m) { m.impl("both", &on_cuda); }

TORCH_LIBRARY(emulated_test, m) {
  m.def("both(Tensor input) -> Tensor");
  m.def("only_cpu(Tensor input) -> Tensor");
  m.def("by_device(Tensor input) -> Tensor");
  m.impl("by_device", at::kCUDA, &on_cuda);
  m.impl("by_device", at::kCPU, &on_cpu);
}

TORCH_LIBRARY_IMPL(emulated_test, CPU, m) {
  m.impl("both", &on_cpu);
  m.impl("only_cpu", &on_cpu);
}

static auto registry = c10::RegisterOperators().op("emulated_test_old::mark", &on_cuda);
