// Code includes this more often than it copies. A call of memcpy_async does not compile.
#pragma once

#include "../cooperative_groups.h"
