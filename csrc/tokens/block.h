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
  Buffer<int32_t> live_, narrowed_;
  const int32_t* usable_ = live_.data;
  Buffer<float> buffers_[6];

 public:
  const int end;     // a multiple of kLanes; no token from here on is live
  const int length;  // `end`, or the block's length if that is less
  const float *const logprobs, *const old_logprobs, *const advantages;
  const float *const weights, *const divergence, *const ref_logprobs;  // null when absent
  double n_live, n_usable;
  Buffer<float> log_ratios;  // clamped; 0 where a token is not usable

  explicit StagedBlock(const Block& block)
      : end(stage_mask(block.mask, block.extent, live_)),
        length(end < block.length ? end : block.length),
        logprobs(stage(block.logprobs, length, buffers_[0])),
        old_logprobs(stage(block.old_logprobs, length, buffers_[1])),
        advantages(stage(block.advantages, length, buffers_[2])),
        weights(stage(block.weights, length, buffers_[3])),
        divergence(stage(block.divergence, length, buffers_[4])),
        ref_logprobs(stage(block.ref_logprobs, length, buffers_[5])) {
    // Nearly every block is finite throughout, which a cheap test shows: x − x has no bit set.
    Counter counter;
    Ints suspect{};
    for (int i = 0; i < end; i += kLanes) {
      const Mask is_live = live(i);
      const Floats log_ratio = raw_log_ratio(i), probe = log_ratio + load<Floats>(advantages + i);
      suspect |= is_live & bit_cast<Ints>(probe - probe);
      counter.add(is_live);
      store(log_ratios.data + i, keep(is_live, clamp(log_ratio, kLogRatioLimit)));
    }
    n_usable = n_live = counter.total();
    if (any(suspect != 0)) {
      keep_usable_if([&](int i) { return comparable(old_logprobs, i) & is_finite(load<Floats>(advantages + i)); });
    }
    if (weights) require_finite(weights);
    if (divergence) keep_usable_if([&](int i) { return abs(load<Floats>(divergence + i)) <= kInfinity; });
    if (ref_logprobs) keep_usable_if([&](int i) { return comparable(ref_logprobs, i); });
  }

  RLK_INLINE Mask live(int i) const { return load<Mask>(live_.data + i); }
  // Live, with no NaN input and no infinity where one has no meaning.
  RLK_INLINE Mask usable(int i) const { return load<Mask>(usable_ + i); }
  RLK_INLINE Floats raw_log_ratio(int i) const { return load<Floats>(logprobs + i) - load<Floats>(old_logprobs + i); }

  // Tokens whose value is not finite cease to be usable.
  void require_finite(const float* values) {
    keep_usable_if([&](int i) { return is_finite(load<Floats>(values + i)); });
  }

 private:
  // Two log-probs have a log-ratio when neither is NaN or +inf and at most one is −inf.
  RLK_INLINE Mask comparable(const float* others, int i) const {
    const Floats logprob = load<Floats>(logprobs + i);
    return (logprob == logprob) & is_finite(at_least(load<Floats>(others + i), logprob));
  }

  template <class Test>
  RLK_INLINE void keep_usable_if(Test test) {
    Counter counter;
    for (int i = 0; i < end; i += kLanes) {
      const Mask passed = usable(i) & test(i);
      counter.add(passed);
      store(narrowed_.data + i, passed);
      store(log_ratios.data + i, keep(passed, load<Floats>(log_ratios.data + i)));
    }
    usable_ = narrowed_.data;
    n_usable = counter.total();
  }
};

// An exponential holds nothing until a driver or an objective has asked for it.
class TokenBlock : public StagedBlock {
  Buffer<float> ratios_, p_, q_;
  const Lookahead next_logprobs_, next_old_logprobs_, next_advantages_;

 public:
  explicit TokenBlock(const Block& block)
      : StagedBlock(block),
        next_logprobs_(block.next, &Block::logprobs),
        next_old_logprobs_(block.next, &Block::old_logprobs),
        next_advantages_(block.next, &Block::advantages) {
    // The loops will stop at `end`.
    next_logprobs_.fetch(end, kBlock);
    next_old_logprobs_.fetch(end, kBlock);
    next_advantages_.fetch(end, kBlock);
  }

  void take_ratios() {
    exponentiate(log_ratios.data, ratios_.data, end, [&](int first, int last) { next_logprobs_.fetch(first, last); });
  }

  void take_probabilities() { take_probabilities(0, end); }

  // For a caller that only asks on which side of ±`low` and ±`high` the difference p − q lies. Fast exponentials
  // answer that as the exact ones would, except very near a threshold, and only there are the exact ones taken.
  void take_probabilities_to_compare(float low, float high) {
    constexpr float kMargin = 1e-5f;  // twenty times the error of the difference
    const Decay decay(1.0);
    int i = 0;
    for (; i + kGroup <= end; i += kGroup) {
      next_logprobs_.fetch(i, i + kGroup);
      const Group logprob = load_group(logprobs + i), old_logprob = load_group(old_logprobs + i);
      const Group p = decay(decay.below(logprob, 0.0f)), q = decay(decay.below(old_logprob, 0.0f));
      Floats nearest = splat(kInfinity), largest{};
#pragma GCC unroll 4
      for (int r = 0; r < kGroupRegisters; ++r) {
        const Floats gap = abs(p.registers[r] - q.registers[r]);
        nearest = at_most(nearest, at_most(abs(gap - low), abs(gap - high)));
        largest = at_least(at_least(largest, logprob.registers[r]), old_logprob.registers[r]);
        store(p_.data + i + r * kLanes, p.registers[r]);
        store(q_.data + i + r * kLanes, q.registers[r]);
      }
      if (__builtin_expect(any((nearest < kMargin) | (largest > 0.0f)), false)) take_probabilities(i, i + kGroup);
    }
    take_probabilities(i, end);
  }

  // The compiler drops whatever an objective does not read.
  RLK_INLINE Token token(int i) const {
    next_old_logprobs_.fetch(i, i + kLanes);
    next_advantages_.fetch(i, i + kLanes);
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
    exponentiate(logprobs + first, p_.data + first, last - first);
    exponentiate(old_logprobs + first, q_.data + first, last - first);
  }
};

}  // namespace rlk::RLK_ISA
