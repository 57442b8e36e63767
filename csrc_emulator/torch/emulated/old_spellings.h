// What torch has removed, and extensions still use.
#pragma once

#include <ATen/ATen.h>

#ifndef AT_CHECK
#define AT_CHECK TORCH_CHECK
#endif
#ifndef AT_WARN
#define AT_WARN TORCH_WARN
#endif
#ifndef AT_INDEX_ERROR
#define AT_INDEX_ERROR(...) TORCH_CHECK_INDEX(false, __VA_ARGS__)
#endif

namespace detail {

// For `AT_DISPATCH_FLOATING_TYPES(x.type(), ...)`.
inline at::ScalarType scalar_type(const at::DeprecatedTypeProperties& type) { return type.scalarType(); }

}  // namespace detail

struct THCState;

namespace emulator {

inline THCState* thc_state() { return nullptr; }

}  // namespace emulator
