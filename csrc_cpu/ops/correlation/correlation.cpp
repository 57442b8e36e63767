// Correlation's entry points. Neither needs workspace.
#include "correlation_general.h"
#include "correlation_sweep.h"

namespace accelops::correlation {

// Whether the tuned kernel ran.
template <class T>
bool solve(Launch& launch, const Problem& problem) {
  const PatchAxis &y = problem.y, &x = problem.x;
  launch.expect_work(double(problem.batch) * problem.channels * y.size * x.size * y.patch * x.patch * y.kernel);
  if (sweep<T>(launch, problem)) return true;
  launch.parallel_runs(General<T>::tasks(problem), [&] { return General<T>(problem); });
  return false;
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem problem(arguments, Role::kOutput, arguments.input1, arguments.input2, arguments.output);
  return solve<T>(launch, problem) ? "correlation_sweep" : "correlation_general";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  bool tuned = true;
  if (arguments.grad_input1) {
    tuned &= solve<T>(launch,
                      {arguments, Role::kGradInput1, arguments.grad_input1, arguments.input2, arguments.grad_output});
  }
  if (arguments.grad_input2) {
    tuned &= solve<T>(launch,
                      {arguments, Role::kGradInput2, arguments.grad_input2, arguments.input1, arguments.grad_output});
  }
  return tuned ? "correlation_backward_sweep" : "correlation_backward_general";
}

}  // namespace accelops::correlation

ACCELOPS_ENTRY_POINTS(correlation)
