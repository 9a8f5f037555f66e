// A block made ready for a driver: its inputs in float32, which tokens count, and their exponentials.
//
// The work is cut into short loops over buffers in the cache. One long loop runs at half the speed: it is a single
// chain of dependent instructions, too long for a core to overlap with the next, and it spills its registers.
#pragma once

#include "simd/exact.h"
#include "simd/fast.h"
#include "tokens/staging.h"
#include "tokens/sums.h"

namespace rlk::RLK_ISA {

// What an objective sees. In lanes that are not usable the ratio is 1, and the inputs hold anything.
struct Token {
  Floats logprob, old_logprob, advantage, divergence;
  Floats log_ratio;  // clamped
  Mask unclamped;
  Floats ratio;
  Floats p, q;  // only for an objective that has asked for them

  // The chain rule: from a derivative by the ratio to one by the log-prob.
  RLK_INLINE Floats through_ratio(Floats slope) const { return keep(unclamped, slope * ratio); }
  RLK_INLINE Floats approx_kl() const { return ratio - 1.0f - log_ratio; }
};

class StagedBlock {
  Buffer<int32_t> live_, usable_;
  Buffer<float> buffers_[6];

 public:
  const int end;     // a multiple of kLanes; no token from here on is live
  const int length;  // `end`, or the block's length if that is less
  const float *const logprobs, *const old_logprobs, *const advantages;
  const float *const weights, *const divergence, *const ref_logprobs;  // null when absent
  double n_live, n_usable;

  explicit StagedBlock(const Block& block)
      : end(stage_mask(block.mask, block.length, live_)),
        length(end < block.length ? end : block.length),
        logprobs(stage(block.logprobs, length, buffers_[0])),
        old_logprobs(stage(block.old_logprobs, length, buffers_[1])),
        advantages(stage(block.advantages, length, buffers_[2])),
        weights(stage(block.weights, length, buffers_[3])),
        divergence(stage(block.divergence, length, buffers_[4])),
        ref_logprobs(stage(block.ref_logprobs, length, buffers_[5])) {
    Counter counter;
    set_usable([&](int i) {
      counter.add(live(i));
      return live(i) & comparable(old_logprobs, i) & is_finite(load<Floats>(advantages + i));
    });
    n_live = counter.total();
    if (weights) require_finite(weights);
    if (divergence) set_usable([&](int i) { return usable(i) & (abs(load<Floats>(divergence + i)) <= kInfinity); });
    if (ref_logprobs) set_usable([&](int i) { return usable(i) & comparable(ref_logprobs, i); });
  }

  RLK_INLINE Mask live(int i) const { return load<Mask>(live_.data + i); }
  // Live, with no NaN input and no infinity where one has no meaning.
  RLK_INLINE Mask usable(int i) const { return load<Mask>(usable_.data + i); }
  RLK_INLINE Floats raw_log_ratio(int i) const { return load<Floats>(logprobs + i) - load<Floats>(old_logprobs + i); }

  void require_finite(const float* values) {
    set_usable([&](int i) { return usable(i) & is_finite(load<Floats>(values + i)); });
  }

 private:
  // Two log-probs have a log-ratio when neither is NaN or +inf and at most one is −inf.
  RLK_INLINE Mask comparable(const float* others, int i) const {
    const Floats logprob = load<Floats>(logprobs + i);
    return (logprob == logprob) & is_finite(at_least(load<Floats>(others + i), logprob));
  }

