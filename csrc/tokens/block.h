// A block made ready for a driver: its inputs in float32, which tokens count, and their exponentials.
//
// The work is cut into short loops over buffers in the cache. One long loop runs at half the speed: it is a single
// chain of dependent instructions, too long for a core to overlap with the next, and it spills its registers.
#pragma once

#include "simd/exponentiate.h"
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

// Two log-probs have a log-ratio when neither is NaN or +inf and at most one is −inf.
RLK_INLINE Mask comparable(Floats a, Floats b) { return (a == a) & is_finite(at_least(b, a)); }

constexpr Buffer<int32_t> kAllLive = [] {
  Buffer<int32_t> lanes{};
  for (int32_t& lane : lanes.data) lane = -1;
  return lanes;
}();

class StagedBlock {
  Buffer<int32_t> mask_, narrowed_, within_limit_;
  const bool all_live_;
  const int32_t* const live_ = all_live_ ? kAllLive.data : mask_.data;
  const int32_t *usable_ = live_, *unclamped_ = live_;
  Buffer<float> buffers_[kInputs];

 public:
  const int end;     // a multiple of kLanes; no token from here on is live
  const int length;  // `end`, or the block's length if that is less
  const float* inputs[kInputs];  // null when absent
  double n_live, n_usable;
  Buffer<float> log_ratios;  // clamped; 0 where a token is not usable

  explicit StagedBlock(const Block& block)
      : all_live_(block.extent % kLanes == 0 && keeps_all(block.mask, block.extent)),
        end(all_live_ ? block.extent : stage_mask(block.mask, block.extent, mask_)),
        length(end < block.length ? end : block.length) {
    for (int input = 0; input < kInputs; ++input) {
      inputs[input] = stage(column_of(block, input), length, buffers_[input]);
    }
    // Nearly every block is finite throughout, with no clamped token. A cheap test shows that: x − x has no bit set.
    Counter counter;
    Ints suspect{};
    const float *logprobs = inputs[kLogprobs], *old_logprobs = inputs[kOldLogprobs], *advantages = inputs[kAdvantages];
    for (int64_t i = 0, last = end; i < last; i += kLanes) {
      const Mask is_live = live(i);
      const Floats raw = load<Floats>(logprobs + i) - load<Floats>(old_logprobs + i);
      const Floats clamped = clamp(raw, kLogRatioLimit), advantage = load<Floats>(advantages + i);
      suspect |= is_live & (bit_cast<Ints>(raw - clamped) | bit_cast<Ints>(advantage - advantage));
      counter.add(is_live);
      store(log_ratios.data + i, keep(is_live, clamped));
    }
    n_usable = n_live = counter.total();
    const bool unusual = any(suspect != 0);
    if (unusual) {
      for (int i = 0; i < end; i += kLanes) store(within_limit_.data + i, abs(raw_log_ratio(i)) <= kLogRatioLimit);
      unclamped_ = within_limit_.data;
    }
    for (int input = unusual ? kOldLogprobs : kRequiredInputs; input < kInputs; ++input) {
      if (inputs[input]) require(kInputTable[input].domain, inputs[input]);
    }
  }

  RLK_INLINE Floats at(Input input, int64_t i) const { return load<Floats>(inputs[input] + i); }
  RLK_INLINE Mask live(int64_t i) const { return load<Mask>(live_ + i); }
  // Live, with no NaN input and no infinity where one has no meaning.
  RLK_INLINE Mask usable(int64_t i) const { return load<Mask>(usable_ + i); }
  // A lane mask, which holds anything where a token is not usable.
  const int32_t* unclamped() const { return unclamped_; }
  RLK_INLINE Floats raw_log_ratio(int64_t i) const { return at(kLogprobs, i) - at(kOldLogprobs, i); }

