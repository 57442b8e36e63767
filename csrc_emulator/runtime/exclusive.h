// The rule for accelops' own kernels: no two threads of a launch write one address, except with atomics.
#pragma once

#include <bitset>
#include <unordered_map>
#include <vector>

#include "state.h"

namespace emulator {
namespace {
namespace exclusive {

constexpr uintptr_t kPage = 1 << 16, kGrain = 2;  // That is the smallest element.

struct Writes {
  std::vector<Range> by_thread[kMostThreads];
  std::unordered_map<uintptr_t, std::bitset<kPage / kGrain>> by_the_ended;
};

Writes& writes() {
  static Writes all;
  return all;
}

void note(unsigned thread, uintptr_t address, size_t bytes) {
  std::vector<Range>& own = writes().by_thread[thread];
  if (own.empty() || own.back().end != address) own.push_back({address, address});
  own.back().end += bytes;
}

template <class Body>
void each_grain(const std::vector<Range>& own, Body body) {
  uintptr_t page = 0;
  std::bitset<kPage / kGrain>* bits = nullptr;
  for (const Range& write : own) {
    for (uintptr_t at = write.begin; at < write.end; at += kGrain) {
      if (!bits || at / kPage != page) {
        page = at / kPage;
        bits = &writes().by_the_ended[page];
      }
      body((*bits)[at % kPage / kGrain]);
    }
  }
}

// Whether no other thread of the launch has written where this one did.
bool end_thread(unsigned thread) {
  const Unwatched unwatched;
  std::vector<Range>& own = writes().by_thread[thread];
  bool alone = true;
  each_grain(own, [&](auto bit) { alone &= !bit; });
  each_grain(own, [](auto bit) { bit = true; });
  own.clear();
  return alone;
}

void end_launch() {
  writes().by_the_ended.clear();
  for (std::vector<Range>& own : writes().by_thread) own.clear();
}

}  // namespace exclusive
}  // namespace
}  // namespace emulator
