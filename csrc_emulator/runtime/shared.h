// Shared memory: where its variables lie, and the checks of each access to it.
//
// The variables lie apart, so that an overrun of one meets a gap and not the next. They start each block as NaN.
#pragma once

#include <cstring>

#include "scheduler.h"

namespace emulator {
namespace {

Variable& add_variable(Worker& worker, const char* name, size_t bytes) {
  const size_t last_end = worker.variables.size() > 1 ? worker.variables.back().end : 2 * kMostShared;
  const size_t begin = worker.variables.empty() ? 4096 : (last_end / Worker::kGap + 5) * Worker::kGap;
  Variable& variable = worker.variables.emplace_back(Variable{name, begin, begin + bytes});
  for (size_t at = begin; at < variable.end; at += Worker::kGap) worker.owners[at / Worker::kGap] = &variable;
  return variable;
}

Variable& dynamic_variable(Worker& worker) {
  if (worker.variables.empty()) add_variable(worker, "the block's shared memory", kMostShared);
  return worker.variables.front();
}

void begin_shared(Worker& worker) {
  Variable& dynamic = dynamic_variable(worker);
  dynamic.end = dynamic.begin + worker.run->launch.shared_bytes;
  dynamic.run = worker.run_time;
  worker.static_bytes = 0;
}

void clear(Worker& worker, Variable& variable) {
  const Unwatched unwatched;
  std::memset(worker.shared.data() + variable.begin, 0xff, variable.end - variable.begin);
  variable.block = worker.block_time;
}

// Only the variables that a kernel touches count towards its limit.
__attribute__((noinline)) void first_use(Worker& worker, Variable& variable) {
  clear(worker, variable);
  if (variable.run == worker.run_time) return;
  variable.run = worker.run_time;
  worker.static_bytes += variable.end - variable.begin;
  const size_t dynamic = worker.run->launch.shared_bytes;
  const size_t most =
      dynamic <= device().permitted_shared && device().permitted_shared > kUsualShared ? kMostShared : kUsualShared;
  if (worker.static_bytes <= kUsualShared && worker.static_bytes + dynamic <= most) return;
  fault(worker, [&] {
    return "a device would refuse this launch: a block has too much shared memory, " + text(worker.static_bytes) +
           " bytes of static and " + text(dynamic) + " of dynamic";
  });
}

[[noreturn]] void outside_shared(Worker& worker, size_t place, size_t bytes, Access access) {
  fault(worker, [&] {
    const Variable* nearest = &worker.variables.front();
    for (const Variable& each : worker.variables) {
      if (each.begin <= place + 2 * Worker::kGap) nearest = &each;
    }
    const std::string side = place < nearest->begin ? "before the start of " : "past the end of ";
    return std::string(access == Access::kRead ? "a read" : "a write") + " of " + text(bytes) +
           " bytes is out of bounds, " + side + nearest->name + ": it is at byte " +
           std::to_string(int64_t(place - nearest->begin)) + " of " + text(nearest->end - nearest->begin);
  });
}

// Whether nothing orders the running thread after what another did at that time.
bool races_with(const Worker& worker, unsigned other, uint64_t time, bool is_volatile) {
  if (time < worker.barrier_time || other == worker.self) return false;
  if ((other ^ worker.self) >= worker.run->warp) return true;
  // Volatile accesses are the old way to sum within a warp. Its lanes do move in step here, as AMD's do.
  const bool in_step = is_volatile && (kIsAmd || !is_strict(*worker.run));
  return !in_step && time >= worker.threads[worker.self].synced;
}

void refine(Worker& worker) {
  Cell* const cells = reinterpret_cast<Cell*>(worker.cells.data());
  for (const Variable& variable : worker.variables) {
    for (size_t at = variable.begin; at < variable.end; ++at) cells[at] = cells[at & -worker.grain];
  }
  worker.grain = 1;
}

struct SharedAccess {
  const Variable& variable;
  Access kind;
  bool is_volatile;
  void* call;
};

std::string place_in(const Variable& variable, size_t place) {
  return "byte " + text(place - variable.begin) + " of " + variable.name;
}

void check_cell(Worker& worker, size_t place, const SharedAccess& access) {
  Cell& cell = reinterpret_cast<Cell*>(worker.cells.data())[place];
  const auto thread = [&](unsigned flat) { return "thread " + text(worker.threads[flat].index); };
  const bool both_atomic = cell.atomic && access.kind == Access::kAtomic;
  // Threads that run one statement often all store the same flag. If they do not, a repeat in another order shows it.
  const bool same_store = access.kind == Access::kWrite && cell.write_call == access.call;
  if (!both_atomic && !same_store && races_with(worker, cell.writer, cell.written, access.is_volatile)) {
    const auto what = [&] {
      return std::string("a barrier is missing: nothing orders this ") +
             (access.kind == Access::kRead ? "read of" : "write to") + " shared memory, at " +
             place_in(access.variable, place) + ", after the write of " + thread(cell.writer);
    };
    finding(worker, what, {}, cell.write_call);
  }
  if (access.kind == Access::kRead) {
    // A barrier orders the first reader before what follows, and so does an exchange if it is in this warp.
    const bool in_this_warp = (cell.first_reader ^ worker.self) < worker.run->warp;
    const bool has_synced = in_this_warp && cell.read < worker.threads[worker.self].synced;
    if (cell.read < worker.barrier_time || has_synced) cell.first_reader = worker.self;
    cell.last_reader = worker.self;
    cell.read = worker.time;
    return;
  }
  for (const unsigned reader : {cell.first_reader, cell.last_reader}) {
    if (!races_with(worker, reader, cell.read, access.is_volatile)) continue;
    finding(worker, [&] {
      return "a barrier is missing: nothing orders this write to shared memory, at " +
             place_in(access.variable, place) + ", after the read of " + thread(reader);
    });
  }
  cell.written = worker.time;
  cell.write_call = access.call;
  cell.writer = worker.self;
  cell.atomic = access.kind == Access::kAtomic;
}

void check_shared(Worker& worker, size_t place, size_t bytes, Access kind, bool is_volatile, void* call) {
  Variable* const variable = worker.owners[place / Worker::kGap];
  if (!variable || place + bytes > variable->end) {
    if (kOwnKernels || kind != Access::kRead) outside_shared(worker, place, bytes, kind);
    const auto what = [] { return "a read of shared memory is out of bounds"; };
    return is_strict(*worker.run) ? outside_shared(worker, place, bytes, kind) : finding(worker, what);
  }
  if (kOwnKernels) return;

  // Hardware keeps a block's threads roughly in step, and much code relies on it. So all threads finish their reads
  // before any goes on to write, and the other way round.
  Thread& self = worker.threads[worker.self];
  if (kind != Access::kAtomic && self.last_shared != kind) {
    if (self.last_shared != Access::kNone) yield(worker);
    self.last_shared = kind;
  }
  if (variable->block != worker.block_time) first_use(worker, *variable);
  if ((place | bytes) & (worker.grain - 1)) refine(worker);

  // A struct's padding is never written, so a read counts as uninitialised only if all of it is.
  bool is_initialised = kind == Access::kWrite;
  const Cell* const cells = reinterpret_cast<Cell*>(worker.cells.data());
  for (size_t at = place; !is_initialised && at < place + bytes; at += worker.grain) {
    is_initialised = cells[at].written >= worker.block_time;
  }
  if (!is_initialised) {
    finding(worker, [&] {
      return "a read of uninitialised shared memory, at " + place_in(*variable, place) +
             ": no thread has written it yet, or a barrier is missing";
    });
  }
  for (size_t at = place; at < place + bytes; at += worker.grain) {
    check_cell(worker, at, {*variable, kind, is_volatile, call});
  }
}

}  // namespace

void* dynamic_shared() {
  if (kOwnKernels && own_launch.dynamic_shared) return own_launch.dynamic_shared;
  Worker& worker = watched ? *watched : own_worker();
  const Unwatched unwatched;
  return worker.shared.data() + dynamic_variable(worker).begin;
}

void* static_shared(size_t bytes, const char* name) {
  Worker& worker = watched ? *watched : own_worker();
  dynamic_shared();  // It comes first.
  if (worker.variables.back().end + 2 * kMostShared + bytes > Worker::kSharedBytes) {
    fail("the library's kernels have more than 3 MB of static shared memory in all, which the emulator cannot hold");
  }
  const Unwatched unwatched;
  return worker.shared.data() + add_variable(worker, name, bytes).begin;
}

}  // namespace emulator
