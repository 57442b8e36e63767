// Sums over a whole batch, in two passes and without atomics: blocks write partial sums, and a second kernel adds them
// in a fixed order and rounds once.
#pragma once

#include "launch.h"

namespace accelops {

// Into how many slices to cut a sum over `units`, where each slice has `tasks` tasks and `partials` partial sums. They
// fill the device, as long as they take no more memory than the `operands`' elements.
inline Index slice_count(const Launch& launch, Index units, Index tasks, Index partials, Index operands) {
  const Index most = greater(lesser(ceil_div(launch.enough_tasks(), tasks), operands / partials), 1);
  return ceil_div(units, ceil_div(units, most));
}

// Where `count` sums go. With no data in `output`, they are left out.
template <class S>
struct Totals {
  Scalars<S> output;
  Index count;
};

// Adds up `parts` rows, each of which has partial sums for `first` and then for `second`. Defined in partials.cu, for
// float and double.
template <class S>
void finish_sums(Launch& launch, S* partials, Index parts, Totals<S> first, Totals<S> second = {});

}  // namespace accelops
