// What the loader asks of a library before it runs a kernel.
#include "launch.h"

namespace accelops {
__global__ void probe(int) {}
}  // namespace accelops

ACCELOPS_EXPORT int accelops_abi_version() { return ACCELOPS_ABI_VERSION; }

// Whether the driver can run this library's code on the call's device. It launches nothing.
ACCELOPS_EXPORT int accelops_fits(accelops_call* call) {
  const accelops::Kernels ask = [](accelops::Launch&) {
    cudaFuncAttributes attributes;
    accelops::check(cudaFuncGetAttributes(&attributes, accelops::probe));
    return "";
  };
  return accelops::run(call, ask, ask);
}

ACCELOPS_EXPORT int accelops_driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}
