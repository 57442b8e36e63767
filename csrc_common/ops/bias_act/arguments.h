// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::bias_act {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument x;
  TensorArgument b;
  TensorArgument fixed_signs;
  Index dim;
  std::string_view act;
  double alpha;
  double gain;
  std::optional<double> clamp;
  bool derivative;
  bool channels_last;
};

struct ForwardArguments : Inputs {
  TensorArgument output;
  TensorArgument signs;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(x);
    reader.tensor(b);
    reader.tensor(fixed_signs);
    reader.tensor(output);
    reader.tensor(signs);
    reader.option(dim);
    reader.option(act);
    reader.option(alpha);
    reader.option(gain);
    reader.option(clamp);
    reader.option(derivative);
    reader.option(channels_last);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument signs;
  TensorArgument grad_x;
  TensorArgument grad_b;
  TensorArgument grad_fixed_signs;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(x);
    reader.tensor(b);
    reader.tensor(fixed_signs);
    reader.tensor(signs);
    reader.tensor(grad_x);
    reader.tensor(grad_b);
    reader.tensor(grad_fixed_signs);
    reader.option(dim);
    reader.option(act);
    reader.option(alpha);
    reader.option(gain);
    reader.option(clamp);
    reader.option(derivative);
    reader.option(channels_last);
    reader.finish();
  }
};

}  // namespace accelops::bias_act
