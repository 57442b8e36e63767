// What the runtime keeps: one device, with a worker for each core, which runs one block at a time.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <vector>

#include "../emulator.h"

namespace emulator {
namespace {

enum class Checks { kBasic, kStrict, kAll };
enum class Order { kAscending, kDescending, kShuffled };
enum class Access : uint8_t { kNone, kRead, kWrite, kAtomic };

struct Range {
  uintptr_t begin = 0, end = 0;
  bool writable = true;
  bool holds(uintptr_t address, size_t bytes) const { return address >= begin && address + bytes <= end; }
  bool holds(uintptr_t address) const { return address - begin < end - begin; }
};

// Address space, of which only the pages that are used take memory. They start as zeros.
class Reserved {
 public:
  explicit Reserved(size_t bytes) : bytes_(bytes) {
    data_ = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
    madvise(data_, bytes, MADV_NOHUGEPAGE);
  }
  Reserved(const Reserved&) = delete;
  ~Reserved() { munmap(data_, bytes_); }
  char* data() const { return static_cast<char*>(data_); }
  uintptr_t offset(uintptr_t address) const { return address - uintptr_t(data_); }
  bool holds(uintptr_t address) const { return offset(address) < bytes_; }
  Range range() const { return {uintptr_t(data_), uintptr_t(data_) + bytes_}; }

 private:
  size_t bytes_;
  void* data_;
};

// A fault, or a finding. Its text is put together after the launch, since finding source lines is slow.
struct Report {
  std::string what;
  uint64_t block = 0;
  unsigned thread = 0;
  Site site = {};
  std::vector<void*> calls;  // They stand in for a missing site.
  void* other_call = nullptr;
};

struct Write {
  uintptr_t address;
  void* call;
  uint64_t block;
  uint32_t bytes;
  uint16_t thread;
  bool inexact;
};

// What a run has written to global memory, so that it can be undone.
struct Journal {
  static constexpr size_t kMostWrites = 1 << 25;
  std::deque<Write> writes;
  std::vector<char> before;
  bool inexact = false;  // A floating-point sum was taken in the order of the threads.
  bool full = false;
};

class Counter;

// One pass over a launch's grid.
struct Run {
  const Launch& launch;
  Checks checks;
  Order order;
  unsigned warp;
  bool is_a_repeat = false;
  Journal* journal = nullptr;
  std::vector<Range> ranges = {};  // They are sorted, and do not overlap.
  Counter* counter = nullptr;

  std::mutex lock = {};
  std::optional<Report> fault = {};
  std::atomic<uint64_t> faulty_block = UINT64_MAX;
  std::map<const void*, Report> findings = {};  // It has the first of each kind.
  std::atomic<bool> read_an_absent_lane = false, gave_up_waiting = false;
};

enum class State : uint8_t { kNew, kReady, kYielded, kAtExchange, kAtBarrier, kEnded };

struct Thread {
  void* registers;  // This is its stack pointer while it waits.
  char* stack_top;
  uint3 index;
  Access last_shared;  // This and the next count since the thread last waited.
  uint8_t polls;
  uint64_t synced;  // This is the time of its last exchange.
  Site site;
  Offer offer;
  Answer answer;
};

// What is known of one byte of shared memory.
struct Cell {
  uint64_t written, read;  // These are times.
  void* write_call;
  uint16_t writer, first_reader, last_reader;
  bool atomic;
};

struct Variable {
  const char* name;
  size_t begin, end;            // They are places in the worker's shared memory.
  uint64_t run = 0, block = 0;  // These are the times at which the last ones to use it began.
};

struct Worker {
  // Stacks a power of two apart would all compete for one set of the cache.
  static constexpr size_t kStackBytes = (256 << 10) - 320, kBelowStacks = 8 << 20;
  static constexpr size_t kSharedBytes = 4 << 20, kGap = 256;

  Run* run = nullptr;
  bool failed = false;
  uint64_t block = 0;
  unsigned count = 0, self = 0;  // These count the threads of the block, and name the running one.
  char* stack_top = nullptr;
  uint3* thread_index = nullptr;  // Finding a thread-local variable takes a call.

  State states[kMostThreads];
  Thread threads[kMostThreads];
  unsigned queue[64], queued = 0;  // These lanes of the warp have yet to take their turn.
  unsigned ended = 0, yielded = 0, exchanging = 0;
  Votes votes = {};
  uint64_t spins = 0;
  void* scheduler = nullptr;

  Reserved stacks{kBelowStacks + kMostThreads * (kStackBytes + 320)};
  char* free_stacks[kMostThreads];
  unsigned free_count = 0, stacks_taken = 0;

  // Time steps at each block, barrier and exchange.
  uint64_t time = 0, run_time = 0, block_time = 0, barrier_time = 0;
  Reserved shared{kSharedBytes}, cells{kSharedBytes * sizeof(Cell)};
  std::deque<Variable> variables;  // The first is the dynamic shared memory.
  Variable* owners[kSharedBytes / kGap] = {};
  size_t static_bytes = 0;
  size_t grain = 4;  // No access has been narrower, so one cell stands for this many bytes.

  Range recent[8];
  unsigned oldest = 0;
  Range thread_locals;
};

// A kernel's own code is running on this core, and its accesses are checked.
thread_local Worker* watched = nullptr;

// accelops' own kernels have one worker, so what they need most often can be found without a thread-local variable.
struct {
  Worker* worker = nullptr;
  void* dynamic_shared = nullptr;
  Range stacks;
  Range checked_reads;
} own_launch;

// The compiler takes memset and its kin to read no variable of ours, and would move this store past them.
void watch(Worker* worker) {
  asm volatile("" ::: "memory");
  watched = worker;
  asm volatile("" ::: "memory");
}

// Goes around the runtime's calls of library code, which the linker may have taken from a kernel's object file.
class Unwatched {
 public:
  Unwatched() : before_(watched) { watch(nullptr); }
  ~Unwatched() { watch(before_); }

 private:
  Worker* before_;
};

struct Device {
  std::recursive_mutex lock;
  std::deque<Kernel> kernels;
  std::vector<Range> announced;
  std::map<void*, size_t> allocations;
  size_t permitted_shared = kUsualShared;
  std::string checks;
  void (*warn)(const char*) = nullptr;
  void* last_stream = nullptr;
  int multiprocessors = 0;  // With none, it has the usual few.
  void (*count)(const void* counted) = nullptr;
};

// It is never destroyed, since a static object of the user's may free its memory at exit.
Device& device() {
  static Device* const only = new Device;
  return *only;
}

// accelops' own kernels run on one core, so one worker serves them whichever thread launches.
Worker& own_worker() {
  if constexpr (kOwnKernels) {
    static Worker* const only = new Worker;
    return *only;
  }
  thread_local const auto worker = std::make_unique<Worker>();
  return *worker;
}

uint3 unflattened(uint64_t flat, dim3 sizes) {
  return {unsigned(flat % sizes.x), unsigned(flat / sizes.x % sizes.y), unsigned(flat / sizes.x / sizes.y)};
}

uint64_t volume(dim3 sizes) { return uint64_t(sizes.x) * sizes.y * sizes.z; }

}  // namespace
}  // namespace emulator
