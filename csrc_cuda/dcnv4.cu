// DCNv4 is DCNv3's kernels on one packed tensor.
#include "dcnv3.h"

namespace accelops::dcnv4 {

template <class S>
const char* forward(Launch& launch) {
  return dcnv3::sample<S>(launch, {0, 1, 1}, 2) ? "dcnv4_vectors" : "dcnv4_scalars";
}

template <class S>
const char* backward(Launch& launch) {
  dcnv3::gradients<S>(launch, {1, 2, 2}, {3, 4, 4});
  return launch.call.deterministic ? "dcnv4_backward_lists" : "dcnv4_backward_atomics";
}

}  // namespace accelops::dcnv4

ACCELOPS_ENTRY_POINTS(dcnv4)
