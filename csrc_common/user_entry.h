// The way from a call to the entries of a user's CUDA file, and back to a status. `_user_library.py` is the caller.
//
// One generated file of the library includes this, after the operator's two headers. It goes on to define the three
// `fill` functions, which copy the arguments that the `Reader` has checked into the public structs. Built libraries
// outlive releases, so a change to what is exported here raises the version in `abi.h`.
#pragma once

#include "reader.h"

// An entry that the user's files do not define is null.
#define ACCELOPS_OPTIONAL __attribute__((weak, visibility("hidden")))
ACCELOPS_OPTIONAL void forward(const accelops::Forward& args, cudaStream_t stream);
ACCELOPS_OPTIONAL void backward(const accelops::Backward& args, cudaStream_t stream);
ACCELOPS_OPTIONAL bool supports(const accelops::Inputs& args);

namespace accelops::detail {

using Allocator = void* (*)(int64_t bytes);  // It returns null if it fails.

enum { kRefused = ACCELOPS_FAILED + 1, kUnsupported };  // These go on from `accelops_status`.

constexpr const char* kDtypeNames[] = {"float64", "float32", "float16", "bfloat16", "int64",
                                       "int32",   "int16",   "int8",    "uint8",    "bool"};

struct Running {
  Allocator allocator = nullptr;  // There is none while `supports` is asked.
  bool deterministic = false;
  std::string message;
};

static thread_local Running running;

void expect_an_entry(const char* what) {
  if (!running.allocator) throw std::logic_error(std::string("`supports` cannot use ") + what + "; only an entry can");
}

void* allocate(int64_t count, int64_t element_bytes) {
  expect_an_entry("a workspace");
  if (count < 0 || count > INT64_MAX / element_bytes) {
    throw std::length_error("a workspace cannot have " + std::to_string(count) + " elements");
  }
  void* memory = running.allocator(count * element_bytes);
  if (count && !memory) throw std::bad_alloc();
  return memory;
}

struct Binder {
  static void bind(Input& field, const TensorArgument& given, const char* name) {
    static_assert(sizeof(field.shape_) == sizeof(given.shape));
    field.name_ = name;
    field.data_ = given.data;
    field.dim_ = int(given.rank);
    field.dtype_ = int(given.dtype);
    field.element_bytes_ = int(given.element_bytes());
    for (int axis = 0; axis < field.dim_; ++axis) field.shape_[axis] = given.shape[axis];
  }

  template <class Tensor>
  static void bind(std::vector<Tensor>& field, const TensorList& given, const char* name) {
    for (Index i = 0; i < given.size(); ++i) bind(field.emplace_back(), given[i], name);
  }

  template <class T>
  static void bind(std::vector<T>& field, const List<T>& given, const char*) {
    field.assign(given.begin(), given.end());
  }

  template <class T>
  static void bind(std::optional<std::vector<T>>& field, const std::optional<List<T>>& given, const char* name) {
    if (given) bind(field.emplace(), *given, name);
  }

  template <class T>
  static void bind(T& field, const T& given, const char*) {
    field = given;
  }

  // As in "x holds float16".
  static std::string describe(const Input& tensor) {
    return tensor.name_ + (tensor ? std::string(" holds ") + kDtypeNames[tensor.dtype_] : " is absent from this call");
  }
};

void refuse_dispatch(const Input& tensor) {
  throw std::logic_error(Binder::describe(tensor) + ", so dispatch over another tensor, of a floating-point dtype");
}

void fill(accelops::Inputs& args, const given::Inputs& given);
void fill(Forward& args, const given::ForwardArguments& given);
void fill(Backward& args, const given::BackwardArguments& given);

// No exception may cross the C ABI. body() returns a status.
template <class Body>
int guarded(accelops_call& call, Allocator allocator, Body body) {
  int status = ACCELOPS_FAILED;
  running.allocator = allocator;
  running.deterministic = call.deterministic;
  running.message.clear();
  try {
    status = body();
  } catch (const std::invalid_argument& error) {
    status = kRefused;
    running.message = error.what();
  } catch (const std::exception& error) {
    running.message = error.what();
  } catch (Failure failure) {
    running.message = failure.message;
  } catch (...) {
    running.message = "it threw something that is not a std::exception";
  }
  call.message = running.message.c_str();
  return status;
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or torch, which shares HIP's runtime, would report it again
  throw std::runtime_error(cudaGetErrorString(status));
}

void make_current(const accelops_call& call) {
  int current = -1;
  check(cudaGetDevice(&current));
  if (current != call.device) check(cudaSetDevice(int(call.device)));
}

template <class Given, class Arguments>
int enter(accelops_call& call, Allocator allocator, void (*entry)(const Arguments&, cudaStream_t)) {
  return guarded(call, allocator, [&] {
    Arguments args;
    fill(args, Given(call));
    make_current(call);
    static_cast<void>(cudaGetLastError());  // An earlier call's error is not this one's.
    entry(args, static_cast<cudaStream_t>(call.stream));
    check(cudaGetLastError());
    return ACCELOPS_OK;
  });
}

template <class Given>
int ask(accelops_call& call) {
  return guarded(call, nullptr, [&] {
    accelops::Inputs args;
    fill(args, Given(call));
    return !::supports || ::supports(args) ? int(ACCELOPS_OK) : int(kUnsupported);
  });
}

__global__ void probe(int) {}

}  // namespace accelops::detail

namespace accelops {

int64_t Input::size(int axis) const {
  if (axis >= -dim_ && axis < dim_) return shape_[axis < 0 ? axis + dim_ : axis];
  const std::string reason = data_ ? " has " + std::to_string(dim_) + " axes" : " is absent from this call";
  throw std::out_of_range(name_ + reason + ", so it has no size(" + std::to_string(axis) + ")");
}

void* Input::data_as(int dtype) const {
  detail::expect_an_entry("a tensor's data");
  if (!data_ || dtype == dtype_) return data_;
  throw std::logic_error(detail::Binder::describe(*this) + ", but its data<T>() is asked for " +
                         detail::kDtypeNames[dtype] + "; use accelops::dispatch, or decline the call in `supports`");
}

bool deterministic() {
  detail::expect_an_entry("deterministic()");
  return detail::running.deterministic;
}

}  // namespace accelops

ACCELOPS_EXPORT int accelops_abi_version() { return ACCELOPS_ABI_VERSION; }

ACCELOPS_EXPORT int accelops_has_entry(int is_backward) { return is_backward ? !!::backward : !!::forward; }

// The call's pointers say only which tensors are there.
ACCELOPS_EXPORT int accelops_supports(accelops_call* call, int is_backward) {
  using namespace accelops;
  return is_backward ? detail::ask<given::BackwardArguments>(*call) : detail::ask<given::ForwardArguments>(*call);
}

ACCELOPS_EXPORT int accelops_forward(accelops_call* call, accelops::detail::Allocator allocator) {
  return accelops::detail::enter<accelops::given::ForwardArguments>(*call, allocator, ::forward);
}

ACCELOPS_EXPORT int accelops_backward(accelops_call* call, accelops::detail::Allocator allocator) {
  return accelops::detail::enter<accelops::given::BackwardArguments>(*call, allocator, ::backward);
}

// Whether the driver can run this library's code on the call's device. It launches nothing.
ACCELOPS_EXPORT int accelops_fits(accelops_call* call) {
  return accelops::detail::guarded(*call, nullptr, [&] {
    accelops::detail::make_current(*call);
    cudaFuncAttributes attributes;
    accelops::detail::check(cudaFuncGetAttributes(&attributes, accelops::detail::probe));
    return ACCELOPS_OK;
  });
}
