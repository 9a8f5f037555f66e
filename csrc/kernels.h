// The boundary between host code and the units that are compiled once for each instruction set.
//
// Those units allocate nothing, start no threads and use no out-of-line template of the standard library: the linker
// keeps one copy of such a template, and an AVX-512 copy would then run on every machine.
#pragma once

#include "rollouts/kernels.h"
#include "tokens/kernels.h"
#include "tree/kernels.h"
#include "vocab/kernels.h"

namespace rlk {

struct Kernels {
  TokenKernels tokens;
  RolloutKernels rollouts;
  VocabKernels vocab;
  const tree::Kernels* tree;
};

namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }

}  // namespace rlk
