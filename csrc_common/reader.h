// The types of a kernel's named arguments, and how a generated header fills them from a call.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "abi.h"
#include "index.h"

namespace accelops {

// Throwing this fails the call. The message must be in static storage.
struct Failure {
  const char* message;
};

// The dtype of float or of double.
template <class T>
constexpr int kDtype = sizeof(T) == 8 ? ACCELOPS_FLOAT64 : ACCELOPS_FLOAT32;

// It is false if the tensor is left out or not needed.
struct TensorArgument : accelops_tensor {
  void* data;

  explicit operator bool() const { return data != nullptr; }

  Index element_bytes() const {
    static constexpr unsigned char kBytes[] = {8, 4, 2, 2, 8, 4, 2, 1, 1, 1};  // in the order of `accelops_dtype`
    return kBytes[dtype];
  }

  Index elements() const {
    Index count = 1;
    for (Index axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }

  Index bytes() const { return data ? elements() * element_bytes() : 0; }
};

// Lists are views of the call, so they allocate nothing and last only as long as it does.
struct TensorList {
  const accelops_tensor* tensors;
  void* const* data;
  Index count;

  Index size() const { return count; }
  TensorArgument operator[](Index i) const { return {tensors[i], data[i]}; }
};

template <class T>
struct List {
  const T* values;
  Index count;

  Index size() const { return count; }
  const T& operator[](Index i) const { return values[i]; }
  const T* begin() const { return values; }
  const T* end() const { return values + count; }
};

// Hands out a call's tensors in order, and its options in order. A library may have been built from a header that no
// longer matches its operator, so a wrong count or kind fails the call before anything is read past an array's end.
class Reader {
 public:
  explicit Reader(const accelops_call& call) : call_(call) {}

  void tensor(TensorArgument& field) { field = take_tensors(1)[0]; }

  void list(TensorList& field) {
    expect(lengths_ < call_.length_count);
    field = take_tensors(call_.lengths[lengths_++]);
  }

  void gradients(TensorList& field, const TensorList& operand) { field = take_tensors(operand.size()); }

  template <class T>
  void option(T& field) {
    expect(options_ < call_.option_count);
    convert(call_.options[options_++], field);
  }

  void finish() const {
    expect(tensors_ == call_.tensor_count && lengths_ == call_.length_count && options_ == call_.option_count);
  }

 private:
  static void expect(bool matches) {
    if (!matches) throw Failure{"its arguments are not those of its header; generate that again, and rebuild"};
  }

  TensorList take_tensors(Index count) {
    expect(count >= 0 && count <= call_.tensor_count - tensors_);
    const TensorList taken{call_.tensors + tensors_, call_.data + tensors_, count};
    tensors_ += count;
    return taken;
  }

  template <class T>
  static auto values(const accelops_option& option) {
    if constexpr (std::is_floating_point_v<T>) {
      expect(option.reals);
      return option.reals;
    } else {
      expect(option.integers);
      return option.integers;
    }
  }

  template <class T>
  static void convert(const accelops_option& option, T& field) {
    expect(option.count == 1);
    field = T(*values<T>(option));
  }

  template <class T, size_t N>
  static void convert(const accelops_option& option, std::array<T, N>& field) {
    expect(option.count == N);
    for (size_t i = 0; i < N; ++i) field[i] = T(values<T>(option)[i]);
  }

  template <class T>
  static void convert(const accelops_option& option, List<T>& field) {
    field = {values<T>(option), option.count};
  }

  static void convert(const accelops_option& option, std::string_view& field) {
    expect(option.text);
    field = {option.text, size_t(option.count)};
  }

  template <class T>
  static void convert(const accelops_option& option, std::optional<T>& field) {
    if (option.count != ACCELOPS_ABSENT) convert(option, field.emplace());
  }

  const accelops_call& call_;
  Index tensors_ = 0, lengths_ = 0, options_ = 0;  // that have been handed out
};

}  // namespace accelops
