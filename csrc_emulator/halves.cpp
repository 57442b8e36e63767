// 16-bit floats, by their definition.
#include <algorithm>
#include <cmath>

#include "emulator.h"

namespace emulator {

unsigned short round_to(float value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
  const int sign = std::signbit(value) << 15;
  if (!std::isfinite(value)) return std::isnan(value) ? 0x7fff : sign | infinity;
  const int exponent = std::max(value ? std::ilogb(value) : -bias, 1 - bias);
  const int steps = int(std::nearbyint(std::scalbn(std::fabs(double(value)), fraction_bits - exponent)));
  return sign | std::min(((exponent + bias - 1) << fraction_bits) + steps, infinity);
}

Half::operator float() const {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? float(1024 + fraction) * float(1 << exponent) * 0x1p-25f
                                    : float(fraction) * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

}  // namespace emulator
