// Runs kernels of a library for another processor family, under qemu, for `foreign.py`.
//
// A request on standard input is the kernel's name, the call, its integers, and the memory around each of its tensors.
// The answer on standard output is the status, the call, its message, and that memory again.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "abi.h"

struct Request {
  char kernel[64];
  struct {
    int64_t bytes, offset;  // of a tensor's whole storage, and of its first element in that
  } memory[ACCELOPS_MAX_TENSORS];
  accelops_call call;
};

struct alignas(64) Line {
  char bytes[64];
};

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return std::fprintf(stderr, "%s\n", dlerror()), 1;
  for (Request request; std::fread(&request, sizeof request, 1, stdin); std::fflush(stdout)) {
    accelops_call& call = request.call;
    std::vector<Line> storages[ACCELOPS_MAX_TENSORS], workspace(call.workspace_bytes / sizeof(Line) + 1);
    std::vector<int64_t> integers(call.integer_count);
    if (!std::fread(integers.data(), sizeof(int64_t), integers.size(), stdin)) return 1;
    const int64_t* theirs = std::exchange(call.integers, integers.data());
    for (int i = 0; i < ACCELOPS_MAX_TENSORS; ++i) {
      const auto [bytes, offset] = request.memory[i];
      storages[i].resize(bytes / sizeof(Line) + 1);
      if (bytes && !std::fread(storages[i].data(), bytes, 1, stdin)) return 1;
      call.data[i] = bytes ? storages[i][0].bytes + offset : nullptr;
    }
    if (call.workspace) call.workspace = workspace.data();
    const int64_t status = reinterpret_cast<int (*)(accelops_call*)>(dlsym(library, request.kernel))(&call);
    call.integers = theirs;
    char message[256] = {};
    std::snprintf(message, sizeof message, "%s", call.message ? call.message : "");
    std::fwrite(&status, sizeof status, 1, stdout);
    std::fwrite(&call, sizeof call, 1, stdout);
    std::fwrite(message, sizeof message, 1, stdout);
    for (int i = 0; i < ACCELOPS_MAX_TENSORS; ++i) std::fwrite(storages[i].data(), request.memory[i].bytes, 1, stdout);
  }
}
