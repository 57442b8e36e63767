// Tensor cores are not emulated. Their namespace may be used, but it is empty.
#pragma once

#include "cuda_bf16.h"

namespace nvcuda::wmma {}
