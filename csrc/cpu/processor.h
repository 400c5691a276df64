// Which of the compiled instruction sets this processor runs.
#pragma once

#include <string>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace tk::cpu {

#ifdef __x86_64__

// Best first.
inline std::vector<std::string> supported_isas() {
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  std::vector<std::string> isas;
  if (avx512 && __builtin_cpu_supports("avx512bf16")) isas.push_back("avx512_bf16");
  if (avx512) isas.push_back("avx512");
  if (avx2) isas.push_back("avx2");
  return isas;
}

inline std::string vendor() {
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") ? "amd" : __builtin_cpu_is("intel") ? "intel" : "other";
}

inline bool has_amx() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx >> 22 & 1);
}

#else

inline std::vector<std::string> supported_isas() { return {"neon"}; }
inline std::string vendor() { return "arm"; }
inline bool has_amx() { return false; }

#endif

}  // namespace tk::cpu
