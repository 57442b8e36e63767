// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::deform_conv2d {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument input;
  TensorArgument offset;
  TensorArgument weight;
  TensorArgument bias;
  TensorArgument mask;
  std::array<Index, 2> stride;
  std::array<Index, 2> padding;
  std::array<Index, 2> dilation;
  bool channels_last;
  bool open_border;
};

struct ForwardArguments : Inputs {
  TensorArgument output;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(input);
    reader.tensor(offset);
    reader.tensor(weight);
    reader.tensor(bias);
    reader.tensor(mask);
    reader.tensor(output);
    reader.option(stride);
    reader.option(padding);
    reader.option(dilation);
    reader.option(channels_last);
    reader.option(open_border);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument grad_input;
  TensorArgument grad_offset;
  TensorArgument grad_weight;
  TensorArgument grad_bias;
  TensorArgument grad_mask;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(input);
    reader.tensor(offset);
    reader.tensor(weight);
    reader.tensor(bias);
    reader.tensor(mask);
    reader.tensor(grad_input);
    reader.tensor(grad_offset);
    reader.tensor(grad_weight);
    reader.tensor(grad_bias);
    reader.tensor(grad_mask);
    reader.option(stride);
    reader.option(padding);
    reader.option(dilation);
    reader.option(channels_last);
    reader.option(open_border);
    reader.finish();
  }
};

}  // namespace accelops::deform_conv2d
