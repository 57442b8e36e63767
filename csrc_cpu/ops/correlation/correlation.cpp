// Correlation's entry points. Neither needs workspace.
#include "correlation_general.h"
#include "correlation_sweep.h"

namespace accelops::correlation {

// Whether the tuned kernel ran. The problems have the same sizes.
template <class T>
bool solve(Launch& launch, const std::vector<Problem>& problems) {
  if (problems.empty()) return true;
  const Problem& first = problems.front();
  const PatchAxis &y = first.y, &x = first.x;
  launch.expect_work(double(first.batch) * first.channels * y.size * x.size * y.patch * x.patch * y.kernel);
  if (sweep<T>(launch, problems)) return true;
  for (const Problem& problem : problems) {
    launch.parallel_runs(General<T>::tasks(problem), [&] { return General<T>(problem); });
  }
  return false;
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem problem(arguments, Role::kOutput, arguments.input1, arguments.input2, arguments.output);
  return solve<T>(launch, {problem}) ? "correlation_sweep" : "correlation_general";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  std::vector<Problem> problems;
  if (arguments.grad_input1) {
    problems.emplace_back(arguments, Role::kGradInput1, arguments.grad_input1, arguments.input2, arguments.grad_output);
  }
  if (arguments.grad_input2) {
    problems.emplace_back(arguments, Role::kGradInput2, arguments.grad_input2, arguments.input1, arguments.grad_output);
  }
  return solve<T>(launch, problems) ? "correlation_backward_sweep" : "correlation_backward_general";
}

}  // namespace accelops::correlation

ACCELOPS_ENTRY_POINTS(correlation)
