// Where kernels run: the instruction set, the threads and the memory that they write.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#if defined(_OPENMP)
#include <pthread.h>
#endif
#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "kernels.h"

namespace rlk {

// Those that this CPU runs, fastest first.
inline const std::vector<std::pair<std::string, const Kernels*>>& instruction_sets() {
  static const auto supported = [] {
    std::vector<std::pair<std::string, const Kernels*>> sets;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.emplace_back("avx512", &avx512::kKernels);
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.emplace_back("avx2", &avx2::kKernels);
#endif
    sets.emplace_back("baseline", &baseline::kKernels);
    return sets;
  }();
  return supported;
}

inline const Kernels& kernels_for(const std::string& isa) {
  for (const auto& [name, kernels] : instruction_sets()) {
    if (name == isa) return *kernels;
  }
  throw std::invalid_argument("this CPU does not run the instruction set '" + isa + "'");
}

#if defined(_OPENMP)
// A fork copies one thread and none of its workers, for which libgomp would then wait for ever. So that thread works
// alone in the child. Threads that the child starts get workers of their own.
inline thread_local bool lost_its_workers = false;
inline const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { lost_its_workers = true; });
#endif

// Calls body(i) for every i below `count`, handing out `grain` at a time. The body must not throw.
// Work of one grain stays on the calling thread, where waking the others would cost more than it saves.
template <class Body>
void parallel_for(int64_t count, int64_t grain, [[maybe_unused]] int threads, Body body) {
#if defined(_OPENMP)
  if (threads > 1 && count > grain && !lost_its_workers) {
#pragma omp parallel for schedule(dynamic, grain) num_threads(threads)
    for (int64_t i = 0; i < count; ++i) body(i);
    return;
  }
#endif
  for (int64_t i = 0; i < count; ++i) body(i);
}

// Faults on a fresh output cost more than computing it; a huge page takes one where small pages take 512.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (address + kHugePage - 1) & ~(kHugePage - 1), last = (address + bytes) & ~(kHugePage - 1);
  if (data && first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace rlk
