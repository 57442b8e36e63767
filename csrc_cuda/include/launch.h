// Running kernels: the one `__global__` function, and its grid.
//
// A kernel is a struct of its arguments, with `operator()(Index task)` for one block's piece of the work. `kThreads` is
// its largest block, and `kBlocks` of those must fit a multiprocessor's registers.
#pragma once

#include "block.h"
#include "entry.h"
#include "layouts.h"

namespace accelops {

template <class Kernel>
struct Job {
  Kernel kernel;  // first, where `reread` finds it
  Index tasks;
};

// A block has one task. Out of a loop over tasks, compilers hoist every argument and mask into registers, and AMD's
// then spills them.
template <class Kernel>
__global__ void ACCELOPS_LAUNCH_BOUNDS(Kernel::kThreads, Kernel::kBlocks) run_task(const Job<Kernel> job) {
  const Index task = Index(blockIdx.y) * gridDim.x + blockIdx.x;
  if (task < job.tasks) job.kernel(task);
}

// The base of a kernel that gives each thread an item of its own, as `operator()(Index item)`.
struct PerThread {
  static constexpr int kThreads = 256, kBlocks = 2;
};

template <class Kernel>
struct EachItem {
  static constexpr int kThreads = Kernel::kThreads, kBlocks = Kernel::kBlocks;
  Kernel kernel;
  Index items;

  DEVICE void operator()(Index task) const {
    if (const Index item = task * kThreads + threadIdx.x; item < items) kernel(item);
  }
};

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  static_cast<void>(cudaGetLastError());  // or torch, which shares HIP's runtime, would report it again
  throw Failure{cudaGetErrorString(status)};
}

// It takes a choice's name and its usual answer. `_choices.py` installs one around a thread's call.
using Chooser = int (*)(const char* name, int usually);
Chooser& this_threads_chooser();

class Launch : public LaunchBase {
 public:
  explicit Launch(accelops_call& call) : LaunchBase(call) {
    for (Index i = 0; i < call.tensor_count; ++i) {
      if (reinterpret_cast<uintptr_t>(call.data[i]) % 16) {
        throw Failure{"a tensor does not start on a 16-byte boundary"};
      }
    }
    int current = -1;
    check(cudaGetDevice(&current));
    if (current != call.device) check(cudaSetDevice(int(call.device)));
    processors_ = attribute(cudaDevAttrMultiProcessorCount);
  }

  int attribute(cudaDeviceAttr which) const {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, int(call.device)));
    return value;
  }

  Index processors() const { return processors_; }

  // Whether one atomic instruction adds four floats.
  bool has_vector_atomics() const {
    return hardware::kVectorAtomicsFrom && attribute(cudaDevAttrComputeCapabilityMajor) >= hardware::kVectorAtomicsFrom;
  }

  // So many tasks that the last few do not leave the device idle for long.
  Index enough_tasks() const { return 32 * processors_; }

  // Decides between two plausible designs. `accelops bench` times the other one too, and the tests run both. Ask only
  // where both can serve the call. The answer to "matrix_units" is no until that kernel has matched the other one.
  bool chooses(const char* name, bool usually) const {
    const Chooser chooser = this_threads_chooser();
    return chooser ? chooser(name, usually) : usually;
  }

  void fill(void* data, int byte, Index bytes) { check(cudaMemsetAsync(data, byte, bytes, stream())); }

  void clear(const TensorArgument& tensor) { fill(tensor.data, 0, tensor.bytes()); }

  // The grid has rows, since AMD allows fewer than 2^32 threads along one axis.
  template <class Kernel>
  void blocks(const Kernel& kernel, Index tasks, Index tile_bytes = 0, int threads = Kernel::kThreads) {
    if (threads > Kernel::kThreads) throw Failure{"a block is larger than its kernel's launch bounds"};
    const Index width = greater(even_size(tasks, 2 * enough_tasks()), ceil_div(tasks, kMostGridRows));
    const dim3 grid(unsigned(width), unsigned(ceil_div(tasks, width)));
    call.passes = greater(call.passes, Index(grid.y));
    Job<Kernel> job{kernel, tasks};
    void* arguments[] = {&job};
    check(cudaLaunchKernel(run_task<Kernel>, grid, dim3(threads), arguments, tile_bytes, stream()));
  }

  template <class Kernel>
  void threads(const Kernel& kernel, Index items) {
    blocks(EachItem<Kernel>{kernel, items}, ceil_div(items, Kernel::kThreads));
  }

 private:
  static constexpr Index kMostGridRows = 65535;

  cudaStream_t stream() const { return static_cast<cudaStream_t>(call.stream); }

  Index processors_;
};

// Calls body(access), where `access` gives the tensor type for features like these: Vectors of 16 bytes if a `run` of
// channels divides into them, and otherwise Scalars.
template <class S, class Body>
auto with_widest(const Scalars<S>& features, Index run, Body body) {
  if constexpr (sizeof(S) == 4) {
    if (features.dtype != ACCELOPS_FLOAT32 && run % 8) return body([](Scalars<S> each) { return each; });
    if (features.dtype == ACCELOPS_FLOAT16) return body([](Scalars<S> each) { return each.template as<Float16>(); });
    if (features.dtype == ACCELOPS_BFLOAT16) return body([](Scalars<S> each) { return each.template as<BFloat16>(); });
  }
  if (run % kSpan<S>) return body([](Scalars<S> each) { return each; });
  return body([](Scalars<S> each) { return each.template as<S>(); });
}

}  // namespace accelops
