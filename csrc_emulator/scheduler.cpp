// Running a grid: one block at a time, with a fiber for each thread, in an order that is shuffled at every level.
//
// A thread runs until it reaches a barrier or a shuffle, or ends. So where a barrier is missing, some thread is as far
// ahead of the others as it can be. The caller holds a lock: there is one device.
#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "abi.h"
#include "emulator.h"
#include "fiber.h"
#include "memory.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kWarp = EMULATED_WARP;

enum class State { kReady, kAtShuffle, kAtBarrier, kEnded };

struct Thread {
  void* stack;
  State state;
  const char* file;  // of its barrier
  int line;
  uint64_t offered, received;
  unsigned source;  // lane
};

Thread threads[memory::kMostThreads];
void* scheduler;
const Launch* current;
const char* fault;
void* last_stream;
std::minstd_rand random_bits;

std::deque<Record>& records() {
  static std::deque<Record> all;
  return all;
}

// The threads of the warp that have yet to take their turn.
unsigned waiting[kWarp], waiting_count;

// Straight to the next lane: it stands at the same place in the code, so the processor predicts its returns.
void hand_over(void** from) {
  if (!waiting_count || fault) return accelops_switch_fiber(from, scheduler);
  threadIdx.x = waiting[--waiting_count];
  accelops_switch_fiber(from, threads[threadIdx.x].stack);
}

void pause(State state) {
  Thread& self = threads[threadIdx.x];
  self.state = state;
  hand_over(&self.stack);
}

void thread_main() {
  current->thread(current->kernel, current->argument);
  if (!memory::end_thread(threadIdx.x)) fail("two threads wrote to one address of global memory without an atomic");
  pause(State::kEnded);
}

// Calls body(i) for 0..count, from a random start in random steps, until a fault.
template <class Body>
void in_any_order(unsigned count, Body body) {
  unsigned at = random_bits() % count, step = random_bits() % count;
  while (std::gcd(step, count) != 1) step = (step + 1) % count;
  for (unsigned i = 0; i < count && !fault; ++i) {
    body(at);
    at = at + step < count ? at + step : at + step - count;
  }
}

// Until the next barrier, or the end.
void run_warp(unsigned first, unsigned lanes) {
  Thread* const warp = threads + first;
  for (;;) {
    waiting_count = 0;
    in_any_order(lanes, [&](unsigned lane) { waiting[waiting_count++] = first + lane; });
    hand_over(&scheduler);
    const unsigned shuffling =
        std::count_if(warp, warp + lanes, [](Thread& t) { return t.state == State::kAtShuffle; });
    if (fault || !shuffling) return;
    if (shuffling < kWarp) {
      fault = "only some lanes of a warp reached a shuffle";
      return;
    }
    for (unsigned lane = 0; lane < lanes; ++lane) warp[lane].received = warp[warp[lane].source].offered;
  }
}

void run_block(unsigned count) {
  memory::begin_block();
  for (unsigned i = 0; i < count; ++i) threads[i] = {new_fiber(memory::stack_top(i), thread_main)};
  do {
    in_any_order((count + kWarp - 1) / kWarp,
                 [&](unsigned warp) { run_warp(warp * kWarp, std::min(kWarp, count - warp * kWarp)); });
    const auto with_the_first = [](const Thread& t) {
      return t.state == threads->state &&
             (t.state == State::kEnded || (t.file == threads->file && t.line == threads->line));
    };
    if (!fault && !std::all_of(threads, threads + count, with_the_first)) {
      fault = "only some threads of a block reached a barrier";
    }
  } while (!fault && threads->state != State::kEnded);
}

const char* refusal(const Launch& launch) {
  const dim3 grid = launch.grid, block = launch.block;
  if (grid.y * grid.z * block.y * block.z != 1) return "the emulator has only one dimension";
  if (!block.x || block.x > memory::kMostThreads) return "a block has no threads, or more than 1024";
  const uint64_t most_blocks = kWarp == 32 ? INT32_MAX : UINT32_MAX / block.x;  // AMD counts threads, in 32 bits
  if (!grid.x || grid.x > most_blocks) return "a grid has no blocks, or too many";
  return launch.shared_bytes > memory::kMostShared ? "a block asks for too much shared memory" : nullptr;
}

}  // namespace

Record& enrol(const char* name) { return records().emplace_back(Record{name, 0}); }

void use_stream(void* stream) { last_stream = stream; }

const char* launch(const Launch& launch, Record& record) {
  fault = refusal(launch);
  if (fault) return fault;
  ++record.launches;
  current = &launch;
  gridDim = launch.grid;
  blockDim = launch.block;
  memory::begin_launch(launch.shared_bytes);
  in_any_order(gridDim.x, [](unsigned block) {
    blockIdx.x = block;
    run_block(blockDim.x);
  });
  memory::end_launch();
  return fault;
}

void barrier(const char* file, int line) {
  threads[threadIdx.x].file = file;
  threads[threadIdx.x].line = line;
  pause(State::kAtBarrier);
}

uint64_t shuffle(uint64_t bits, unsigned lane, unsigned width, unsigned flipped) {
  if (width > kWarp || width & (width - 1) || flipped >= kWarp) fail("a shuffle reaches outside the warp");
  Thread& self = threads[threadIdx.x];
  self.offered = bits;
  self.source = ((threadIdx.x % kWarp & -width) + (lane & (width - 1))) ^ flipped;
  pause(State::kAtShuffle);
  return self.received;
}

void fail(const char* message) {
  fault = message;
  pause(State::kEnded);
  __builtin_unreachable();
}

}  // namespace emulator

// For the tests: a line for each kernel, with its number of launches and its mangled name.
ACCELOPS_EXPORT const char* accelops_emulator_launches() {
  static std::string lines;
  lines.clear();
  for (const emulator::Record& each : emulator::records())
    lines += std::to_string(each.launches) + " " + each.name + "\n";
  return lines.c_str();
}

ACCELOPS_EXPORT void* accelops_emulator_last_stream() { return emulator::last_stream; }
