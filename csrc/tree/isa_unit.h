// The body of each tree/isa_*.cpp. These units stand apart from the others so that they build beside them.
#pragma once

#include "tree/backward.h"
#include "tree/forward.h"

namespace rlk::RLK_ISA {

struct KernelScope : FlushSubnormals, ProductScope {};

const tree::Kernels kTreeKernels = {
    [](const Job& job, bool for_backward) {
      Arena arena{0};
      for_backward ? void(Backward(job, arena)) : void(Forward(job, arena));
      return int64_t(arena.next);
    },
    [](const Job& job, int kv_head, int64_t block, char* scratch) {
      [[maybe_unused]] const KernelScope scope{};
      Arena arena{reinterpret_cast<uintptr_t>(scratch)};
      Forward(job, arena).run(kv_head, block);
    },
    [](const Job& job, const Gradients& gradients, int kv_head, int64_t block, Stripe keys, char* scratch) {
      [[maybe_unused]] const KernelScope scope{};
      Arena arena{reinterpret_cast<uintptr_t>(scratch)};
      Backward(job, arena).run(gradients, kv_head, block, keys);
    },
};

}  // namespace rlk::RLK_ISA
