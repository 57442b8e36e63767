// A pixel of a map, or a size, for the kernels that work in tiles.
#pragma once

#include "launch.h"

namespace accelops {

constexpr Index kMostSide = 1 << 30;  // of a tiled map, so that a position with its padding is an int

struct Point {
  int y, x;
};

}  // namespace accelops
