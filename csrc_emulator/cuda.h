// CUDA's driver API is not emulated, but much code includes its header for the version, or for nothing.
#pragma once

#include "cuda_runtime.h"

#ifdef CUDART_VERSION
#define CUDA_VERSION CUDART_VERSION
#endif
