#pragma once

#include "../csrc_common/cuda/cuComplex.h"
