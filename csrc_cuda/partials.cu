// A team of threads adds up each element's partial sums.
#include "partials.h"

namespace accelops {

template <class S>
struct FinishSums {
  static constexpr int kThreads = 256, kBlocks = 2;
  const S* partials;
  Scalars<S> output;
  Index count, parts;
  SmallCount team;

  DEVICE void operator()(Index task) const {
    int teammates = threadIdx.x;
    const int member = team.peel(teammates);
    const Index element = task * team.quotient(kThreads) + teammates;
    Array<S, 1> sum{};
    for (Index part = member; element < count && part < parts; part += team) sum[0] += partials[element * parts + part];
    sum_teams(sum, team, [&](int, S total) {
      if (element < count) output.set(element, total);
    });
  }
};

template <class S>
void finish_sums(Launch& launch, const S* partials, Index parts, Scalars<S> output, Index count) {
  constexpr int kThreads = FinishSums<S>::kThreads;
  const int team = power_of_two(ceil_div(parts, 4), kThreads);
  launch.blocks(FinishSums<S>{partials, output, count, parts, team}, ceil_div(count, kThreads / team),
                team_scratch(kThreads, 1) * sizeof(S));
}

template void finish_sums(Launch&, const float*, Index, Scalars<float>, Index);
template void finish_sums(Launch&, const double*, Index, Scalars<double>, Index);

}  // namespace accelops
