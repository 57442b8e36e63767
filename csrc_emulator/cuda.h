// CUDA's driver API is not here, but much code includes its header for the version, or for nothing.
#pragma once

#include "cuda_runtime.h"

#define CUDA_VERSION CUDART_VERSION
