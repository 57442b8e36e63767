// Correlation's entry points. Neither needs workspace.
#include "correlation_general.h"
#include "correlation_sweep.h"

namespace accelops::correlation {

// Whether the tuned kernel ran.
template <class T>
bool solve(Launch& launch, const Problem& problem) {
  const Axis &y = problem.y, &x = problem.x;
  launch.expect_work(double(problem.batch) * problem.channels * y.size * x.size * y.patch * x.patch * y.kernel);
  if (sweep<T>(launch, problem)) return true;
  launch.parallel_runs(General<T>::tasks(problem), [&] { return General<T>(problem); });
  return false;
}

ACCELOPS_EXPORT int accelops_correlation(accelops_call* call) {
  enum { kInput1, kInput2, kOutput };
  return run(call, [&](Launch& launch, auto zero) {
    const bool tuned = solve<decltype(zero)>(launch, {*call, Role::kOutput, kInput1, kInput2, kOutput});
    return tuned ? "correlation_sweep" : "correlation_general";
  });
}

ACCELOPS_EXPORT int accelops_correlation_backward(accelops_call* call) {
  enum { kGradOutput, kInput1, kInput2, kGradInput1, kGradInput2 };
  return run(call, [&](Launch& launch, auto zero) {
    using T = decltype(zero);
    bool tuned = true;
    if (call->data[kGradInput1])
      tuned &= solve<T>(launch, {*call, Role::kGradInput1, kGradInput1, kInput2, kGradOutput});
    if (call->data[kGradInput2])
      tuned &= solve<T>(launch, {*call, Role::kGradInput2, kGradInput2, kInput1, kGradOutput});
    return tuned ? "correlation_backward_sweep" : "correlation_backward_general";
  });
}

}  // namespace accelops::correlation
