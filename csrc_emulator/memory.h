// What the scheduler tells the checks of memory.
#pragma once

#include <cstddef>

namespace emulator::memory {

constexpr size_t kMostShared = EMULATED_WARP == 32 ? 48 << 10 : 64 << 10;
constexpr size_t kMostThreads = 1024, kStackBytes = 64 << 10;

char* stack_top(size_t thread);

void begin_launch(size_t shared_bytes);
void begin_block();
bool end_thread(size_t thread);  // false if another thread of the launch has written where this one did
void end_launch();

}  // namespace emulator::memory
