// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::correlation {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument input1;
  TensorArgument input2;
  std::array<Index, 2> kernel_size;
  std::array<Index, 2> patch_size;
  std::array<Index, 2> stride;
  std::array<Index, 2> padding;
  std::array<Index, 2> dilation;
  std::array<Index, 2> dilation_patch;
};

struct ForwardArguments : Inputs {
  TensorArgument output;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(input1);
    reader.tensor(input2);
    reader.tensor(output);
    reader.option(kernel_size);
    reader.option(patch_size);
    reader.option(stride);
    reader.option(padding);
    reader.option(dilation);
    reader.option(dilation_patch);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument grad_input1;
  TensorArgument grad_input2;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(input1);
    reader.tensor(input2);
    reader.tensor(grad_input1);
    reader.tensor(grad_input2);
    reader.option(kernel_size);
    reader.option(patch_size);
    reader.option(stride);
    reader.option(padding);
    reader.option(dilation);
    reader.option(dilation_patch);
    reader.finish();
  }
};

}  // namespace accelops::correlation
