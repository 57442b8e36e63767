// What the loader asks of a library before it runs a kernel.
#include <utility>

#include "launch.h"

namespace accelops {

__global__ void probe(int) {}

Chooser& this_threads_chooser() {
  static thread_local Chooser chooser = nullptr;
  return chooser;
}

}  // namespace accelops

ACCELOPS_EXPORT int accelops_abi_version() { return ACCELOPS_ABI_VERSION; }

// Whether the driver can run this library's code on the call's device. It launches nothing.
ACCELOPS_EXPORT int accelops_fits(accelops_call* call) {
  return accelops::status_of(*call, [&] {
    const accelops::Launch launch(*call);  // which makes the device current
    cudaFuncAttributes attributes;
    accelops::check(cudaFuncGetAttributes(&attributes, accelops::probe));
    return "";
  });
}

ACCELOPS_EXPORT accelops::Chooser accelops_exchange_chooser(accelops::Chooser chooser) {
  return std::exchange(accelops::this_threads_chooser(), chooser);
}

ACCELOPS_EXPORT int accelops_driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}
