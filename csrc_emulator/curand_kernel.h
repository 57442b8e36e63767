// cuRAND is not emulated. Its header may be included and its types named, but a call is an error.
#pragma once

#include "cuda_runtime.h"
#include "refusals.h"

struct curandState {};
struct curandStatePhilox4_32_10_t {};
using curandState_t = curandState;

EMULATOR_REFUSED(void, curand_init, "cuRAND")
EMULATOR_REFUSED(unsigned, curand, "cuRAND")
EMULATOR_REFUSED(float, curand_normal, "cuRAND")
EMULATOR_REFUSED(float, curand_uniform, "cuRAND")
EMULATOR_REFUSED(float4, curand_normal4, "cuRAND")
EMULATOR_REFUSED(float4, curand_uniform4, "cuRAND")
