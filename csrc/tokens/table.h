// Instantiates the drivers for every objective.
#pragma once

#include "tokens/dppo_mask.h"
#include "tokens/drift_stats.h"
#include "tokens/policy_loss.h"

namespace rlk::RLK_ISA {

template <class Objective>
constexpr ObjectiveKernels objective(const char* name) {
  return {name, loss_block<HandWritten<Objective>>, nullptr, nullptr};
}

template <class Region>
constexpr ObjectiveKernels trust_region(const char* name) {
  return {name, loss_block<HandWritten<Region>>, mask_block<Region>, drift_block<Region>};
}

constexpr ObjectiveKernels kObjectives[] = {
    {"program", loss_block<Interpreted>, nullptr, nullptr},
    objective<Ppo>("ppo"),
    trust_region<Dppo<BinaryTv>>("dppo_tv"),
    trust_region<Dppo<BinaryKl>>("dppo_kl"),
    trust_region<Dppo<GivenDivergence>>("dppo_given"),
    objective<Critic>("critic"),
};

// These expose exp and log, so that they can be checked on every float32. Which way exp takes for a value depends on
// its neighbours, so this takes each way, and gives NaN if they disagree.
inline void exp_block(Column column, int length, float* out) {
  Buffer<float> staged, results;
  const float* x = stage(column, length, staged);
  exponentiate(x, results.data, whole_registers(length));
  for (int i = 0; i < length; i += kLanes) {
    const Floats input = load<Floats>(x + i), result = load<Floats>(results.data + i);
    float wide[kLanes];
    store(wide, clamp(input, kExpLimit));
    exp_in_float64<kLanes>(wide, wide);
    Mask agree = load<Floats>(wide) == result;
    if constexpr (kHasExpInPairs) {
      const auto [value, near_tie] = exp_in_pairs(reduced(input));
      agree &= near_tie | beyond_pairs(input) | (value == result);
    }
    store(results.data + i, agree ? result : splat(kNaN));
  }
  std::memcpy(out, results.data, length * sizeof(float));
}

inline void log_block(Column column, int length, float* out) {
  Buffer<float> staged, results;
  const float* x = stage(column, length, staged);
  for (int i = 0; i < length; i += kLanes) store(results.data + i, exact_log(load<Floats>(x + i)));
  std::memcpy(out, results.data, length * sizeof(float));
}

constexpr TokenKernels kTokenKernels = {
    kObjectives, sizeof kObjectives / sizeof kObjectives[0],
    summarize_block, reduce_block, scale_gradient_block, exp_block, log_block,
};

}  // namespace rlk::RLK_ISA
