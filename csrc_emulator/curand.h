// cuRAND is not emulated. Its header may be included and its types named, but a call is an error.
#pragma once

#include "cuda_runtime.h"
#include "refusals.h"

using curandGenerator_t = struct curandGenerator_st*;
enum curandStatus_t { CURAND_STATUS_SUCCESS };

EMULATOR_REFUSED(curandStatus_t, curandCreateGenerator, "cuRAND")
EMULATOR_REFUSED(curandStatus_t, curandDestroyGenerator, "cuRAND")
EMULATOR_REFUSED(curandStatus_t, curandGenerateNormal, "cuRAND")
EMULATOR_REFUSED(curandStatus_t, curandGenerateUniform, "cuRAND")
