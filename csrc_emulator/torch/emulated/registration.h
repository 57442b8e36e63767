// Operators are registered while the library loads, where an exception would end the process. Here it leaves a message.
#pragma once

#include <ATen/core/op_registration/op_registration.h>
#include <torch/library.h>

#include <list>
#include <string>

namespace emulator {

struct Registrations {
  std::list<torch::Library> libraries;
  std::list<c10::RegisterOperators> operators;
  std::string error;

  // After a failure, the library has no operator at all.
  template <class Register>
  void attempt(Register add) {
    if (!error.empty()) return;
    try {
      return add();
    } catch (const c10::Error& thrown) {
      error = thrown.what_without_backtrace();
    } catch (const std::exception& thrown) {
      error = thrown.what();
    }
    libraries.clear();
    operators.clear();
  }
};

inline Registrations& registrations() {
  static Registrations all;
  return all;
}

// It stands for `torch::RegisterOperators`.
struct RegisterOperators {
  template <class... Arguments>
  explicit RegisterOperators(Arguments&&... arguments) {
    if constexpr (sizeof...(Arguments) > 0) op(std::forward<Arguments>(arguments)...);
  }

  template <class... Arguments>
  RegisterOperators op(Arguments&&... arguments) {
    registrations().attempt([&] {
      registrations().operators.push_back(c10::RegisterOperators().op(std::forward<Arguments>(arguments)...));
    });
    return RegisterOperators();
  }

  static auto options() { return c10::RegisterOperators::options(); }
};

}  // namespace emulator

namespace torch::detail {

// It stands for the class that `TORCH_LIBRARY` and its kin expand to.
struct EmulatedLibraryInit {
  EmulatedLibraryInit(Library::Kind kind, void (*define)(Library&), const char* space,
                      std::optional<c10::DispatchKey> key, const char* file, uint32_t line) {
    emulator::Registrations& all = emulator::registrations();
    all.attempt([&] { define(all.libraries.emplace_back(kind, space, key, file, line)); });
  }
};

}  // namespace torch::detail

#define TorchLibraryInit EmulatedLibraryInit

extern "C" [[gnu::used, gnu::visibility("default")]] inline const char* accelops_registration_error() {
  return emulator::registrations().error.c_str();
}
