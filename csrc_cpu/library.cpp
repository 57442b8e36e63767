// What the loader asks of a library before it runs a kernel. It asks the baseline build about the processor.
#include <cstring>

#include "abi.h"

ACCELOPS_EXPORT int accelops_abi_version() { return ACCELOPS_ABI_VERSION; }

ACCELOPS_EXPORT int accelops_cpu_supports(const char* isa) {
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C too, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!std::strcmp(isa, "avx2")) return avx2;
  if (!std::strcmp(isa, "avx512")) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#elif defined(__aarch64__)
  if (!std::strcmp(isa, "neon")) return true;
#endif
  return !std::strcmp(isa, "baseline");
}
