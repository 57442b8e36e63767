// Putting the accesses that a warp's lanes have made, each in its own time, back together as the warp's requests.
//
// Lanes that are at one place in the code make one request. Where they have taken different branches, those that are
// behind go first, until they meet the others again.
#pragma once

#include <algorithm>

#include "state.h"

namespace emulator {
namespace {

enum class Space : uint8_t { kGlobal, kShared, kShuffle };

struct Event {
  const void* call;
  uintptr_t address;
  uint8_t bytes;
  Access access;
  Space space;
};

using Trace = std::vector<Event>;

// The events of one lane that are in no request yet.
struct Remaining {
  const Event *next, *end;

  // It looks only so far ahead, since lanes that differ by more than that are in different loops.
  ptrdiff_t distance_to(const void* call) const {
    constexpr ptrdiff_t kFar = 256;
    const Event* const last = next + std::min(end - next, kFar);
    const Event* const found = std::find_if(next, last, [=](const Event& event) { return event.call == call; });
    return found == last ? kFar : found - next;
  }

  // In a loop each of two lanes will come to the other's place, but the one that is behind has the shorter way.
  bool is_behind(const Remaining& other) const {
    if (next->call == other.next->call) return false;
    const ptrdiff_t own = distance_to(other.next->call), others = other.distance_to(next->call);
    return own != others ? own < others : end - next > other.end - other.next;
  }
};

// One instruction of a warp. Its members are in the order of their lanes.
struct Request {
  struct Member {
    unsigned lane;
    uintptr_t address;
  };
  Event leader;
  Member members[64];
  unsigned count;

  const Member* begin() const { return members; }
  const Member* end() const { return members + count; }
};

// Calls body(request) for each request that the traces of a warp's lanes make up.
template <class Body>
void each_request(const Trace* traces, unsigned lanes, Body body) {
  Remaining remaining[64];
  for (unsigned lane = 0; lane < lanes; ++lane) {
    remaining[lane] = {traces[lane].data(), traces[lane].data() + traces[lane].size()};
  }
  for (Request request;; body(request)) {
    const Remaining* last = nullptr;
    for (const Remaining* each = remaining; each < remaining + lanes; ++each) {
      if (each->next != each->end && (!last || each->is_behind(*last))) last = each;
    }
    if (!last) return;
    request.leader = *last->next;
    request.count = 0;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      Remaining& own = remaining[lane];
      if (own.next == own.end || own.next->call != request.leader.call) continue;
      if (own.next->space != request.leader.space || own.next->bytes != request.leader.bytes) continue;
      request.members[request.count++] = {lane, own.next->address};
      ++own.next;
    }
  }
}

}  // namespace
}  // namespace emulator
