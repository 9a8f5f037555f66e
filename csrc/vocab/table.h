#pragma once

#include "vocab/divergence.h"
#include "vocab/gathered.h"
#include "vocab/gradient.h"
#include "vocab/scan.h"
#include "vocab/topk_divergence.h"

namespace rlk::RLK_ISA {

constexpr VocabKernels kVocabKernels = {
    scan_row, gradient_row, read_logit, write_logit, divergence_sums_row, divergence_gradient_row,
    topk_divergence_rows, gathered_products, weighted_sum,
};

}  // namespace rlk::RLK_ISA
