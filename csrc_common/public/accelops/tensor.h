// What the CUDA file of an `operator(..., sources=)` gets from accelops. `docs/tutorial.md` describes it.
//
// That file includes <accelops/operator.h>, which is generated from the operator's declaration and includes this. All
// of it is for the host, and lasts until the entry returns: a kernel takes the pointers and the numbers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace accelops {

namespace detail {

struct Binder;

// The number of T's dtype in `abi.h`.
template <class T, class... Types>
constexpr int place_among() {
  static_assert((std::is_same_v<T, Types> || ...),
                "a tensor holds double, float, __half, __nv_bfloat16, int64_t, int32_t, int16_t, int8_t, uint8_t or "
                "bool; for a vector type, cast the pointer that data<T>() returns");
  constexpr bool matches[] = {std::is_same_v<T, Types>..., true};
  int place = 0;
  while (!matches[place]) ++place;
  return place;
}

template <class T>
constexpr int kDtype = place_among<std::remove_cv_t<T>, double, float, __half, __nv_bfloat16, int64_t, int32_t, int16_t,
                                   int8_t, uint8_t, bool>();

void* allocate(int64_t count, int64_t element_bytes);

}  // namespace detail

// A tensor to read. It is contiguous, starts on a 16-byte boundary, and is never empty.
class Input {
 public:
  // It is false for an optional tensor that was left out, and for a gradient that is not wanted. Such a tensor has no
  // axes and no elements, and its data is null.
  explicit operator bool() const { return data_ != nullptr; }

  int dim() const { return dim_; }
  int64_t size(int axis) const;  // A negative axis counts from the last.
  int64_t nbytes() const { return numel() * element_bytes_; }

  int64_t numel() const {
    int64_t count = data_ ? 1 : 0;
    for (int axis = 0; axis < dim_; ++axis) count *= shape_[axis];
    return count;
  }

  template <class T>
  bool is() const {
    return data_ && dtype_ == detail::kDtype<T>;
  }

  // It throws unless the tensor holds T.
  template <class T>
  const T* data() const {
    return static_cast<const T*>(data_as(detail::kDtype<T>));
  }

 protected:
  void* data_as(int dtype) const;

 private:
  friend struct detail::Binder;

  const char* name_ = "";
  void* data_ = nullptr;
  int64_t shape_[12] = {};  // This is the most axes that `abi.h` has.
  int dim_ = 0;
  int dtype_ = 0;
  int element_bytes_ = 0;
};

// A tensor to write, every element of it. It is not zeroed.
class Output : public Input {
 public:
  template <class T>
  T* data() const {
    return static_cast<T*>(data_as(detail::kDtype<T>));
  }
};

// The type in which to compute on T: double for double, and float for the others.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

namespace detail {
[[noreturn]] void refuse_dispatch(const Input& tensor);
}

// Calls body(T()), where T is the tensor's double, float, __half or __nv_bfloat16.
template <class Body>
void dispatch(const Input& tensor, Body body) {
  if (tensor.is<double>()) {
    body(double());
  } else if (tensor.is<float>()) {
    body(float());
  } else if (tensor.is<__half>()) {
    body(__half());
  } else if (tensor.is<__nv_bfloat16>()) {
    body(__nv_bfloat16());
  } else {
    detail::refuse_dispatch(tensor);
  }
}

// Device memory from PyTorch's allocator, for the work that this call puts into its stream. It is not zeroed.
template <class T>
T* workspace(int64_t count) {
  return static_cast<T*>(detail::allocate(count, sizeof(T)));
}

// Whether `torch.use_deterministic_algorithms` demands the same bits on every run.
bool deterministic();

}  // namespace accelops
