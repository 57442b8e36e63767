// Torch's own header needs one that only its builds with CUDA have.
#pragma once

#define C10_CUDA_API
#define C10_COMPILE_TIME_MAX_GPUS 16
