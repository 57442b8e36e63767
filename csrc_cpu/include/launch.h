// Running a kernel: its threads and their memory.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <new>
#include <optional>
#include <vector>

#include "entry.h"
#include "simd.h"

namespace accelops {

constexpr Index kCacheLine = 64;
template <class T>
constexpr Index kLine = kCacheLine / sizeof(T);  // A cache line has this many elements.

struct Uncleared {};

// A thread's own tile of memory, aligned, and zeroed unless it is `Uncleared`. Anything that grows with the operands is
// workspace instead.
template <class T>
class Buffer {
 public:
  Buffer(Index count, Uncleared) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  explicit Buffer(Index count) : Buffer(count, {}) { std::fill_n(data_, count, T{}); }
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kAlignment); }
  operator T*() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  T* data_;
};

// A pitch of an odd number of cache lines, so that a tile's rows spread over all of the cache's sets.
template <class T>
constexpr Index pitch_for(Index columns) {
  return (ceil_div(columns, kLine<T>) | 1) * kLine<T>;
}

class Launch : public LaunchBase {
 public:
  explicit Launch(accelops_call& call) : LaunchBase(call), threads_(call.threads) {}

  // A small workspace comes from the heap here, since a tensor for it would cost a tiny call a tenth of its time.
  template <class T>
  T* workspace(Index count) {
    const Index bytes = count * sizeof(T);
    if (bytes == 0 || bytes > kSmallWorkspace) return LaunchBase::workspace<T>(count);
    call.workspace = static_cast<char*>(small_workspace_.emplace(bytes, Uncleared{}));
    call.workspace_bytes = bytes;
    return static_cast<T*>(call.workspace);
  }

  // Waking the pool takes longer than this many multiply-adds do.
  void expect_work(double multiply_adds) { threads_ = multiply_adds < 1e5 ? 1 : call.threads; }
  Index threads() const { return threads_; }

  // Whether like tasks of this number keep every thread busy to the end.
  bool balanced(Index tasks) const { return tasks % threads_ == 0 || tasks >= 3 * threads_; }

  // Each thread that gets a task calls make_worker() once, and the result for each of its tasks. It takes its own run
  // of neighbouring tasks first, and then helps with the others'. Tasks own disjoint outputs, so no result depends on
  // which thread ran which.
  //
  // Thread i has the i'th run, as it has in PyTorch's loops. What the layer before has made is then in its own cache.
  template <class MakeWorker>
  void parallel(Index tasks, MakeWorker make_worker) {
    call.tasks = call.tasks ? std::min(call.tasks, tasks) : tasks;
    struct alignas(kCacheLine) Counter {
      std::atomic<Index> taken{0};
    };
    const Index runs = std::min(threads_, tasks);
    std::vector<Counter> counters(runs);
    std::atomic<bool> out_of_memory{false};
    const auto drain = [&](Index run) {
      Index exhausted = 0;
      const auto take = [&]() -> Index {
        for (; exhausted < runs; ++exhausted) {
          const Range own = piece(tasks, runs, run % runs);
          if (const Index task = own.begin + counters[run % runs].taken++; task < own.end) return task;
          ++run;
        }
        return -1;
      };
      try {
        if (Index task = take(); task >= 0) {
          for (auto worker = make_worker(); task >= 0; task = take()) worker(task);
        }
      } catch (const std::bad_alloc&) {
        out_of_memory = true;
      }
    };
    if (runs == 1) {
      drain(0);
    } else {
      // Always the whole team: OpenMP ends and restarts torch's threads when the team's size changes.
#pragma omp parallel num_threads(int(threads_))
      drain(omp_get_thread_num());
    }
    if (out_of_memory) throw std::bad_alloc();
  }

  // As `parallel`, for items too small to be a task each.
  template <class MakeWorker>
  void parallel_runs(Index items, MakeWorker make_worker) {
    const Index tasks = std::min(items, 16 * threads_);
    parallel(tasks, [&] {
      return [&, worker = make_worker()](Index task) mutable {
        const Range run = piece(items, tasks, task);
        for (Index item = run.begin; item < run.end; ++item) worker(item);
      };
    });
  }

 private:
  static constexpr Index kSmallWorkspace = 32 << 10;

  Index threads_;
  std::optional<Buffer<char>> small_workspace_;
};

}  // namespace accelops
