#pragma once

#include "../csrc_common/cuda/math_constants.h"
