// Finds the kernels of tree attention that multiply in bfloat16, where the build has them and the CPU runs them.
#pragma once

#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "tree/kernels.h"

namespace rlk {

#if defined(__x86_64__)
// Compilers that build these units do not all know their names in __builtin_cpu_supports.
struct ExtendedFeatures {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit ExtendedFeatures(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};
#endif

inline const tree::Kernels* find_bfloat16_unit() {
#if defined(RLK_HAS_ISA_AMX) && defined(__linux__)
  // Linux gives a process the tile registers only once it has asked for them.
  constexpr unsigned kAmxBFloat16 = 1 << 22, kAmxTile = 1 << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  const unsigned features = ExtendedFeatures(0).edx;
  if (features & kAmxBFloat16 && features & kAmxTile && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) {
    return &amx::kTreeKernels;
  }
#endif
#if defined(RLK_HAS_ISA_AVX512_BF16)
  constexpr unsigned kAvx512BFloat16 = 1 << 5;
  if (ExtendedFeatures(1).eax & kAvx512BFloat16) return &avx512_bf16::kTreeKernels;
#endif
#if defined(RLK_HAS_ISA_NEON_BF16) && defined(__linux__)
  constexpr unsigned long kNeonBFloat16 = 1 << 14;
  if (getauxval(AT_HWCAP2) & kNeonBFloat16) return &neon_bf16::kTreeKernels;
#endif
  return nullptr;
}

// Null if there is none. They extend the architecture's widest set, so choosing a narrower one turns them off.
inline const tree::Kernels* bfloat16_unit_for([[maybe_unused]] const std::string& isa) {
#if defined(__x86_64__)
  if (isa != "avx512") return nullptr;
#endif
  static const tree::Kernels* const unit = find_bfloat16_unit();
  return unit;
}

}  // namespace rlk
