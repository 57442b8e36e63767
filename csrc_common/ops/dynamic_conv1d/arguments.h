// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::dynamic_conv1d {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument input;
  TensorArgument weight;
  Index padding_l;
  Index history;
  bool shared;
};

struct ForwardArguments : Inputs {
  TensorArgument output;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(input);
    reader.tensor(weight);
    reader.tensor(output);
    reader.option(padding_l);
    reader.option(history);
    reader.option(shared);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument grad_input;
  TensorArgument grad_weight;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(input);
    reader.tensor(weight);
    reader.tensor(grad_input);
    reader.tensor(grad_weight);
    reader.option(padding_l);
    reader.option(history);
    reader.option(shared);
    reader.finish();
  }
};

}  // namespace accelops::dynamic_conv1d
