// What a launch would ask of a GPU's memory. `docs/counts.md` defines each count.
#pragma once

#include <array>
#include <unordered_map>

#include "requests.h"

namespace emulator {
namespace {

constexpr unsigned kSectorBytes = 32, kBanks = 32, kBankBytes = 4, kPassBytes = kBanks * kBankBytes;

constexpr uint64_t pieces(uint64_t whole, uint64_t piece) { return (whole + piece - 1) / piece; }

// The distinct bytes that have been touched. Each sector has a word, with a bit for each of its bytes.
class Footprint {
 public:
  void add(uintptr_t address, unsigned bytes) {
    if (!page_ || address / kPageBytes != page_number_) {
      page_number_ = address / kPageBytes;
      page_ = &pages_[page_number_];
    }
    (*page_)[address % kPageBytes / kSectorBytes] |= ((1u << bytes) - 1) << address % kSectorBytes;
    const unsigned inside = kSectorBytes - address % kSectorBytes;
    if (bytes > inside) add(address + inside, bytes - inside);
  }

  uint64_t bytes() const {
    uint64_t total = 0;
    for (const auto& [number, page] : pages_) {
      for (const uint32_t sector : page) total += __builtin_popcount(sector);
    }
    return total;
  }

 private:
  static constexpr uintptr_t kPageBytes = 1 << 16;
  using Page = std::array<uint32_t, kPageBytes / kSectorBytes>;
  std::unordered_map<uintptr_t, Page> pages_;
  uintptr_t page_number_ = 0;
  Page* page_ = nullptr;
};

// `Counts` in `_counts.py` has these in the same order.
struct Counts {
  uint64_t sectors_read, sectors_written, atomic_bytes;
  uint64_t global_passes, shared_passes, bank_conflicts, shuffles, passes;
  uint64_t bytes_read, bytes_written, bytes_updated;
};

// What Python is told of each launch, before it runs and after.
struct Counted {
  const char* kernel;
  dim3 grid, block;
  size_t shared_bytes;
  const void* arguments;
  size_t argument_bytes;
  const Counts* counts;  // It is null before.
};

// Sorts the values, and counts the distinct ones that it leaves at their start.
unsigned distinct(uintptr_t* values, unsigned count) {
  if (!std::is_sorted(values, values + count)) std::sort(values, values + count);
  return std::unique(values, values + count) - values;
}

// Of one launch, whose blocks run on one core.
class Counter {
 public:
  // A copy of a struct takes several instructions, each as wide as its size allows.
  void note(unsigned thread, Space space, Access access, uintptr_t address, size_t bytes, uint64_t call_path) {
    const unsigned width = std::min<size_t>(bytes & -bytes, 16);
    Place* const place = program_.place(call_path, space, access, width);
    for (size_t at = 0; at < bytes; at += width) traces_[thread].push_back({place, address + at});
  }

  void note_shuffle(unsigned bytes, unsigned warp) { counts_.shuffles += pieces(bytes, kBankBytes) * warp / kBanks; }

  // The lanes of this warp are together: at a barrier, at a shuffle or a vote, or at the end of their block.
  void settle(unsigned first, unsigned lanes) {
    each_request(program_, traces_ + first, lanes, [&](const Request& request) {
      if (request.place->space == Space::kShared) return add_shared(request);
      add_global(request);
    });
    for (unsigned lane = 0; lane < lanes; ++lane) traces_[first + lane].clear();
  }

  Counts total() const {
    Counts total = counts_;
    total.passes = total.global_passes + total.shared_passes + total.shuffles;
    total.bytes_read = read_.bytes();
    total.bytes_written = written_.bytes();
    total.bytes_updated = updated_.bytes();
    return total;
  }

 private:
  void add_global(const Request& request) {
    const Access access = request.place->access;
    Footprint& footprint = access == Access::kRead ? read_ : access == Access::kWrite ? written_ : updated_;
    uintptr_t touched[64];
    unsigned count = 0;
    for (const Request::Member& member : request) {
      footprint.add(member.address, request.place->bytes);
      touched[count++] = member.address / kSectorBytes;
    }
    const unsigned sectors = distinct(touched, count);
    counts_.global_passes += pieces(sectors * kSectorBytes, kPassBytes);
    if (access == Access::kRead) counts_.sectors_read += sectors;
    if (access == Access::kWrite) counts_.sectors_written += sectors;
    if (access == Access::kAtomic) counts_.atomic_bytes += count * request.place->bytes;
  }

  // The banks serve as many lanes together as 128 bytes allow. Lanes that want one word share it, but atomics do not.
  void add_shared(const Request& request) {
    const unsigned width = std::max<unsigned>(request.place->bytes, kBankBytes), together = kPassBytes / width;
    for (const Request::Member* member = request.begin(); member != request.end();) {
      const unsigned group = member->lane / together;
      uintptr_t places[kBanks];
      unsigned count = 0;
      for (; member != request.end() && member->lane / together == group; ++member) {
        places[count++] = member->address / width;
      }
      if (request.place->access != Access::kAtomic) count = distinct(places, count);
      uint8_t wanted[kBanks] = {}, passes = 0;
      for (unsigned i = 0; i < count; ++i) passes = std::max(passes, ++wanted[places[i] & (together - 1)]);
      counts_.shared_passes += passes;
      counts_.bank_conflicts += passes - 1;
    }
  }

  Program program_;
  Trace traces_[kMostThreads];
  Counts counts_ = {};
  Footprint read_, written_, updated_;
};

// A memset or a memcpy, which is taken to be perfect.
Counts counts_of_a_copy(size_t read, size_t written) {
  Counts counts = {};
  counts.sectors_read = pieces(read, kSectorBytes);
  counts.sectors_written = pieces(written, kSectorBytes);
  counts.global_passes = pieces(read, kPassBytes) + pieces(written, kPassBytes);
  counts.passes = counts.global_passes;
  counts.bytes_read = read;
  counts.bytes_written = written;
  return counts;
}

}  // namespace
}  // namespace emulator
