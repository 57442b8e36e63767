// Global memory: what a kernel may touch, and the checks of each access to it.
#pragma once

#include <link.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "reports.h"

namespace emulator {

void (*before_launch)() = nullptr;

namespace {

struct Segments {
  std::vector<Range> loaded;  // They hold constants, and __device__ and __constant__ variables.
  size_t thread_local_bytes = 0;
};

int take_if_ours(dl_phdr_info* library, size_t, void* found) {
  Segments its;
  bool is_ours = false;
  for (int i = 0; i < library->dlpi_phnum; ++i) {
    const ElfW(Phdr) & segment = library->dlpi_phdr[i];
    const uintptr_t begin = library->dlpi_addr + segment.p_vaddr;
    if (segment.p_type == PT_TLS) its.thread_local_bytes = segment.p_memsz;
    if (segment.p_type != PT_LOAD) continue;
    its.loaded.push_back({begin, begin + segment.p_memsz, bool(segment.p_flags & PF_W)});
    is_ours |= its.loaded.back().holds(uintptr_t(&before_launch), 1);
  }
  if (is_ours) *static_cast<Segments*>(found) = its;
  return is_ours;
}

const Segments& segments() {
  static const Segments ours = [] {
    Segments found;
    dl_iterate_phdr(take_if_ours, &found);
    return found;
  }();
  return ours;
}

// The references to shared memory lie here. The loader does not always say where the segment begins.
Range thread_local_range() {
  const size_t bytes = segments().thread_local_bytes;
  return {uintptr_t(&watched) - bytes, uintptr_t(&watched) + bytes};
}

std::vector<Range> allowed_ranges(Range arguments) {
  if (before_launch) before_launch();
  std::vector<Range> all = device().announced;
  all.insert(all.end(), segments().loaded.begin(), segments().loaded.end());
  all.push_back(arguments);
  for (const auto& [begin, bytes] : device().allocations) all.push_back({uintptr_t(begin), uintptr_t(begin) + bytes});
  std::sort(all.begin(), all.end(), [](const Range& a, const Range& b) { return a.begin < b.begin; });
  std::vector<Range> merged;
  for (const Range& range : all) {
    if (range.begin >= range.end) continue;
    if (merged.empty() || range.begin >= merged.back().end) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

// The range that holds the address, or else the closest.
const Range& nearest(const std::vector<Range>& ranges, uintptr_t address) {
  const auto is_before = [](uintptr_t at, const Range& range) { return at < range.begin; };
  const auto after = std::upper_bound(ranges.begin(), ranges.end(), address, is_before);
  if (after == ranges.begin()) return *after;
  const Range& before = after[-1];
  if (after == ranges.end() || address < before.end) return before;
  return address - before.end < after->begin - address ? before : *after;
}

std::string out_of_bounds(const Range& range, uintptr_t address, size_t bytes, Access access) {
  const std::string what =
      std::string(access == Access::kRead ? "a read" : "a write") + " of " + text(bytes) + " bytes";
  if (range.holds(address, bytes)) return what + " changes a constant";
  if (address < 4096) return what + " is out of bounds, through a null pointer";
  const int64_t offset = address - range.begin;
  const int64_t size = range.end - range.begin;
  if (offset < -size - 4096 || offset > 2 * size + 4096) {
    return what + " is out of bounds, far from any tensor or allocation; its pointer may be the host's, or freed";
  }
  return what + " is out of bounds, at byte " + std::to_string(offset) + " of an allocation of " + text(size);
}

__attribute__((noinline)) void look_for(Worker& worker, uintptr_t address, size_t bytes, Access access) {
  const Range range = [&] {
    const Unwatched unwatched;
    return worker.thread_locals.holds(address, bytes) ? worker.thread_locals : nearest(worker.run->ranges, address);
  }();
  const bool is_inside = address + bytes > address && range.holds(address, bytes);
  if (is_inside && (range.writable || access == Access::kRead)) {
    // An access to a recent range is not looked at, so it could not be counted.
    if (!worker.run->counter) worker.recent[worker.oldest++ % std::size(worker.recent)] = range;
    return;
  }
  // A GPU's allocations have slack, so a read just outside one often goes unnoticed. Within its pages it is safe here.
  const auto what = [&] { return out_of_bounds(range, address, bytes, access); };
  const Range pages = {range.begin & -4096, (range.end + 4095) & -4096};
  if (access != Access::kRead || address + bytes < address || !pages.holds(address, bytes)) fault(worker, what);
  finding(worker, what);
}

void note(Worker& worker, uintptr_t address, size_t bytes, void* call, bool inexact) {
  if (worker.thread_locals.holds(address, bytes)) return;
  const Unwatched unwatched;
  Journal& journal = *worker.run->journal;
  journal.full |= !worker.run->is_a_repeat && journal.writes.size() >= Journal::kMostWrites;
  if (journal.full) return;
  journal.writes.push_back({address, call, worker.block, uint32_t(bytes), uint16_t(worker.self), inexact});
  const char* const data = reinterpret_cast<const char*>(address);
  journal.before.insert(journal.before.end(), data, data + bytes);
}

__attribute__((always_inline)) inline bool is_recent(const Worker& worker, uintptr_t address, size_t bytes,
                                                     Access access) {
#pragma GCC unroll 8
  for (const Range& range : worker.recent) {
    if (address < range.end && range.holds(address, bytes)) return access == Access::kRead || range.writable;
  }
  return false;
}

}  // namespace

void allow(const void* begin, size_t bytes) {
  const std::lock_guard<std::recursive_mutex> hold(device().lock);
  device().announced.push_back({uintptr_t(begin), uintptr_t(begin) + bytes});
}

void forget() {
  const std::lock_guard<std::recursive_mutex> hold(device().lock);
  device().announced.clear();
}

// It starts as NaN, so that what nothing has written shows.
void* allocate(size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, 256, std::max<size_t>(bytes, 1))) return nullptr;
  std::memset(data, 0xff, bytes);
  const std::lock_guard<std::recursive_mutex> hold(device().lock);
  device().allocations[data] = bytes;
  return data;
}

bool release(void* address) {
  const std::lock_guard<std::recursive_mutex> hold(device().lock);
  if (!device().allocations.erase(address)) return false;
  std::free(address);
  return true;
}

void check_extent(const void* begin, size_t bytes, const char* function) {
  if (kOwnKernels) return;
  const std::lock_guard<std::recursive_mutex> hold(device().lock);
  const Range range = nearest(allowed_ranges({}), uintptr_t(begin));
  if (!range.holds(uintptr_t(begin), 1) || bytes <= range.end - uintptr_t(begin)) return;
  throw Fault(std::string(function) + " of " + text(bytes) + " bytes is out of bounds, as only " +
              text(range.end - uintptr_t(begin)) + " are left in its allocation");
}

}  // namespace emulator
