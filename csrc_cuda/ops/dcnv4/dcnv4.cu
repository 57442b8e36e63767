// DCNv4 is DCNv3's kernels on one packed tensor.
#include "../dcnv3/dcnv3.h"
#include "ops/dcnv4/arguments.h"

namespace accelops::dcnv4 {

template <class S>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const dcnv3::Problem problem(arguments, arguments.offset_mask, arguments.offset_mask);
  return dcnv3::sample<S>(launch, problem, arguments.output) ? "dcnv4_vectors" : "dcnv4_scalars";
}

template <class S>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const dcnv3::Problem problem(arguments, arguments.offset_mask, arguments.offset_mask);
  const dcnv3::Operands grads{arguments.grad_input, arguments.grad_offset_mask, arguments.grad_offset_mask};
  const bilinear::Method method = dcnv3::gradients<S>(launch, problem, arguments.grad_output, grads);
  if (method == bilinear::Method::kLists) return "dcnv4_backward_lists";
  return method == bilinear::Method::kTiles ? "dcnv4_backward_tiles" : "dcnv4_backward_atomics";
}

}  // namespace accelops::dcnv4

ACCELOPS_ENTRY_POINTS(dcnv4)
