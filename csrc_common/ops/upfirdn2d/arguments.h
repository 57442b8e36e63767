// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::upfirdn2d {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument x;
  TensorArgument f;
  std::array<Index, 2> up;
  std::array<Index, 2> down;
  std::array<Index, 4> padding;
  bool flip_filter;
  double gain;
  bool channels_last;
};

struct ForwardArguments : Inputs {
  TensorArgument output;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(x);
    reader.tensor(f);
    reader.tensor(output);
    reader.option(up);
    reader.option(down);
    reader.option(padding);
    reader.option(flip_filter);
    reader.option(gain);
    reader.option(channels_last);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument grad_x;
  TensorArgument grad_f;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(x);
    reader.tensor(f);
    reader.tensor(grad_x);
    reader.tensor(grad_f);
    reader.option(up);
    reader.option(down);
    reader.option(padding);
    reader.option(flip_filter);
    reader.option(gain);
    reader.option(channels_last);
    reader.finish();
  }
};

}  // namespace accelops::upfirdn2d
