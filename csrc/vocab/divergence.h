// The divergence of two softmaxes over one row, and its gradient. backends/reference/divergence.py has the formulas.
//
// Where the policies nearly agree, a term is a small difference of near equals. There it comes from a series in the
// log-ratio, so it is never negative, and an error in either mass enters only as its square.
#pragma once

#include "vocab/formats.h"

namespace rlk::RLK_ISA {

// The stages of a block stay in L1, and only the first and the last depend on a format.
constexpr int kDivergenceBlock = 256;

class SoftmaxBlock {
 public:
  RLK_INLINE explicit SoftmaxBlock(const SoftmaxRow& row)
      : logits_(row.logits), constants_(*row.constants), decay_(constants_.transform.inv_temperature) {}

  // Takes `length` logits from `start` on. The rest of the last group has no probability.
  void read(int64_t start, int length) {
    with_format(logits_.dtype, [&](auto format) {
      using Format = decltype(format);
      const auto read_y = constants_.transform.inv_softcap ? read_as<Format, true> : read_as<Format, false>;
      read_y(logits_.data + start * Format::kSize, length, constants_.transform.inv_softcap, y);
    });
    const float peak = constants_.peak, inv_temperature = constants_.transform.inv_temperature;
    const float inv_mass = 1 / constants_.mass;
    const Decay decay = decay_;
    const auto normalized = [](Floats weight, Floats inv_mass) { return weight * inv_mass; };
    const auto scaled = [](Floats y, Floats peak, Floats inv_temperature) { return (y - peak) * inv_temperature; };
    for (int i = 0; i < length; i += kGroup) {
      const Group values = load_group(y + i);
      Float32::write(z + i, each(scaled, values, peak, inv_temperature));
      Float32::write(probability + i, each(normalized, decay(decay.below(values, peak)), inv_mass));
    }
  }

  alignas(kCacheLine) float y[kDivergenceBlock], z[kDivergenceBlock], probability[kDivergenceBlock];

 private:
  template <class Format, bool kSoftcap>
  static void read_as(const char* logits, int length, float inv_softcap, float* y) {
    int i = 0;
    for (; i + kGroup <= length; i += kGroup) {
      prefetch_ahead<Format>(logits + i * Format::kSize);
      Float32::write(y + i, softcapped<kSoftcap>(Format::read(logits + i * Format::kSize), inv_softcap));
    }
    if (const int rest = length - i) {
      Float32::write(y + i, softcapped<kSoftcap>(read_some<Format>(logits + i * Format::kSize, rest), inv_softcap));
      for (int pad = length; pad < i + kGroup; ++pad) y[pad] = -kInfinity;
    }
  }

  const LogitRow logits_;
  const SoftmaxConstants constants_;
  const Decay decay_;
};

// Some tokens under both policies. `log_ratio` is ln(p / q), and is NaN where neither gives a token any probability.
struct Compared {
  Floats p, q, log_ratio;
};

struct DivergenceTerms {
  Floats value, slope;  // the slope is by ln p
};

RLK_INLINE Mask is_near(Floats log_ratio) { return abs(log_ratio) < 0.5f; }

// eˣ − 1 − x, for an x that `is_near`.
RLK_INLINE Floats exp_remainder(Floats x) {
  Floats series = multiply_add(x, splat(1.0f / 40320), splat(1.0f / 5040));
  series = multiply_add(x, multiply_add(x, series, splat(1.0f / 720)), splat(1.0f / 120));
  series = multiply_add(x, multiply_add(x, series, splat(1.0f / 24)), splat(1.0f / 6));
  return x * x * multiply_add(x, series, splat(0.5f));
}

// A token of no probability adds nothing, though its log-ratio is not finite.
RLK_INLINE Floats weighted(Floats p, Floats log_ratio) { return keep(p != 0.0f, p * log_ratio); }

// p − q
RLK_INLINE Floats gap(const Compared& x) {
  return is_near(x.log_ratio) ? x.q * (x.log_ratio + exp_remainder(x.log_ratio)) : x.p - x.q;
}

// p·ln(p / q) − p + q
RLK_INLINE Floats kl_term(const Compared& x) {
  return is_near(x.log_ratio) ? x.p * exp_remainder(-x.log_ratio) : weighted(x.p, x.log_ratio) + (x.q - x.p);
}

template <Metric kMetric>
RLK_INLINE DivergenceTerms divergence_terms(const Compared& x, [[maybe_unused]] float beta) {
  const auto [p, q, log_ratio] = x;
  if constexpr (kMetric == Metric::kKl) {
    return {kl_term({q, p, -log_ratio}), gap(x)};
  } else if constexpr (kMetric == Metric::kReverseKl) {
    return {kl_term(x), weighted(p, log_ratio)};
  } else if constexpr (kMetric == Metric::kTv) {
    const Floats difference = gap(x);
    const Floats sign = difference > 0.0f ? splat(1.0f) : difference < 0.0f ? splat(-1.0f) : difference;
    return {0.5f * abs(difference), 0.5f * p * sign};
  } else {
    // One logarithm serves both: that of the larger probability over the mixture, which is at least 0.
    const Mask p_is_larger = log_ratio > 0.0f;
    const Floats mixture = (1 - beta) * p + beta * q, share = p_is_larger ? splat(beta) : splat(1 - beta);
    const Floats larger = fast_log1p(share * abs(gap(x)) / at_least(mixture, splat(__FLT_MIN__)));
    const Compared policy{p, mixture, p_is_larger ? larger : larger + log_ratio};
    const Compared other{q, mixture, p_is_larger ? larger - log_ratio : larger};
    return {(1 - beta) * kl_term(policy) + beta * kl_term(other), (1 - beta) * weighted(p, policy.log_ratio)};
  }
}

// Both policies' rows, a block at a time.
class BlockPair {
 public:
  RLK_INLINE BlockPair(const SoftmaxRow& policy_row, const SoftmaxRow& other_row)
      : policy(policy_row),
        other(other_row),
        row_length_(policy_row.logits.length),
        log_mass_ratio_(__builtin_log(policy_row.constants->mass / other_row.constants->mass)) {}

