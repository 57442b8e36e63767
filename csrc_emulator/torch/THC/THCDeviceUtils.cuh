#pragma once

#include <ATen/cuda/DeviceUtils.cuh>

template <class T>
T THCCeilDiv(T count, T size) {
  return (count + size - 1) / size;
}

template <class T>
T THCRoundUp(T count, T size) {
  return THCCeilDiv(count, size) * size;
}
