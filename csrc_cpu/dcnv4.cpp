// DCNv4 is DCNv3 on two interleaved parts of one tensor.
#include "dcnv3.h"

namespace accelops::dcnv4 {

static dcnv3::TapValues unpacked(const accelops_call& call, int index) {
  const Tensor packed(call, index);
  const Index taps = dcnv3::Problem::count_taps(call);
  return {{packed, 0, 2 * taps, 3 * taps}, {packed, 2 * taps, taps, 3 * taps}};
}

ACCELOPS_EXPORT int accelops_dcnv4(accelops_call* call) {
  return run(call, [](Launch& launch, auto zero) {
    const dcnv3::Problem problem(launch.call, 0, unpacked(launch.call, 1));
    return variant(dcnv3::forward<decltype(zero)>(launch, problem, {launch.call, 2}), "dcnv4_direct", "dcnv4_staged");
  });
}

ACCELOPS_EXPORT int accelops_dcnv4_backward(accelops_call* call) {
  return run(call, [](Launch& launch, auto zero) {
    const accelops_call& call = launch.call;
    const dcnv3::Problem problem(call, 1, unpacked(call, 2));
    const auto route = dcnv3::backward<decltype(zero)>(launch, problem, {call, 0}, {call, 3}, unpacked(call, 4));
    return variant(route, "dcnv4_backward_direct", "dcnv4_backward_staged");
  });
}

}  // namespace accelops::dcnv4
