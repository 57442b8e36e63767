// Running a launch again, in another order or with another warp size, and comparing what the two runs wrote.
#pragma once

#include <cmath>
#include <cstring>
#include <map>

#include "reports.h"

namespace emulator {
namespace {

char* memory_of(const Write& write) { return reinterpret_cast<char*>(write.address); }

// What is now in memory, at each of the journal's writes in turn.
std::vector<char> contents(const Journal& journal) {
  std::vector<char> bytes;
  bytes.reserve(journal.before.size());
  for (const Write& write : journal.writes) bytes.insert(bytes.end(), memory_of(write), memory_of(write) + write.bytes);
  return bytes;
}

// The earliest write to an address comes last, so that this undoes a run when it is given `journal.before`.
void restore(const Journal& journal, const std::vector<char>& bytes) {
  size_t place = bytes.size();
  for (auto write = journal.writes.rbegin(); write != journal.writes.rend(); ++write) {
    place -= write->bytes;
    std::memcpy(memory_of(*write), &bytes[place], write->bytes);
  }
}

// A write has no type, so it is read as each kind of float that fits it. A subnormal is taken for an integer.
struct Format {
  size_t bytes;
  int fraction_bits;
  double tolerance;  // It is a share of the largest number that the same line of code wrote.

  double number(const char* data) const {
    uint64_t bits = 0;
    std::memcpy(&bits, data, bytes);
    const int exponent_bits = 8 * bytes - 1 - fraction_bits;
    const int exponent = bits >> fraction_bits & ((1 << exponent_bits) - 1);
    const uint64_t one = uint64_t(1) << fraction_bits;
    if (!bits) return 0;
    if (!exponent || exponent == (1 << exponent_bits) - 1) return NAN;
    const double size = std::ldexp(double(one + bits % one), exponent - (1 << (exponent_bits - 1)) + 1 - fraction_bits);
    return bits >> (8 * bytes - 1) ? -size : size;
  }
};
constexpr Format kFormats[] = {{8, 52, 1e-9}, {4, 23, 1e-4}, {2, 10, 1e-2}, {2, 7, 3e-2}};

class Comparison {
 public:
  Comparison(const Journal& journal, const std::vector<char>& written) : journal_(journal), written_(written) {}

  // The first write whose place now holds something else. Where sums may differ in their order, close is the same.
  const Write* first_change(bool inexact) {
    const char* data = written_.data();
    for (const Write& write : journal_.writes) {
      const bool differs = !write.inexact && std::memcmp(data, memory_of(write), write.bytes);
      if (differs && !(inexact && is_close(write, data))) return &write;
      data += write.bytes;
    }
    return nullptr;
  }

 private:
  bool is_close(const Write& write, const char* data) {
    if (largest_.empty()) measure();
    for (const Format& format : kFormats) {
      bool close = write.bytes % format.bytes == 0 && (format.fraction_bits != 7 || write.bytes == 2);
      for (size_t at = 0; close && at < write.bytes; at += format.bytes) {
        const double error = std::fabs(format.number(data + at) - format.number(memory_of(write) + at));
        close = !std::memcmp(data + at, memory_of(write) + at, format.bytes) ||
                error <= format.tolerance * largest_[{write.call, &format}];
      }
      if (close) return true;
    }
    return false;
  }

  void measure() {
    const char* data = written_.data();
    for (const Write& write : journal_.writes) {
      for (const Format& format : kFormats) {
        double& largest = largest_[{write.call, &format}];
        for (size_t at = 0; at + format.bytes <= write.bytes; at += format.bytes) {
          largest = std::fmax(largest, std::fabs(format.number(data + at)));
        }
      }
      data += write.bytes;
    }
  }

  const Journal& journal_;
  const std::vector<char>& written_;
  std::map<std::pair<void*, const Format*>, double> largest_;
};

// Gives a write that the two runs left with different values. Memory is then as the first run left it.
template <class Again>
std::optional<Write> repeat(const Journal& first, Journal& second, bool reorders_sums, Again again) {
  const std::vector<char> first_wrote = contents(first);
  restore(first, first.before);
  again();
  const bool inexact = reorders_sums || first.inexact;
  const Write* change = Comparison(first, first_wrote).first_change(inexact);
  const std::vector<char> second_wrote = contents(second);
  restore(second, second.before);
  restore(first, first_wrote);
  if (!change) change = Comparison(second, second_wrote).first_change(inexact);
  return change ? std::optional(*change) : std::nullopt;
}

}  // namespace
}  // namespace emulator
