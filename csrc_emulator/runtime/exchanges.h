// Settling the shuffles, votes and matches at which the lanes of one warp are waiting.
#pragma once

#include <cstring>

#include "counts.h"
#include "reports.h"

namespace emulator {
namespace {

Worker& running(const char* what) {
  if (kOwnKernels && own_launch.worker) return *own_launch.worker;
  if (!watched) throw Fault(std::string(what) + " was called outside a kernel");
  return *watched;
}

bool is_the_same(Site a, Site b) { return a.line == b.line && (a.file == b.file || !std::strcmp(a.file, b.file)); }

class Warp {
 public:
  Warp(Worker& worker, unsigned first, unsigned lanes)
      : worker_(worker), first_(first), lanes_(lanes), threads_(worker.threads + first) {
    for (unsigned lane = 0; lane < lanes; ++lane) {
      const State state = worker.states[first + lane];
      waiting_ |= uint64_t(state == State::kAtExchange) << lane;
      alive_ |= uint64_t(state != State::kEnded) << lane;
      yielded_ |= state == State::kYielded;
    }
  }

  // Those that are complete come first. If there is none, and no lane can still arrive, the earliest in the source goes
  // ahead, so that its lanes catch up with the others.
  bool settle() {
    bool settled = false;
    uint64_t earliest = 0;
    for (uint64_t rest = waiting_; rest;) {
      const Thread& leader = first_of(rest);
      const uint64_t members = like(leader, rest);
      rest &= ~members;
      if (members == (leader.offer.mask ? leader.offer.mask & alive_ : alive_)) {
        answer(members);
        settled = true;
      } else if (!earliest || leader.site.line < first_of(earliest).site.line) {
        earliest = members;
      }
    }
    if (settled || !earliest || yielded_) return settled;
    answer(earliest);
    return true;
  }

 private:
  const Thread& first_of(uint64_t lanes) const { return threads_[__builtin_ctzll(lanes)]; }

  // NVIDIA's lanes meet wherever they give one mask. Other lanes meet only at one place.
  uint64_t like(const Thread& leader, uint64_t lanes) const {
    uint64_t found = 0;
    for (; lanes; lanes &= lanes - 1) {
      const Thread& each = first_of(lanes);
      const bool meets = (leader.offer.mask && !kIsAmd) || is_the_same(each.site, leader.site);
      const bool is_alike = each.offer.mask == leader.offer.mask && each.offer.kind == leader.offer.kind;
      if (meets && is_alike) found |= lanes & -lanes;
    }
    return found;
  }

  void answer(uint64_t members) {
    const Thread& leader = first_of(members);
    const uint64_t whole = ~uint64_t(0) >> (64 - worker_.run->warp);
    if (const uint64_t absent = (kOwnKernels ? whole : leader.offer.mask & alive_) & ~members) {
      worker_.self = first_ + __builtin_ctzll(absent);
      const auto what = [] { return "only some lanes of a warp reached a shuffle or a vote, and not this one"; };
      finding(worker_, what, leader.site);
    }
    if (Counter* const counter = worker_.run->counter) count(*counter, leader, members);
    const uint64_t votes = leader.offer.kind == Exchange::kBallot ? offering(1, members) : 0;
    ++worker_.time;
    for (uint64_t rest = members; rest; rest &= rest - 1) {
      const unsigned lane = __builtin_ctzll(rest);
      Thread& each = threads_[lane];
      each.answer = {votes, members};
      if (each.offer.kind == Exchange::kMatch) each.answer.value = offering(each.offer.value, members);
      if (each.offer.kind == Exchange::kShuffle) each.answer.value = offered_by(each.offer.source, members);
      each.synced = worker_.time;
      worker_.states[first_ + lane] = State::kReady;
      --worker_.exchanging;
    }
  }

  // The groups of lanes that meet in one round at one place, each with its own mask, are one instruction.
  void count(Counter& counter, const Thread& leader, uint64_t members) {
    const bool is_new = !answered_ || !is_the_same(leader.site, last_site_);
    if (is_new && leader.offer.kind == Exchange::kShuffle) counter.note_shuffle(leader.offer.bytes, worker_.run->warp);
    last_site_ = leader.site;
    answered_ |= members;
    if (answered_ == alive_) counter.settle(first_, lanes_);
  }

  uint64_t offering(uint64_t value, uint64_t lanes) const {
    uint64_t found = 0;
    for (; lanes; lanes &= lanes - 1) found |= first_of(lanes).offer.value == value ? lanes & -lanes : 0;
    return found;
  }

  // An absent lane's value is undefined, which is harmless until it is used. A repeat in another order shows that.
  uint64_t offered_by(unsigned lane, uint64_t members) const {
    if (members >> lane & 1) return threads_[lane].offer.value;
    if (worker_.run->journal) worker_.run->read_an_absent_lane = true;
    return worker_.run->order == Order::kDescending ? 0x5555555555555555 : 0;
  }

  Worker& worker_;
  const unsigned first_, lanes_;
  Thread* const threads_;
  uint64_t waiting_ = 0, alive_ = 0, answered_ = 0;
  Site last_site_ = {};
  bool yielded_ = false;
};

// Whether some lanes can go on.
bool settle_exchanges(Worker& worker, unsigned first, unsigned lanes) {
  return Warp(worker, first, lanes).settle() && !worker.failed;
}

}  // namespace
}  // namespace emulator