  // The length of the block at `start`.
  RLK_INLINE int read(int64_t start) {
    const int length = row_length_ - start < kDivergenceBlock ? row_length_ - start : kDivergenceBlock;
    policy.read(start, length);
    other.read(start, length);
    return length;
  }

  RLK_INLINE Compared at(int i) const {
    return {load<Floats>(policy.probability + i), load<Floats>(other.probability + i),
            load<Floats>(policy.z + i) - load<Floats>(other.z + i) - log_mass_ratio_};
  }

  SoftmaxBlock policy, other;

 private:
  const int64_t row_length_;
  const float log_mass_ratio_;
};

template <Metric kMetric>
DivergenceSums divergence_sums_as(const SoftmaxRow& policy, const SoftmaxRow& other, float beta) {
  BlockPair blocks(policy, other);
  Doubles values{}, slopes{};
  for (int64_t start = 0; start < policy.logits.length; start += kDivergenceBlock) {
    const int length = blocks.read(start);
    Floats value{}, slope{};
    for (int i = 0; i < length; i += kLanes) {
      const DivergenceTerms terms = divergence_terms<kMetric>(blocks.at(i), beta);
      value += terms.value;
      slope += terms.slope;
    }
    const Widened wide_value = widened(value), wide_slope = widened(slope);
    values += wide_value.low + wide_value.high;
    slopes += wide_slope.low + wide_slope.high;
  }
  return {sum_lanes(values), sum_lanes(slopes)};
}

template <class Format>
RLK_INLINE void write_block(const float* values, int length, char* out) {
  int i = 0;
  for (; i + kGroup <= length; i += kGroup) Format::write(out + i * Format::kSize, load_group(values + i));
  if (const int rest = length - i) write_some<Format>(out + i * Format::kSize, rest, load_group(values + i));
}

template <Metric kMetric>
void divergence_gradient_as(const SoftmaxRow& policy, const SoftmaxRow& other, float beta, DivergenceUpstream upstream,
                            char* out, DType out_dtype) {
  const Transform transform = policy.constants->transform;
  const float factor = transform.chain() * upstream.gradient, offset = transform.chain() * upstream.times_slopes;
  BlockPair blocks(policy, other);
  alignas(kCacheLine) float gradient[kDivergenceBlock] = {};
  for (int64_t start = 0; start < policy.logits.length; start += kDivergenceBlock) {
    const int length = blocks.read(start);
    for (int i = 0; i < length; i += kLanes) {
      const Compared x = blocks.at(i);
      const Floats grad_y = factor * divergence_terms<kMetric>(x, beta).slope - offset * x.p;
      const Floats y = load<Floats>(blocks.policy.y + i);
      store(gradient + i, transform.inv_softcap ? grad_y * multiply_add(-y, y, splat(1.0f)) : grad_y);
    }
    with_format(out_dtype, [&](auto format) {
      write_block<decltype(format)>(gradient, length, out + start * decltype(format)::kSize);
    });
  }
}

template <class Visitor>
RLK_INLINE auto with_metric(Metric metric, Visitor visit) {
  if (metric == Metric::kKl) return visit(std::integral_constant<Metric, Metric::kKl>{});
  if (metric == Metric::kReverseKl) return visit(std::integral_constant<Metric, Metric::kReverseKl>{});
  if (metric == Metric::kJsd) return visit(std::integral_constant<Metric, Metric::kJsd>{});
  return visit(std::integral_constant<Metric, Metric::kTv>{});
}

inline DivergenceSums divergence_sums_row(const SoftmaxRow& policy, const SoftmaxRow& other, Metric metric,
                                          float beta) {
  return with_metric(metric, [&](auto chosen) {
    return divergence_sums_as<decltype(chosen)::value>(policy, other, beta);
  });
}

inline void divergence_gradient_row(const SoftmaxRow& policy, const SoftmaxRow& other, Metric metric, float beta,
                                    DivergenceUpstream upstream, char* out, DType out_dtype) {
  with_metric(metric, [&](auto chosen) {
    divergence_gradient_as<decltype(chosen)::value>(policy, other, beta, upstream, out, out_dtype);
  });
}

}  // namespace rlk::RLK_ISA
