// A block adds up the partial sums of a few neighbouring elements, with a team of threads for each.
#include "partials.h"

namespace accelops {

constexpr int kBatch = 8;  // parts that a thread loads at once

template <class S>
struct FinishSums {
  static constexpr int kThreads = 256, kBlocks = 2;
  Vectors<S, 1> partials;
  Totals<S> first, second;
  Index parts;
  SmallCount elements;  // of a block
  int team;

  DEVICE void operator()(Index task) const {
    int member = threadIdx.x;
    const Index element = task * elements + elements.peel(member);
    const Index pitch = first.count + second.count;
    const bool in_first = element < first.count;
    const bool live = element < pitch && (in_first ? first.output.data : second.output.data);
    S sum = 0;
#pragma unroll 1
    for (Index part = member * kBatch; live && part < parts; part += team * kBatch) {
      const auto rows = load_rows<kBatch>(partials + (part * pitch + element), pitch, 0, at_most(parts - part, kBatch));
      UNROLLED(i, kBatch) sum += rows[i][0];
    }
    shared<S>()[threadIdx.x] = sum;
    __syncthreads();
    if (member || !live) return;
    for (int other = 1; other < team; ++other) sum += shared<S>()[other * elements + threadIdx.x];
    if (in_first) {
      first.output.set(element, sum);
    } else {
      second.output.set(element - first.count, sum);
    }
  }
};

template <class S>
void finish_sums(Launch& launch, S* partials, Index parts, Totals<S> first, Totals<S> second) {
  constexpr int kThreads = FinishSums<S>::kThreads, kLeastElements = 8;  // a sector's worth
  const int team = power_of_two(ceil_div(parts, kBatch), kThreads / kLeastElements);
  const int elements = kThreads / team;
  launch.blocks(FinishSums<S>{{partials}, first, second, parts, elements, team},
                ceil_div(first.count + second.count, elements), kThreads * sizeof(S));
}

template void finish_sums(Launch&, float*, Index, Totals<float>, Totals<float>);
template void finish_sums(Launch&, double*, Index, Totals<double>, Totals<double>);

}  // namespace accelops
