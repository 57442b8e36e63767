// Runs kernels of a library for another processor family, under qemu, for `foreign.py`.
//
// A request on standard input is a series of blocks: the kernel's name, the call, each array that the call points to,
// and the address and the content of each tensor's storage. The answer on standard output is the status, what the call
// reports, and those storages again.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <vector>

#include "abi.h"

struct alignas(64) Line {
  char bytes[64];
};

struct Block {
  std::vector<Line> lines;
  int64_t bytes;
};

std::deque<Block> blocks;  // of the current request

// A block starts with its size, which is negative for a null pointer. The process ends when its input does.
template <class T>
T* receive() {
  int64_t bytes;
  if (!std::fread(&bytes, sizeof bytes, 1, stdin)) std::exit(0);
  if (bytes < 0) return nullptr;
  blocks.push_back({std::vector<Line>(bytes / sizeof(Line) + 1), bytes});
  if (bytes && !std::fread(blocks.back().lines.data(), bytes, 1, stdin)) std::exit(1);
  return reinterpret_cast<T*>(blocks.back().lines.data());
}

void serve(void* library) {
  const auto kernel = reinterpret_cast<int (*)(accelops_call*)>(dlsym(library, receive<char>()));
  accelops_call& call = *receive<accelops_call>();
  call.tensors = receive<accelops_tensor>();
  call.lengths = receive<int64_t>();
  accelops_option* const options = receive<accelops_option>();
  call.options = options;
  for (int64_t i = 0; i < call.option_count; ++i) {
    options[i].integers = receive<int64_t>();
    options[i].reals = receive<double>();
    options[i].text = receive<char>();
  }
  std::vector<const Block*> storages;
  for (int64_t i = 0; i < call.tensor_count; ++i) {
    if (!call.data[i]) continue;
    const uintptr_t offset = reinterpret_cast<uintptr_t>(call.data[i]) - *receive<uintptr_t>();
    call.data[i] = receive<char>() + offset;
    storages.push_back(&blocks.back());
  }
  std::vector<Line> workspace(call.workspace_bytes / sizeof(Line) + 1);
  if (call.workspace) call.workspace = workspace.data();
  call.message = "";

  const int64_t status = kernel(&call);
  const int64_t answer[] = {status, call.workspace_bytes, call.tasks, call.passes};
  char message[256] = {};
  std::snprintf(message, sizeof message, "%s", call.message);
  std::fwrite(answer, sizeof answer, 1, stdout);
  std::fwrite(message, sizeof message, 1, stdout);
  for (const Block* storage : storages) std::fwrite(storage->lines.data(), storage->bytes, 1, stdout);
  std::fflush(stdout);
}

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  if (!library) {
    std::fprintf(stderr, "%s\n", dlerror());
    return 1;
  }
  for (;;) {
    serve(library);
    blocks.clear();
  }
}
