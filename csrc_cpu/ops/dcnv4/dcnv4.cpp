// DCNv4 is DCNv3 on two interleaved parts of one tensor.
#include "../dcnv3/dcnv3.h"
#include "ops/dcnv4/arguments.h"

namespace accelops::dcnv4 {

static dcnv3::TapValues unpacked(const Inputs& arguments, const Tensor& packed) {
  const Index taps = dcnv3::count_taps(arguments);
  return {{packed, 0, 2 * taps, 3 * taps}, {packed, 2 * taps, taps, 3 * taps}};
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const dcnv3::Problem problem(arguments, unpacked(arguments, arguments.offset_mask));
  return dcnv3::sample<T>(launch, problem, arguments.output) ? "dcnv4_staged" : "dcnv4_direct";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const dcnv3::Problem problem(arguments, unpacked(arguments, arguments.offset_mask));
  const dcnv3::TapValues grads = unpacked(arguments, arguments.grad_offset_mask);
  const bool staged = dcnv3::gradients<T>(launch, problem, arguments.grad_output, arguments.grad_input, grads);
  return staged ? "dcnv4_backward_staged" : "dcnv4_backward_direct";
}

}  // namespace accelops::dcnv4

ACCELOPS_ENTRY_POINTS(dcnv4)