  template <class Test>
  RLK_INLINE void set_usable(Test test) {
    Counter counter;
    for (int i = 0; i < end; i += kLanes) {
      const Mask passed = test(i);
      store(usable_.data + i, passed);
      counter.add(passed);
    }
    n_usable = counter.total();
  }
};

// exp of the values up to `end`, which lie within ±kExpLimit. That leaves the memory bus idle, so it also carries the
// fetches for the next block.
inline void exponentiate(const float* x, float* out, int end, const Lookahead& lookahead = {}) {
  constexpr int kTogether = 4 * kLanes;
  int i = 0;
  for (; i + kTogether <= end; i += kTogether) {
    for (int line = 0; line < kTogether; line += 16) lookahead.fetch(i + line);
    exact_exp<kTogether>(x + i, out + i);
  }
  for (; i < end; i += kLanes) exact_exp<kLanes>(x + i, out + i);
}

// exp to about a unit in the last place, for whole groups of values that are at most 0.
inline void estimate_exp(const float* x, float* out, int end) {
  const Decay decay(1.0);
  for (int i = 0; i < end; i += kGroup) {
    Group group;
    for (int r = 0; r < kGroupRegisters; ++r) group.registers[r] = load<Floats>(x + i + r * kLanes);
    group = decay(decay.below(group, 0.0f));
    for (int r = 0; r < kGroupRegisters; ++r) store(out + i + r * kLanes, group.registers[r]);
  }
}

class TokenBlock : public StagedBlock {
  Buffer<float> ratios_, p_, q_;

 public:
  Buffer<float> log_ratios;  // clamped; 0 where a token is not usable

  explicit TokenBlock(const Block& block) : StagedBlock(block) { take_ratios(Lookahead(block, end)); }

  void take_probabilities() { take_probabilities(0, end); }

  // For a caller that only asks on which side of ±`low` and ±`high` the difference p − q lies. Fast exponentials
  // answer that as the exact ones would, except very near a threshold, and only there are the exact ones taken.
  void take_probabilities_to_compare(float low, float high) {
    constexpr float kMargin = 1e-5f;  // twenty times the error of the difference
    const int grouped = end / kGroup * kGroup;
    estimate_exp(logprobs, p_.data, grouped);
    estimate_exp(old_logprobs, q_.data, grouped);
    const Floats lows = splat(low), highs = splat(high);
    for (int i = 0; i < grouped; i += kLanes) {
      const Floats gap = abs(load<Floats>(p_.data + i) - load<Floats>(q_.data + i));
      const Mask near = at_most(abs(gap - lows), abs(gap - highs)) < kMargin;
      const Mask out_of_range = at_least(load<Floats>(logprobs + i), load<Floats>(old_logprobs + i)) > 0.0f;
      if (__builtin_expect(any(usable(i) & (near | out_of_range)), false)) take_probabilities(i, i + kLanes);
    }
    take_probabilities(grouped, end);
  }

  // Tokens whose value is not finite cease to be usable.
  void drop_nonfinite(const float* values) {
    require_finite(values);
    take_ratios(Lookahead());
  }

  // The compiler drops whatever an objective does not read.
  RLK_INLINE Token token(int i) const {
    Token token{};
    token.logprob = load<Floats>(logprobs + i);
    token.old_logprob = load<Floats>(old_logprobs + i);
    token.advantage = load<Floats>(advantages + i);
    if (divergence) token.divergence = load<Floats>(divergence + i);
    token.log_ratio = load<Floats>(log_ratios.data + i);
    token.unclamped = token.log_ratio == raw_log_ratio(i);
    token.ratio = load<Floats>(ratios_.data + i);
    token.p = load<Floats>(p_.data + i);
    token.q = load<Floats>(q_.data + i);
    return token;
  }

 private:
  __attribute__((noinline)) void take_probabilities(int first, int last) {
    for (int i = first; i < last; i += kLanes) {
      store(p_.data + i, clamp(load<Floats>(logprobs + i), kExpLimit));
      store(q_.data + i, clamp(load<Floats>(old_logprobs + i), kExpLimit));
    }
    exponentiate(p_.data + first, p_.data + first, last - first);
    exponentiate(q_.data + first, q_.data + first, last - first);
  }

  void take_ratios(const Lookahead& lookahead) {
    for (int i = 0; i < end; i += kLanes) {
      store(log_ratios.data + i, keep(usable(i), clamp(raw_log_ratio(i), kLogRatioLimit)));
    }
    exponentiate(log_ratios.data, ratios_.data, end, lookahead);
  }
};

}  // namespace rlk::RLK_ISA
