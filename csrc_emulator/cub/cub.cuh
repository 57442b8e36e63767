// The commonest pieces of CUB. Any other is an unknown name to the compiler.
#pragma once

#include "block.h"
#include "device.h"
#include "warp.h"
