// The emulator's runtime, of which each library has a copy. It checks, runs and reports launches.
//
// Its parts are headers, so that the checks of an access are inlined into their hooks.
#define EMULATOR_READ_ONLY
#include <cxxabi.h>

#include "abi.h"
#include "runtime/hooks.h"
#include "runtime/repeats.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(...)
#define ASAN_UNPOISON_MEMORY_REGION(...)
#endif

EMULATOR_ON_EACH_CORE uint3 threadIdx, blockIdx, blockDim, gridDim;
EMULATOR_ON_EACH_CORE int warpSize = EMULATED_WARP;

namespace emulator {
namespace {

std::string refusal(const Launch& launch) {
  const dim3 grid = launch.grid, block = launch.block;
  const bool is_too_deep = block.x > kMostThreads || block.y > kMostThreads || block.z > (kIsAmd ? kMostThreads : 64);
  if (!volume(block) || is_too_deep || volume(block) > kMostThreads) {
    return "a block has no threads, or more than 1024, or more than 64 along z: it is " + text(block);
  }
  const uint64_t most_blocks = kIsAmd ? UINT32_MAX / block.x : INT32_MAX;  // AMD counts threads, in 32 bits.
  if (!volume(grid) || grid.x > most_blocks || grid.y > 65535 || grid.z > 65535) {
    return "a grid has no blocks, or too many: it is " + text(grid) + ", and the most is (" + text(most_blocks) +
           ", 65535, 65535)";
  }
  if (launch.shared_bytes <= device().permitted_shared) return "";
  return "a block asks for too much shared memory: " + text(launch.shared_bytes) + " bytes, where the most is " +
         text(device().permitted_shared) +
         (kIsAmd ? "" : "; cudaFuncSetAttribute raises that up to " + text(kMostShared));
}

Checks checks() {
  const char* const variable = std::getenv("ACCELOPS_EMULATOR_CHECKS");
  const std::string name = device().checks.empty() && variable ? variable : device().checks;
  if (name == "" || name == "basic") return Checks::kBasic;
  if (name == "strict") return Checks::kStrict;
  if (name == "all") return Checks::kAll;
  throw Fault("ACCELOPS_EMULATOR_CHECKS is '" + name + "'; set it to basic, strict or all");
}

// `cudaLaunchKernel` knows its kernel only by an address and by the types of its parameters.
Kernel& kernel_of(const Launch& launch) {
  if (kOwnKernels || !launch.function) return launch.kernel;
  static std::map<const void*, Kernel*> by_address;
  Kernel*& kernel = by_address[launch.function];
  if (!kernel) kernel = &enrol(strdup(name_of(launch).c_str()));
  return *kernel;
}

Worker& join(Run& run) {
  Worker& worker = own_worker();
  const Launch& launch = run.launch;
  worker.run = &run;
  worker.thread_index = &threadIdx;
  worker.failed = false;
  worker.spins = 0;
  worker.run_time = ++worker.time;
  worker.count = volume(launch.block);
  uint3 index = {};
  for (unsigned i = 0; i < worker.count; ++i) {
    worker.threads[i].index = index;
    if (++index.x < launch.block.x) continue;
    index = index.y + 1 < launch.block.y ? uint3{0, index.y + 1, index.z} : uint3{0, 0, index.z + 1};
  }
  gridDim = launch.grid;
  blockDim = launch.block;
  warpSize = run.warp;
  std::fill(std::begin(worker.recent), std::end(worker.recent), Range{});
  worker.thread_locals = thread_local_range();
  begin_shared(worker);
  return worker;
}

// Where a barrier is missing, some thread is as far ahead of the others as it can be.
void run_own_kernel(Run& run) {
  Worker& worker = join(run);
  own_launch.worker = &worker;
  own_launch.stacks = worker.stacks.range();
  own_launch.checked_reads = run.counter ? Range{0, UINTPTR_MAX} : worker.shared.range();
  Variable& shared = dynamic_variable(worker);
  own_launch.dynamic_shared = worker.shared.data() + shared.begin;
  ASAN_POISON_MEMORY_REGION(worker.shared.data() + shared.end, kMostShared);
  in_order(run.order, volume(run.launch.grid), [&](uint64_t block) {
    clear(worker, shared);
    run_block(worker, block);
    return !worker.failed;
  });
  ASAN_UNPOISON_MEMORY_REGION(worker.shared.data() + shared.end, kMostShared);
  own_launch.worker = nullptr;
  exclusive::end_launch();
}

// The cores take the blocks in order, so a block may wait for an earlier one.
void run_grid(Run& run) {
  const Launch& launch = run.launch;
  const uint64_t blocks = volume(launch.grid);
  const uint64_t chunk = std::clamp<uint64_t>(blocks / 1024, 1, 1 + 4096 / volume(launch.block));
  std::atomic<uint64_t> next = 0;
  std::atomic<bool> out_of_memory = false;
#pragma omp parallel if (blocks > 1 && !run.journal && !run.counter)
  try {
    Worker& worker = join(run);
    for (uint64_t begin = 0; !worker.failed && (begin = next.fetch_add(chunk)) < blocks;) {
      for (uint64_t i = begin; i < std::min(begin + chunk, blocks) && !worker.failed; ++i) {
        const uint64_t block = run.order == Order::kDescending ? blocks - 1 - i : i;
        worker.failed = block > run.faulty_block;
        if (!worker.failed) run_block(worker, block);
      }
    }
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  if (out_of_memory) throw Fault("the emulator is out of memory; it reserves 400 MB of address space for each core");
}

// Throws if the launch writes something else in this order and with this warp size. `cause` begins that message.
void require_the_same(const Run& first, Order order, unsigned warp, const std::string& cause) {
  Journal journal;
  Run second{first.launch, first.checks, order, warp, true, &journal, first.ranges};
  const std::optional<Write> change = repeat(*first.journal, journal, warp != first.warp, [&] { run_grid(second); });
  if (second.gave_up_waiting) return;
  if (second.fault) throw Fault(cause + ", " + described(*second.fault, first.launch));
  if (!change) return;
  const Report report{cause + ", this write leaves another value", change->block, change->thread, {}, {change->call}};
  throw Fault(described(report, first.launch));
}

void run_again(const Run& first) {
  if (first.journal->full) {
    return warn(title(first.launch) + ", writes too much to be run again in another order; check it on smaller inputs");
  }
  const std::string lanes = first.read_an_absent_lane ? ", or on a shuffle from a lane that takes no part" : "";
  require_the_same(first, Order::kDescending, first.warp,
                   "the result depends on the order of the threads" + lanes + ": in reverse order");
  if (first.checks != Checks::kAll || first.launch.knows_its_warp) return;
  const unsigned other = first.warp == 32 ? 64 : 32;
  require_the_same(first, first.order, other, "the result depends on the warp size: with " + text(other) + " lanes");
}

// accelops' own kernels are all one function, and differ in the type of its parameter.
void report_counts(const Launch& launch, const Kernel& kernel, const Counts* counts) {
  const std::unique_ptr<char, void (*)(void*)> type(
      kOwnKernels ? abi::__cxa_demangle(kernel.name, nullptr, nullptr, nullptr) : nullptr, std::free);
  const size_t argument_bytes = launch.arguments_end ? launch.arguments_end - launch.arguments_begin : 0;
  const Counted counted{type ? type.get() : kernel.name,
                        launch.grid,
                        launch.block,
                        launch.shared_bytes,
                        reinterpret_cast<const void*>(launch.arguments_begin),
                        argument_bytes,
                        counts};
  device().count(&counted);
}

}  // namespace

void launch(const Launch& launch) {
  if (watched) fail("a kernel launches another, which the emulator does not model");
  const std::lock_guard<std::recursive_mutex> hold(device().lock);
  if (const std::string reason = refusal(launch); !reason.empty()) {
    throw Fault("a device would refuse " + title(launch) + ": " + reason);
  }
  use_stream(launch.stream);
  Kernel& kernel = kernel_of(launch);
  ++kernel.launches;
  Journal journal;
  // The counters learn a kernel's loops from its first lanes, so a count repeats only in a fixed order.
  const Order order = kOwnKernels && !device().count ? Order::kShuffled : Order::kAscending;
  Run run{launch, kOwnKernels ? Checks::kBasic : checks(), order, EMULATED_WARP};
  const auto counter = device().count ? std::make_unique<Counter>() : nullptr;
  run.counter = counter.get();
  if (counter) report_counts(launch, kernel, nullptr);
  if (kOwnKernels) {
    run_own_kernel(run);
  } else {
    run.ranges = allowed_ranges({launch.arguments_begin, launch.arguments_end});
    run.journal = run.checks == Checks::kBasic ? nullptr : &journal;
    run_grid(run);
  }
  if (run.fault) throw Fault(described(*run.fault, launch));
  for (const auto& each : run.findings) warn(described(each.second, launch));
  if (run.journal) run_again(run);
  if (!counter) return;
  const Counts counts = counter->total();
  report_counts(launch, kernel, &counts);
}

void count_copy(const char* function, size_t read, size_t written) {
  const std::lock_guard<std::recursive_mutex> hold(device().lock);
  const Counts counts = counts_of_a_copy(read, written);
  const Counted counted{function, {}, {}, 0, nullptr, 0, &counts};
  if (device().count) device().count(&counted);
}

// With few, small cases outgrow a grid that is sized by them.
int multiprocessors() { return device().multiprocessors ? device().multiprocessors : kOwnKernels ? 1 : 4; }

Kernel& enrol(const char* name) {
  const std::lock_guard<std::recursive_mutex> hold(device().lock);
  return device().kernels.emplace_back(Kernel{name, 0});
}

void use_stream(void* stream) { device().last_stream = stream; }

// A launch does not say which function it runs, so one kernel's permission counts for all of the library's.
void permit_shared(size_t bytes) { device().permitted_shared = std::max(device().permitted_shared, bytes); }

}  // namespace emulator

// A line for each launch in the source, with its count and the kernel's name.
ACCELOPS_EXPORT const char* accelops_emulator_launches() {
  const std::lock_guard<std::recursive_mutex> hold(emulator::device().lock);
  static thread_local std::string lines;
  lines.clear();
  for (const emulator::Kernel& each : emulator::device().kernels) {
    lines += std::to_string(each.launches) + " " + each.name + "\n";
  }
  return lines.c_str();
}

// A null level leaves the choice to the environment.
ACCELOPS_EXPORT void accelops_emulator_set_checks(const char* level) {
  const std::lock_guard<std::recursive_mutex> hold(emulator::device().lock);
  emulator::device().checks = level ? level : "";
}

// With a null function it stops counting. Only GCC can be told to keep the access of a vector whole.
ACCELOPS_EXPORT bool accelops_emulator_set_count(void (*count)(const void*), int multiprocessors) {
#ifdef __clang__
  return false;
#else
  const std::lock_guard<std::recursive_mutex> hold(emulator::device().lock);
  emulator::device().count = count;
  emulator::device().multiprocessors = multiprocessors;
  return true;
#endif
}

ACCELOPS_EXPORT void accelops_emulator_set_warn(void (*warn)(const char*)) { emulator::device().warn = warn; }
ACCELOPS_EXPORT void accelops_emulator_allow(const void* begin, size_t bytes) { emulator::allow(begin, bytes); }
ACCELOPS_EXPORT void accelops_emulator_forget() { emulator::forget(); }
ACCELOPS_EXPORT void* accelops_emulator_last_stream() { return emulator::device().last_stream; }
