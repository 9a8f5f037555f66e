// The body of each isa_*.cpp, which defines RLK_ISA (a namespace) and RLK_LANES (floats in a register) first.
#pragma once

#include "kernels.h"
#include "rollouts/table.h"
#include "tokens/table.h"
#include "vocab/table.h"

namespace rlk::RLK_ISA {

const Kernels kKernels = {kTokenKernels, kRolloutKernels, kVocabKernels, &kTreeKernels};

}  // namespace rlk::RLK_ISA