  // Tokens whose value lies outside the domain cease to be usable.
  void require(Domain domain, const float* values) {
    const auto value = [=](int i) { return load<Floats>(values + i); };
    switch (domain) {
      case Domain::Finite: return keep_usable_if([&](int i) { return is_finite(value(i)); });
      case Domain::NotNaN: return keep_usable_if([&](int i) { return abs(value(i)) <= kInfinity; });
      case Domain::Logprob: return keep_usable_if([&](int i) { return comparable(at(kLogprobs, i), value(i)); });
    }
  }

 private:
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
        next_logprobs_(block.next, kLogprobs),
        next_old_logprobs_(block.next, kOldLogprobs),
        next_advantages_(block.next, kAdvantages) {
    // The loops will stop at `end`.
    next_logprobs_.fetch_from(end);
    next_old_logprobs_.fetch_from(end);
    next_advantages_.fetch_from(end);
  }

  void take_ratios() {
    static_assert(kBlock <= kLongestRun && kLogRatioLimit <= kPairLimit);
    exponentiate<Range::WithinPairLimit>(log_ratios.data, ratios_.data, end, next_logprobs_);
  }

  void take_probabilities() { take_p(), take_q(); }
  void take_p() { exponentiate<Range::Any>(inputs[kLogprobs], p_.data, end, next_advantages_); }
  void take_q() { exponentiate<Range::Any>(inputs[kOldLogprobs], q_.data, end, next_old_logprobs_); }

  const float* ratios() const { return ratios_.data; }
  const float* p() const { return p_.data; }
  const float* q() const { return q_.data; }

  // For a caller that only asks on which side of ±`low` and ±`high` the difference p − q lies. Fast exponentials
  // answer that as the exact ones would, except very near a threshold, and only there are the exact ones taken.
  void take_probabilities_to_compare(float low, float high) {
    constexpr float kMargin = 1e-5f;  // twenty times the error of the difference
    const Decay decay(1.0);
    int i = 0;
    for (; i + kGroup <= end; i += kGroup) {
      for (int line = 0; line < kGroup; line += kCacheLine / sizeof(float)) next_logprobs_(i + line);
      const Group logprob = load_group(inputs[kLogprobs] + i), old_logprob = load_group(inputs[kOldLogprobs] + i);
      const Group p = decay(decay.below(logprob, 0.0f)), q = decay(decay.below(old_logprob, 0.0f));
      Floats nearest = splat(kInfinity), largest{};
#pragma GCC unroll 4
      for (int r = 0; r < kGroupRegisters; ++r) {
        const Floats gap = abs(p.registers[r] - q.registers[r]);
        nearest = at_most(at_most(nearest, abs(gap - low)), abs(gap - high));  // a NaN threshold drops out
        largest = at_least(at_least(largest, logprob.registers[r]), old_logprob.registers[r]);
        store(p_.data + i + r * kLanes, p.registers[r]);
        store(q_.data + i + r * kLanes, q.registers[r]);
      }
      if (__builtin_expect(any((nearest < kMargin) | (largest > 0.0f)), false)) take_probabilities(i, i + kGroup);
    }
    take_probabilities(i, end);
  }

  // The compiler drops whatever an objective does not read.
  RLK_INLINE Token token(int64_t i) const {
    next_old_logprobs_(i);
    next_advantages_(i);
    Token token{};
    token.logprob = at(kLogprobs, i);
    token.old_logprob = at(kOldLogprobs, i);
    token.advantage = at(kAdvantages, i);
    if (inputs[kDivergence]) token.divergence = at(kDivergence, i);
    token.log_ratio = load<Floats>(log_ratios.data + i);
    token.unclamped = load<Mask>(unclamped() + i);
    token.ratio = load<Floats>(ratios_.data + i);
    token.p = load<Floats>(p_.data + i);
    token.q = load<Floats>(q_.data + i);
    return token;
  }

 private:
  __attribute__((noinline)) void take_probabilities(int first, int last) {
    exponentiate(inputs[kLogprobs] + first, p_.data + first, last - first);
    exponentiate(inputs[kOldLogprobs] + first, q_.data + first, last - first);
  }
};

}  // namespace rlk::RLK_ISA
