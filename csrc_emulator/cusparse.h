// cuSPARSE is not emulated. Its header may be included and its types named, but a call is an error.
#pragma once

#include "cuda_runtime.h"
#include "refusals.h"

using cusparseHandle_t = struct cusparseContext*;
enum cusparseStatus_t { CUSPARSE_STATUS_SUCCESS };

EMULATOR_REFUSED(cusparseStatus_t, cusparseCreate, "cuSPARSE")
EMULATOR_REFUSED(cusparseStatus_t, cusparseDestroy, "cuSPARSE")
EMULATOR_REFUSED(cusparseStatus_t, cusparseSetStream, "cuSPARSE")
