// Deformable attention's levels, for every device. Their sizes are in `shapes`, or else in `spatial_shapes`.
#pragma once

#include "arguments.h"

namespace accelops::ms_deform_attn {

// Where the next level starts. Nobody has checked a tensor's sizes: from a wrong one on, this is past `pixels`.
ANYWHERE constexpr Index after_level(Index start, Index height, Index width, Index pixels) {
  constexpr Index kMostSide = 16000000;
  const bool sane = start <= pixels && height > 0 && height <= kMostSide && width > 0 && width <= kMostSide;
  return sane ? start + height * width : pixels + 1;
}

}  // namespace accelops::ms_deform_attn
