// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::softsplat {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument input;
  TensorArgument flow;
  TensorArgument metric;
  std::string_view mode;
  std::string_view eps;
  bool channels_last;
};

struct ForwardArguments : Inputs {
  TensorArgument output;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(input);
    reader.tensor(flow);
    reader.tensor(metric);
    reader.tensor(output);
    reader.option(mode);
    reader.option(eps);
    reader.option(channels_last);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument grad_input;
  TensorArgument grad_flow;
  TensorArgument grad_metric;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(input);
    reader.tensor(flow);
    reader.tensor(metric);
    reader.tensor(grad_input);
    reader.tensor(grad_flow);
    reader.tensor(grad_metric);
    reader.option(mode);
    reader.option(eps);
    reader.option(channels_last);
    reader.finish();
  }
};

}  // namespace accelops::softsplat
