// Running one block. A thread runs until it waits or ends, and gets a stack of its own only if it waits.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>

#include "exchanges.h"
#include "exclusive.h"
#include "fiber.h"
#include "reports.h"

namespace emulator {
namespace {

// Calls body(i) for each i below `count`, until it returns false.
template <class Body>
void in_order(Order order, uint64_t count, Body body) {
  if (order == Order::kAscending) {
    for (uint64_t i = 0; i < count && body(i);) ++i;
    return;
  }
  uint64_t at = count - 1, step = count - 1;
  if (order == Order::kShuffled) {
    static std::minstd_rand random_bits;
    at = random_bits() % count;
    step = random_bits() % count;
    while (std::gcd(step, count) != 1) step = (step + 1) % count;
  }
  for (uint64_t i = 0; i < count && body(at); ++i) at = at + step < count ? at + step : at + step - count;
}

inline Thread& take_turn(Worker& worker) {
  worker.self = worker.queue[--worker.queued];
  Thread& thread = worker.threads[worker.self];
  *worker.thread_index = thread.index;
  return thread;
}

void start(Worker& worker, Thread& thread) {
  thread.stack_top = worker.stack_top;
  thread.last_shared = Access::kNone;
  thread.polls = 0;
  worker.states[worker.self] = State::kReady;
}

[[noreturn]] void fiber_main();

// Straight to the next lane: it stands at the same place in the code, so the processor predicts its returns.
void hand_over(Worker& worker, void** from) {
  if (!worker.queued) return accelops_switch_fiber(from, worker.scheduler);
  Thread& thread = take_turn(worker);
  if (worker.states[worker.self] != State::kNew) {
    worker.stack_top = thread.stack_top;
    worker.states[worker.self] = State::kReady;
    return accelops_switch_fiber(from, thread.registers);
  }
  worker.stack_top = worker.free_count
                         ? worker.free_stacks[--worker.free_count]
                         : worker.stacks.data() + Worker::kBelowStacks + ++worker.stacks_taken * Worker::kStackBytes;
  start(worker, thread);
  accelops_switch_fiber(from, new_fiber(worker.stack_top, fiber_main));
}

void fiber_main() {
  Worker& worker = *watched;
  const Launch& launch = worker.run->launch;
  for (;;) {
    launch.thread(launch.closure);
    if (kOwnKernels && !exclusive::end_thread(worker.self)) {
      fail("two threads wrote to one address of global memory without an atomic");
    }
    worker.states[worker.self] = State::kEnded;
    worker.spins = 0;
    ++worker.ended;
    if (!worker.queued || worker.states[worker.queue[worker.queued - 1]] != State::kNew) break;
    start(worker, take_turn(worker));
  }
  // The next thread is not a new one, so it does not take this stack while it is in use.
  worker.free_stacks[worker.free_count++] = worker.stack_top;
  void* abandoned;
  hand_over(worker, &abandoned);
  __builtin_unreachable();
}

void wait(Worker& worker, State state) {
  Thread& self = worker.threads[worker.self];
  worker.states[worker.self] = state;
  self.last_shared = Access::kNone;
  self.polls = 0;
  hand_over(worker, &self.registers);
}

// Lets every other thread of the block take a step.
void yield(Worker& worker) {
  ++worker.yielded;
  wait(worker, State::kYielded);
}

// An atomic or volatile access may be a part of a loop that waits for another thread.
void spin(Worker& worker, Access access) {
  constexpr uint64_t kPatience = 1 << 28;  // This takes seconds.
  Thread& self = worker.threads[worker.self];
  self.polls = access == Access::kWrite ? 0 : self.polls + 1;
  if (self.polls == 64) yield(worker);
  if (++worker.spins < kPatience) return;
  worker.run->gave_up_waiting = true;
  fail(
      "the block seems to wait for ever, perhaps for a block that has not started: the emulator runs one on each core");
}

// Until each lane has ended, waits at a barrier or has yielded, or waits for one that has yielded.
void run_warp(Worker& worker, unsigned first, unsigned lanes) {
  State last_to_run = State::kYielded;
  do {
    unsigned queued = 0;
    const auto enqueue = [&](unsigned place) {
      const unsigned thread = first + lanes - 1 - place;  // The queue is taken from its end.
      worker.queue[queued] = thread;
      queued += worker.states[thread] <= last_to_run;
      return true;
    };
    in_order(worker.run->order, lanes, enqueue);
    worker.queued = queued;
    if (worker.queued) {
      watch(&worker);
      hand_over(worker, &worker.scheduler);
      watch(nullptr);
    }
    last_to_run = State::kReady;
  } while (!worker.failed && worker.exchanging && settle_exchanges(worker, first, lanes));
}

// A thread that has ended counts as arrived, as it does on hardware.
void release_barrier(Worker& worker) {
  const unsigned first = std::find(worker.states, worker.states + worker.count, State::kAtBarrier) - worker.states;
  const Site site = worker.threads[first].site;
  for (worker.self = 0; worker.self < worker.count && !worker.failed; ++worker.self) {
    const Site own = worker.threads[worker.self].site;
    if (worker.states[worker.self] == State::kEnded) {
      const auto ended = [] { return "only some threads of a block reached a barrier, and this one ended without it"; };
      finding(worker, ended, site);
    } else if (is_the_same(own, site)) {
      worker.states[worker.self] = State::kReady;
    } else {
      const std::string what = "only some threads of a block reached a barrier, and this one is at " + text(own);
      keep_fault(worker, report_here(worker, what, site, nullptr));
    }
  }
  for (unsigned i = 0; i < worker.count; ++i) worker.threads[i].answer = {worker.votes.yes, worker.votes.all};
  worker.votes = {};
  worker.spins = 0;
  worker.barrier_time = ++worker.time;
}

void run_block(Worker& worker, uint64_t block) {
  const Run& run = *worker.run;
  worker.block = block;
  blockIdx = unflattened(block, run.launch.grid);
  worker.block_time = worker.barrier_time = ++worker.time;
  worker.ended = worker.exchanging = worker.free_count = worker.stacks_taken = 0;
  worker.votes = {};
  std::fill_n(worker.states, worker.count, State::kNew);
  const auto run_one = [&](unsigned warp) {
    run_warp(worker, warp * run.warp, std::min(run.warp, worker.count - warp * run.warp));
    return !worker.failed;
  };
  while (!worker.failed && worker.ended < worker.count && block < run.faulty_block) {
    worker.yielded = 0;
    in_order(run.order, (worker.count + run.warp - 1) / run.warp, run_one);
    if (worker.failed || worker.yielded) continue;
    for (unsigned first = 0; run.counter && first < worker.count; first += run.warp) {
      run.counter->settle(first, std::min(run.warp, worker.count - first));
    }
    if (worker.ended < worker.count) release_barrier(worker);
  }
}

}  // namespace

Votes barrier(bool vote, Site site) {
  Worker& worker = running("__syncthreads");
  Thread& self = worker.threads[worker.self];
  self.site = site;
  worker.votes.yes += vote;
  ++worker.votes.all;
  wait(worker, State::kAtBarrier);
  return {unsigned(self.answer.value), unsigned(self.answer.members)};
}

Answer exchange(Offer offer, Site site) {
  Worker& worker = running("a warp function");
  Thread& self = worker.threads[worker.self];
  if (offer.mask && !(offer.mask >> lane() & 1)) {
    finding(worker, [] { return "this thread is not in the mask that it gave to a warp function"; }, site);
    offer.mask = 0;
  }
  self.site = site;
  self.offer = offer;
  ++worker.exchanging;
  wait(worker, State::kAtExchange);
  return self.answer;
}

unsigned lane() {
  const Worker& worker = running("a warp function");
  return worker.self & (worker.run->warp - 1);
}

void fail(const char* what) {
  if (!watched) throw Fault(what);
  fault(*watched, [=] { return what; });
}

void exceeds_its_bounds(unsigned threads) {
  Worker& worker = running("a kernel");
  fault(worker, [&] {
    return "a device would refuse this launch: a block has " + text(worker.count) +
           " threads, and the kernel's __launch_bounds__ allow " + text(threads);
  });
}

}  // namespace emulator
