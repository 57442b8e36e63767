// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::filtered_lrelu {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument x;
  TensorArgument fu;
  TensorArgument fd;
  TensorArgument b;
  TensorArgument fixed_signs;
  Index up;
  Index down;
  std::array<Index, 4> padding;
  double gain;
  double slope;
  std::optional<double> clamp;
  bool flip_filter;
  bool channels_last;
};

struct ForwardArguments : Inputs {
  TensorArgument output;
  TensorArgument signs;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(x);
    reader.tensor(fu);
    reader.tensor(fd);
    reader.tensor(b);
    reader.tensor(fixed_signs);
    reader.tensor(output);
    reader.tensor(signs);
    reader.option(up);
    reader.option(down);
    reader.option(padding);
    reader.option(gain);
    reader.option(slope);
    reader.option(clamp);
    reader.option(flip_filter);
    reader.option(channels_last);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument signs;
  TensorArgument grad_x;
  TensorArgument grad_fu;
  TensorArgument grad_fd;
  TensorArgument grad_b;
  TensorArgument grad_fixed_signs;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(x);
    reader.tensor(fu);
    reader.tensor(fd);
    reader.tensor(b);
    reader.tensor(fixed_signs);
    reader.tensor(signs);
    reader.tensor(grad_x);
    reader.tensor(grad_fu);
    reader.tensor(grad_fd);
    reader.tensor(grad_b);
    reader.tensor(grad_fixed_signs);
    reader.option(up);
    reader.option(down);
    reader.option(padding);
    reader.option(gain);
    reader.option(slope);
    reader.option(clamp);
    reader.option(flip_filter);
    reader.option(channels_last);
    reader.finish();
  }
};

}  // namespace accelops::filtered_lrelu
