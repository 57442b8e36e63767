// The one calling convention of every native kernel. `_library.py` mirrors it; raise the version with any change.
//
// A library exports `accelops_<kernel>(accelops_call*)` for each kernel. The tensors are the inputs and then the
// outputs, and the scalars are the operator's options in order, pairs as (h, w). The caller has checked them all, no
// input is empty, and outputs are dense. A tensor that is left out or not needed has a null pointer.
//
// A GPU's library ignores the strides: it takes contiguous tensors on 16-byte boundaries. It never allocates or
// synchronises, and leaves `device` current.
#pragma once

#include <stdint.h>

#define ACCELOPS_ABI_VERSION 3
#define ACCELOPS_EXPORT extern "C" __attribute__((visibility("default")))

enum { ACCELOPS_MAX_TENSORS = 9, ACCELOPS_MAX_RANK = 6, ACCELOPS_MAX_REALS = 2 };

enum accelops_dtype { ACCELOPS_FLOAT64, ACCELOPS_FLOAT32, ACCELOPS_FLOAT16, ACCELOPS_BFLOAT16, ACCELOPS_INT64 };

enum accelops_status {
  ACCELOPS_OK,
  ACCELOPS_NEEDS_WORKSPACE,  // nothing ran: call again with `workspace_bytes` at `workspace`
  ACCELOPS_FAILED,
};

struct accelops_tensor {
  int64_t dtype;
  int64_t shape[ACCELOPS_MAX_RANK];
  int64_t strides[ACCELOPS_MAX_RANK];  // in elements
};

struct accelops_call {
  void* data[ACCELOPS_MAX_TENSORS];
  void* stream;
  int64_t device;
  int64_t deterministic;  // whether a GPU must give the same bits on every run
  int64_t threads;        // of a CPU
  void* workspace;
  int64_t workspace_bytes;
  const char* message;  // out: the variant that ran, or why it failed; in static storage
  int64_t tasks;        // out: the fewest pieces that any parallel phase was split into
  int64_t passes;       // out: the most pieces that any block of a GPU took in turn
  struct accelops_tensor tensors[ACCELOPS_MAX_TENSORS];
  const int64_t* integers;
  int64_t integer_count;
  double reals[ACCELOPS_MAX_REALS];
};
