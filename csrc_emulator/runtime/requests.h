// Putting the accesses that a warp's lanes have made, each in its own time, back together as the warp's requests.
//
// Lanes that are at one place in the code make one request. Where they have taken different branches, those at the
// earliest place go first, and a lane that starts a loop's next turn waits for those that are still in its last.
// The host's compiler lays code out as it likes, so the order of the places and the loops are learnt from the lanes.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "state.h"

namespace emulator {
namespace {

enum class Space : uint8_t { kGlobal, kShared };

// A place in the code, with what it does there.
struct Place {
  Space space;
  Access access;
  unsigned bytes;
  int rank = -1;                    // It has none until a lane's trace has been learnt.
  const Place* loop_end = nullptr;  // This is the last place from which a lane has come back here.
};

struct Event {
  Place* place;
  uintptr_t address;
};

using Trace = std::vector<Event>;

// The places of one kernel, in the order of its source.
class Program {
 public:
  Place* place(uint64_t call_path, Space space, Access access, unsigned bytes) {
    const uint64_t key = call_path ^ (bytes << 4 | unsigned(space) << 2 | unsigned(access));
    auto& recent = recent_[key % std::size(recent_)];
    if (recent.first != key) recent = {key, &places_.try_emplace(key, Place{space, access, bytes}).first->second};
    return recent.second;
  }

  void learn(const Trace& trace) {
    const Place *previous = nullptr, *furthest = nullptr;
    for (auto event = trace.begin(); event != trace.end(); ++event) {
      Place& place = *event->place;
      if (place.rank < 0) {
        // A new place is in a branch that leads to the next known one, or else it lies past all that the lane has seen.
        const auto known = std::find_if(event, trace.end(), [](const Event& each) { return each.place->rank >= 0; });
        const bool is_a_branch = known != trace.end() && (!previous || known->place->rank > previous->rank);
        insert(place, is_a_branch ? known->place->rank : furthest ? furthest->rank + 1 : int(order_.size()));
      }
      if (previous && place.rank <= previous->rank && (!place.loop_end || place.loop_end->rank < previous->rank)) {
        place.loop_end = previous;
      }
      if (!furthest || place.rank > furthest->rank) furthest = &place;
      previous = &place;
    }
  }

 private:
  void insert(Place& place, int rank) {
    order_.insert(order_.begin() + rank, &place);
    for (size_t i = rank; i < order_.size(); ++i) order_[i]->rank = i;
  }

  std::unordered_map<uint64_t, Place> places_;
  std::pair<uint64_t, Place*> recent_[1021] = {};
  std::vector<Place*> order_;
};

// The events of one lane that are in no request yet.
struct Lane {
  const Event *next, *end;
  bool has_turned = false;  // It has gone back to the start of a loop.

  // The lane with the lowest goes first. One that has turned stands just past its loop's end.
  std::pair<int, int> standing() const {
    const Place& place = *next->place;
    return has_turned ? std::pair(place.loop_end->rank, place.rank) : std::pair(place.rank, -1);
  }
};

// One instruction of a warp. Its members are in the order of their lanes.
struct Request {
  struct Member {
    unsigned lane;
    uintptr_t address;
  };
  const Place* place;
  Member members[64];
  unsigned count;

  const Member* begin() const { return members; }
  const Member* end() const { return members + count; }
};

// Calls body(request) for each request that the traces of a warp's lanes make up.
template <class Body>
void each_request(Program& program, const Trace* traces, unsigned count, Body body) {
  const auto is_shorter = [](const Trace& a, const Trace& b) { return a.size() < b.size(); };
  const Trace& longest = *std::max_element(traces, traces + count, is_shorter);
  if (longest.empty()) return;
  program.learn(longest);  // It has skipped the least.
  Lane lanes[64];
  for (unsigned i = 0; i < count; ++i) {
    program.learn(traces[i]);
    lanes[i] = {traces[i].data(), traces[i].data() + traces[i].size()};
  }
  for (Request request;; body(request)) {
    const Lane* first = nullptr;
    for (const Lane* lane = lanes; lane < lanes + count; ++lane) {
      if (lane->next != lane->end && (!first || lane->standing() < first->standing())) first = lane;
    }
    if (!first) return;
    const Place& place = *first->next->place;
    const bool starts_a_turn = first->has_turned;
    request.place = &place;
    request.count = 0;
    for (unsigned i = 0; i < count; ++i) {
      Lane& lane = lanes[i];
      if (lane.next == lane.end) continue;
      // A lane that has skipped the first accesses of the new turn is in that turn too.
      if (starts_a_turn && lane.has_turned && lane.standing().first <= place.loop_end->rank) lane.has_turned = false;
      if (lane.next->place != &place || lane.has_turned) continue;
      request.members[request.count++] = {i, lane.next->address};
      lane.has_turned = ++lane.next != lane.end && lane.next->place->rank <= place.rank;
    }
  }
}

}  // namespace
}  // namespace emulator
