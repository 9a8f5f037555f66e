// Each objective's loss and its derivative by the log-prob, for one register of tokens.
// Products are grouped as autograd groups them in backends/reference/objectives.py.
#pragma once

#include <type_traits>

#include "tokens/block.h"

namespace rlk::RLK_ISA {

struct Term {
  Floats loss, derivative;
  Mask clipped{};  // the trust region acted
  Mask capped{};   // a cap held the ratio
};

struct Objective {
  static void prepare(TokenBlock&, const Parameters&) {}
};

struct Ppo : Objective {
  static RLK_INLINE Term term(const Token& token, const Parameters& parameters) {
    const auto [low, high, positive_ceiling, negative_ceiling] = parameters.values;
    const Mask positive = token.advantage > 0.0f, negative = token.advantage < 0.0f;
    const Floats ceiling = positive ? splat(positive_ceiling) : splat(negative_ceiling);
    const Mask below = negative & (token.ratio < low), above = token.ratio > ceiling;
    const Mask clipped = below | (positive & (token.ratio > high));
    const Floats held = below ? splat(low) : at_most(token.ratio, ceiling);
    const Floats slope = keep(~(below | above), -token.advantage);
    return {-token.advantage * held, token.through_ratio(slope), clipped, above & ~clipped & (positive | negative)};
  }
};

struct BinaryTv {
  static RLK_INLINE Floats distance(const Token& token) { return abs(token.p - token.q); }
};

struct BinaryKl {
  static RLK_INLINE Floats distance(const Token& token) {
    const Floats p = token.p, q = token.q;
    const Floats sampled = keep(q != 0.0f, q * (token.old_logprob - token.logprob));
    return sampled + (1.0f - q) * exact_log((1.0f - q + kBinaryKlEpsilon) / (1.0f - p + kBinaryKlEpsilon));
  }
};

struct GivenDivergence {
  static RLK_INLINE Floats distance(const Token& token) { return token.divergence; }
};

template <class Divergence>
struct Dppo {
  enum { kDelta, kDeltaHigh, kCap };

  static void prepare(TokenBlock& tokens, const Parameters& parameters) {
    if constexpr (std::is_same_v<Divergence, BinaryTv>) {
      tokens.take_probabilities_to_compare(parameters.values[kDelta], parameters.values[kDeltaHigh]);
    } else {
      tokens.take_probabilities();
    }
  }

  static RLK_INLINE Term term(const Token& token, const Parameters& parameters) {
    const float* values = parameters.values;
    const Floats distance = Divergence::distance(token);
    const Mask positive = token.advantage > 0.0f;
    const Mask blocked = (positive & (distance > values[kDeltaHigh]) & (token.p > token.q)) |
                         (~positive & (distance > values[kDelta]) & (token.p < token.q));
    const Floats slope = -token.advantage * at_most(token.ratio, splat(values[kCap]));
    const Mask capped = ~blocked & (token.ratio > values[kCap]);
    return {keep(~blocked, slope * token.logprob), keep(~blocked, slope), blocked, capped};
  }
};

// The critic's loss. The log-probs hold its values, and the advantages hold the returns.
struct Critic : Objective {
  static RLK_INLINE Term term(const Token& token, const Parameters& parameters) {
    const float clip = parameters.values[0];
    const Floats held = at_most(at_least(token.logprob, token.old_logprob - clip), token.old_logprob + clip);
    const Floats error = token.logprob - token.advantage, held_error = held - token.advantage;
    const Mask clipped = held_error * held_error > error * error;
    const Floats worse = clipped ? held_error : error;
    return {0.5f * (worse * worse), keep(~clipped, 2.0f * (0.5f * error)), clipped};
  }
};

RLK_INLINE Term kl_term(KlEstimator estimator, const Token& token, Floats ref_logprob) {
  if (estimator == KlEstimator::K1 || estimator == KlEstimator::K2) {
    const Floats raw = token.logprob - ref_logprob, log_ratio = clamp(raw, kLinearKlLimit);
    const Mask unclamped = raw == log_ratio;
    if (estimator == KlEstimator::K1) return {log_ratio, keep(unclamped, splat(1.0f))};
    return {0.5f * (log_ratio * log_ratio), keep(unclamped, 2.0f * (0.5f * log_ratio))};
  }
  const Floats raw = ref_logprob - token.logprob, log_ratio = clamp(raw, kLogRatioLimit);
  const Mask unclamped = raw == log_ratio;
  const Floats ratio = exact_exp(log_ratio), k3 = ratio - log_ratio - 1.0f;
  if (estimator == KlEstimator::K3) return {k3, keep(unclamped, 1.0f - ratio)};
  return {k3 * token.ratio, token.through_ratio(k3) + keep(unclamped, token.ratio - token.ratio * ratio)};
}

}  // namespace rlk::RLK_ISA
