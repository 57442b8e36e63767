// cuBLAS is not emulated. Its header may be included and its types named, but a call is an error.
#pragma once

#include "cuda_runtime.h"
#include "refusals.h"

using cublasHandle_t = struct cublasContext*;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_OP_C };

EMULATOR_REFUSED(cublasStatus_t, cublasCreate, "cuBLAS")
EMULATOR_REFUSED(cublasStatus_t, cublasDestroy, "cuBLAS")
EMULATOR_REFUSED(cublasStatus_t, cublasSetStream, "cuBLAS")
EMULATOR_REFUSED(cublasStatus_t, cublasDgemm, "cuBLAS")
EMULATOR_REFUSED(cublasStatus_t, cublasHgemm, "cuBLAS")
EMULATOR_REFUSED(cublasStatus_t, cublasSgemm, "cuBLAS")
EMULATOR_REFUSED(cublasStatus_t, cublasSgemmStridedBatched, "cuBLAS")
EMULATOR_REFUSED(cublasStatus_t, cublasSgemv, "cuBLAS")
EMULATOR_REFUSED(cublasStatus_t, cublasGemmEx, "cuBLAS")
