// Faults and findings: noting them in a kernel, and putting them into words after the launch.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <cstdio>
#include <cstring>

#include "fiber.h"
#include "state.h"

namespace emulator {
namespace {

Report report_here(const Worker& worker, std::string what, Site site, void* other_call) {
  Report report{std::move(what), worker.block, worker.self, site, {}, other_call};
  if (!site.file) {
    report.calls.resize(12);
    report.calls.resize(backtrace(report.calls.data(), report.calls.size()));
  }
  return report;
}

// Of the faults that the cores meet at once, the lowest block's is kept, so that a launch always says the same.
void keep_fault(Worker& worker, Report report) {
  Run& run = *worker.run;
  const std::lock_guard<std::mutex> hold(run.lock);
  worker.failed = true;
  if (run.fault && run.fault->block <= report.block) return;
  run.faulty_block = report.block;
  run.fault = std::move(report);
}

// Ends the block from one of its threads. `describe` gives the text.
template <class Describe>
[[noreturn]] __attribute__((noinline, cold)) void fault(Worker& worker, Describe describe, Site site = {},
                                                        void* other_call = nullptr) {
  watch(nullptr);
  keep_fault(worker, report_here(worker, describe(), site, other_call));
  void* abandoned;
  accelops_switch_fiber(&abandoned, worker.scheduler);
  __builtin_unreachable();
}

bool is_strict(const Run& run) { return kOwnKernels || run.checks != Checks::kBasic; }

// Something that hardware often tolerates. Each place in the runtime that calls this is a kind of its own.
template <class Describe>
__attribute__((noinline, cold)) void finding(Worker& worker, Describe describe, Site site = {},
                                             void* other_call = nullptr) {
  static thread_local uint64_t last_run = 0;
  if (worker.run->is_a_repeat || last_run == worker.run_time) return;
  if (is_strict(*worker.run) && watched) fault(worker, describe, site, other_call);
  const Unwatched unwatched;
  Report report = report_here(worker, describe(), site, other_call);
  if (is_strict(*worker.run)) return keep_fault(worker, std::move(report));
  last_run = worker.run_time;
  static const char kind = 0;
  const std::lock_guard<std::mutex> hold(worker.run->lock);
  worker.run->findings.emplace(&kind, std::move(report));
}

std::string text(uint64_t number) { return std::to_string(number); }
std::string text(uint3 index) { return "(" + text(index.x) + ", " + text(index.y) + ", " + text(index.z) + ")"; }
std::string text(Site site) { return std::string(site.file) + ":" + text(site.line); }

// What binutils' addr2line says of an address in this library, a line each. Without that program it is nothing.
const std::vector<std::string>& look_up(const void* address, const char* options) {
  static std::map<const void*, std::vector<std::string>> known;
  const auto [entry, is_new] = known.try_emplace(address);
  Dl_info own, its;
  const bool can_ask = is_new && dladdr(&known, &own) && dladdr(address, &its) && own.dli_fbase == its.dli_fbase;
  if (!can_ask) return entry->second;
  std::string command = std::string("addr2line ") + options + " -e '";
  for (const char* each = its.dli_fname; *each; ++each) command += *each == '\'' ? "'\\''" : std::string(1, *each);
  char line[4096];
  std::snprintf(line, sizeof(line), "' %#zx 2>/dev/null", size_t(uintptr_t(address) - uintptr_t(its.dli_fbase)));
  if (FILE* const output = popen((command + line).c_str(), "r")) {
    while (std::fgets(line, sizeof(line), output)) entry->second.emplace_back(line, std::strcspn(line, "\n"));
    pclose(output);
  }
  return entry->second;
}

// The innermost line of the user's own files.
std::string source_line(const std::vector<void*>& calls) {
  for (void* const call : calls) {
    for (const std::string& line : look_up(static_cast<char*>(call) - 1, "--inlines")) {
      bool is_the_users = true;
      for (const char* other : {"??", ":?", "/csrc_emulator/", "/include/c++/", "/torch/include/", "/usr/include/"}) {
        is_the_users &= line.find(other) == std::string::npos;
      }
      if (is_the_users) return line.substr(0, line.find(" (discriminator"));
    }
  }
  return "";
}

std::string name_of(const Launch& launch) {
  if (!launch.function) return launch.kernel.name;
  const std::vector<std::string>& lines = look_up(launch.function, "--functions --demangle");
  return lines.empty() ? launch.kernel.name : lines[0];
}

std::string title(const Launch& launch) {
  return "the kernel " + name_of(launch) + ", launched at " + text(launch.site);
}

std::string described(const Report& report, const Launch& launch) {
  const std::string line = report.site.file ? text(report.site) : source_line(report.calls);
  const std::string other_line = report.other_call ? source_line({report.other_call}) : "";
  return (line.empty() ? "" : line + ": ") + report.what + (other_line.empty() ? "" : " (at " + other_line + ")") +
         "\n  in block " + text(unflattened(report.block, launch.grid)) + ", thread " +
         text(unflattened(report.thread, launch.block)) + " of " + title(launch);
}

void warn(const std::string& message) {
  if (device().warn) return device().warn(message.c_str());
  std::fprintf(stderr, "accelops: %s\n", message.c_str());
}

}  // namespace
}  // namespace emulator
