// Read before each .cu file, whether or not it uses torch.
#pragma once

#include <cuda_runtime.h>

// `_extension.py` says why GCC calls this in place of `__builtin_unreachable`.
extern "C" [[gnu::used]] inline void __ubsan_handle_builtin_unreachable(void*) {
  emulator::fail("it has reached code that is marked as unreachable");
}
