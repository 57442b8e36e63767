// The one calling convention of every native kernel. `_library.py` mirrors it; raise the version with any change.
//
// A library exports `int accelops_<kernel>(accelops_call*)` for each kernel, and returns an `accelops_status`. Kernels
// do not index these arrays: they read the named fields of a header that `_header.py` generates for their operator.
//
// Forward has these tensors: the operands, and then the results. Backward has a gradient for each result, the operands,
// the saved results, and then a gradient for each operand. A list lies flat in its place, as do its gradients. The
// caller has checked them all, no input is empty, and outputs are dense. A tensor that is left out or not needed has
// null data.
//
// A GPU's library takes contiguous tensors on 16-byte boundaries, and channels-last ones only where it asks for them
// (see `layouts.h`). It never allocates or synchronises, and leaves `device` current.
#pragma once

#include <stdint.h>

#define ACCELOPS_ABI_VERSION 4
#define ACCELOPS_EXPORT extern "C" __attribute__((visibility("default")))

enum { ACCELOPS_MAX_RANK = 12, ACCELOPS_ABSENT = -1 };

enum accelops_dtype {
  ACCELOPS_FLOAT64,
  ACCELOPS_FLOAT32,
  ACCELOPS_FLOAT16,
  ACCELOPS_BFLOAT16,
  ACCELOPS_INT64,
  ACCELOPS_INT32,
  ACCELOPS_INT16,
  ACCELOPS_INT8,
  ACCELOPS_UINT8,
  ACCELOPS_BOOL,
};

enum accelops_status {
  ACCELOPS_OK,
  ACCELOPS_NEEDS_WORKSPACE,  // nothing ran: call again with `workspace_bytes` at `workspace`
  ACCELOPS_FAILED,
};

// Sizes and strides past the rank are zero. So is everything here for a tensor that is left out.
struct accelops_tensor {
  int64_t dtype;
  int64_t rank;
  int64_t shape[ACCELOPS_MAX_RANK];
  int64_t strides[ACCELOPS_MAX_RANK];  // in elements
};

// A scalar is a list of one, and a pair is (h, w). Each pointer is null unless the values have that form.
struct accelops_option {
  int64_t count;  // of the values, or of a string's bytes; or ACCELOPS_ABSENT
  const int64_t* integers;
  const double* reals;  // integers are here too, since Python lets one stand for a real
  const char* text;     // in UTF-8
};

struct accelops_call {
  const struct accelops_tensor* tensors;
  int64_t tensor_count;
  const int64_t* lengths;  // of each operand that is a list
  int64_t length_count;
  const struct accelops_option* options;
  int64_t option_count;
  int64_t dtype;  // of the features, which decides whether sums are kept in float or in double
  void* stream;
  int64_t device;
  int64_t deterministic;  // whether a GPU must give the same bits on every run
  int64_t threads;        // of a CPU
  void* workspace;
  int64_t workspace_bytes;  // in: what `workspace` holds; out: what the kernel needs
  const char* message;      // out: the variant that ran, or why it failed; in static storage
  int64_t tasks;            // out: the fewest pieces that any parallel phase was split into
  int64_t passes;           // out: the most rows that any grid of a GPU had
  void* data[];             // of each tensor; inline, so that a call costs its caller one allocation
};
