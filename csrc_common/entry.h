// The way from a call to a kernel and back to a status, which is the same on every device.
//
// An operator's namespace has `forward<S>(launch, arguments)` and `backward<S>(launch, arguments)`, where S is the type
// that sums are kept in. Each returns the name of the variant that ran, or throws a `Failure`.
#pragma once

#include <exception>
#include <new>
#include <string>

#include "reader.h"

namespace accelops {

struct NeedsWorkspace {};

// Each device's `Launch` adds its way of running things in parallel to this.
class LaunchBase {
 public:
  explicit LaunchBase(accelops_call& call) : call(call), available_(call.workspace ? call.workspace_bytes : 0) {
    call.workspace_bytes = 0;
    call.tasks = 0;
    call.passes = 0;
  }

  accelops_call& call;

  // Ask once, before anything runs: without enough the call ends here, and is made again. The caller remembers the
  // size, so only the first of like calls pays for the exception.
  template <class T>
  T* workspace(Index count) {
    call.workspace_bytes = count * sizeof(T);
    if (call.workspace_bytes > available_) throw NeedsWorkspace{};
    return static_cast<T*>(call.workspace);
  }

 private:
  const Index available_;
};

// No exception may cross the C ABI. body() returns the call's message.
template <class Body>
int status_of(accelops_call& call, Body body) {
  try {
    call.message = body();
    return ACCELOPS_OK;
  } catch (NeedsWorkspace) {
    return ACCELOPS_NEEDS_WORKSPACE;
  } catch (Failure failure) {
    call.message = failure.message;
  } catch (const std::bad_alloc&) {
    call.message = "out of memory for a thread's tile; use fewer threads or smaller inputs";
  } catch (const std::exception& error) {
    static thread_local std::string message;
    message = error.what();
    call.message = message.c_str();
  }
  return ACCELOPS_FAILED;
}

template <class Launch, class Arguments>
using EntryPoint = const char* (*)(Launch&, const Arguments&);

template <class Launch, class Arguments>
int enter(accelops_call& call, EntryPoint<Launch, Arguments> in_float, EntryPoint<Launch, Arguments> in_double) {
  return status_of(call, [&] {
    const Arguments arguments(call);
    Launch launch(call);
    return (call.dtype == ACCELOPS_FLOAT64 ? in_double : in_float)(launch, arguments);
  });
}

}  // namespace accelops

#define ACCELOPS_FORWARD(name)                                                                      \
  ACCELOPS_EXPORT int accelops_##name(accelops_call* call) {                                        \
    return accelops::enter(*call, accelops::name::forward<float>, accelops::name::forward<double>); \
  }

#define ACCELOPS_BACKWARD(name)                                                                       \
  ACCELOPS_EXPORT int accelops_##name##_backward(accelops_call* call) {                               \
    return accelops::enter(*call, accelops::name::backward<float>, accelops::name::backward<double>); \
  }

#define ACCELOPS_ENTRY_POINTS(name) \
  ACCELOPS_FORWARD(name)            \
  ACCELOPS_BACKWARD(name)
