// Torch's atomics, for every dtype. Each returns the old value.
#pragma once

#include <ATen/NumericUtils.h>
#include <c10/util/complex.h>
#include <cuda_runtime.h>

#include <type_traits>

// The value's type is not deduced, so that it converts as it does for torch's overloads.
template <class T>
T gpuAtomicAdd(T* address, std::common_type_t<T> value) {
  const auto sum = [=](T old) { return static_cast<T>(old + value); };
  if constexpr (std::is_integral_v<T>) {
    return emulator::atomically(address, sum);
  } else if constexpr (c10::is_complex<T>::value) {
    auto* const parts = reinterpret_cast<typename T::value_type*>(address);
    return T(gpuAtomicAdd(parts, value.real()), gpuAtomicAdd(parts + 1, value.imag()));
  } else {
    return emulator::add_atomically(address, sum);
  }
}

template <class T>
void gpuAtomicAddNoReturn(T* address, std::common_type_t<T> value) {
  gpuAtomicAdd(address, value);
}

template <class T>
T gpuAtomicMul(T* address, std::common_type_t<T> value) {
  return emulator::atomically(address, [=](T old) { return static_cast<T>(old * value); });
}

// A NaN on either side wins.
template <class T>
T gpuAtomicMax(T* address, std::common_type_t<T> value) {
  return emulator::atomically(address, [=](T old) { return at::_isnan(value) || old < value ? value : old; });
}

template <class T>
T gpuAtomicMin(T* address, std::common_type_t<T> value) {
  return emulator::atomically(address, [=](T old) { return at::_isnan(value) || value < old ? value : old; });
}

// The dtypes that CUDA's own `atomicAdd` lacks.
#define EMULATOR_TORCH_ATOMIC_ADD(T) \
  inline T atomicAdd(T* address, T value) { return gpuAtomicAdd(address, value); }
EMULATOR_TORCH_ATOMIC_ADD(at::Half)
EMULATOR_TORCH_ATOMIC_ADD(at::BFloat16)
EMULATOR_TORCH_ATOMIC_ADD(bool)
EMULATOR_TORCH_ATOMIC_ADD(uint8_t)
EMULATOR_TORCH_ATOMIC_ADD(int8_t)
EMULATOR_TORCH_ATOMIC_ADD(int16_t)
EMULATOR_TORCH_ATOMIC_ADD(int64_t)
#undef EMULATOR_TORCH_ATOMIC_ADD
