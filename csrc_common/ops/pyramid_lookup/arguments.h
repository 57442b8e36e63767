// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::pyramid_lookup {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument queries;
  TensorArgument fine;
  TensorArgument coarse;
  TensorArgument coords;
  Index num_levels;
  Index radius;
  double scale;
};

struct ForwardArguments : Inputs {
  TensorArgument output;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(queries);
    reader.tensor(fine);
    reader.tensor(coarse);
    reader.tensor(coords);
    reader.tensor(output);
    reader.option(num_levels);
    reader.option(radius);
    reader.option(scale);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument grad_queries;
  TensorArgument grad_fine;
  TensorArgument grad_coarse;
  TensorArgument grad_coords;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(queries);
    reader.tensor(fine);
    reader.tensor(coarse);
    reader.tensor(coords);
    reader.tensor(grad_queries);
    reader.tensor(grad_fine);
    reader.tensor(grad_coarse);
    reader.tensor(grad_coords);
    reader.option(num_levels);
    reader.option(radius);
    reader.option(scale);
    reader.finish();
  }
};

}  // namespace accelops::pyramid_lookup
