// An operator's named arguments. This file is generated from its declaration, so edit that instead.
#pragma once

#include "reader.h"

namespace accelops::ms_deform_attn {

// Both directions have the operands and the options.
struct Inputs {
  TensorArgument value;
  TensorArgument sampling_locations;
  TensorArgument attention_weights;
  TensorArgument shapes;
  List<Index> points_per_level;
  List<Index> spatial_shapes;
};

struct ForwardArguments : Inputs {
  TensorArgument output;

  explicit ForwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(value);
    reader.tensor(sampling_locations);
    reader.tensor(attention_weights);
    reader.tensor(shapes);
    reader.tensor(output);
    reader.option(points_per_level);
    reader.option(spatial_shapes);
    reader.finish();
  }
};

struct BackwardArguments : Inputs {
  TensorArgument grad_output;
  TensorArgument grad_value;
  TensorArgument grad_sampling_locations;
  TensorArgument grad_attention_weights;
  TensorArgument grad_shapes;

  explicit BackwardArguments(const accelops_call& call) {
    Reader reader(call);
    reader.tensor(grad_output);
    reader.tensor(value);
    reader.tensor(sampling_locations);
    reader.tensor(attention_weights);
    reader.tensor(shapes);
    reader.tensor(grad_value);
    reader.tensor(grad_sampling_locations);
    reader.tensor(grad_attention_weights);
    reader.tensor(grad_shapes);
    reader.option(points_per_level);
    reader.option(spatial_shapes);
    reader.finish();
  }
};

}  // namespace accelops::ms_deform_attn
