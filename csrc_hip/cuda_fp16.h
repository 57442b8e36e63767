#pragma once

#include "../csrc_common/cuda/cuda_fp16.h"
