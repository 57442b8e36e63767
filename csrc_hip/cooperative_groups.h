#pragma once

#include "../csrc_common/cuda/cooperative_groups.h"
