#pragma once

#include "../csrc_common/cuda/cuda_bf16.h"
