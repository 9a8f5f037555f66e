// The loss driver: masking, weights, the KL term, sums and statistics.
#pragma once

#include "tokens/interpreter.h"
#include "tokens/objectives.h"
#include "tokens/sums.h"

namespace rlk::RLK_ISA {

inline void summarize_block(const Block& block, bool with_log_ratio, double* fields) {
  if (with_log_ratio) {
    const StagedBlock staged(block);
    Buffer<float> log_ratios;
    for (int i = 0; i < staged.end; i += kLanes) {
      store(log_ratios.data + i, keep(staged.usable(i), staged.raw_log_ratio(i)));
    }
    fields[summary::kTokens] = staged.n_live;
    fields[summary::kValue] = fold(log_ratios, staged.end);
  } else {
    Buffer<int32_t> live;
    Counter n_live;
    const int end = stage_mask(block.mask, block.extent, live);
    for (int i = 0; i < end; i += kLanes) n_live.add(load<Mask>(live.data + i));
    fields[summary::kTokens] = n_live.total();
    fields[summary::kValue] = 0.0;
  }
}

// The two sources of a block's terms. Each takes the ratios, and `run` calls consume(i, token, term) for each register.
template <class Objective>
class HandWritten {
 public:
  HandWritten(const Block&, TokenBlock& tokens, const LossSettings& settings, Sequence sequence)
      : tokens_(tokens), settings_(settings), mean_log_ratio_(sequence.mean_log_ratio) {
    tokens.take_ratios();
    Objective::prepare(tokens, settings.objective);
  }

  template <class Consume>
  RLK_INLINE void run(Consume consume) const {
    const Parameters parameters = settings_.objective;
    if (!settings_.sequence_ratio) {
      for (int64_t i = 0; i < tokens_.end; i += kLanes) {
        const Token token = tokens_.token(i);
        consume(i, token, Objective::term(token, parameters));
      }
      return;
    }
    const Floats mean = splat(mean_log_ratio_), log_ratio = clamp(mean, kLogRatioLimit), ratio = exact_exp(log_ratio);
    for (int i = 0; i < tokens_.end; i += kLanes) {
      const Token token = tokens_.token(i);
      Token of_sequence = token;
      of_sequence.log_ratio = log_ratio;
      of_sequence.unclamped = ~(abs(mean) > kLogRatioLimit);
      of_sequence.ratio = ratio;
      consume(i, token, Objective::term(of_sequence, parameters));
    }
  }

 private:
  const TokenBlock& tokens_;
  const LossSettings& settings_;
  const float mean_log_ratio_;
};

struct Interpreted : Interpreter {
  Interpreted(const Block& block, TokenBlock& tokens, const LossSettings& settings, Sequence sequence)
      : Interpreter(block, tokens, *settings.routine, sequence.numbers) {
    tokens.take_ratios();
  }
};

template <class Terms>
class LossBlock {
 public:
  LossBlock(const Block& block, const LossSettings& settings, Sequence sequence, double* fields)
      : tokens_(block),
        objective_(block, tokens_, settings, sequence),
        settings_(settings),
        sequence_(sequence),
        fields_(fields) {}

  void run(int length, float* terms_out, float* gradient_out) {
    // The last register of a ragged block would run past the output.
    float* gradient = gradient_out && tokens_.end <= length ? gradient_out : gradient_.data;
    evaluate(gradient);
    if (tokens_.n_usable < tokens_.n_live) {
      const auto poison = [&](int i, Floats x) { return tokens_.live(i) & ~tokens_.usable(i) ? splat(kNaN) : x; };
      update(terms_.data, poison);
      update(gradient, poison);
    }
    write_out(terms_.data, tokens_.length, length, 0.0f, terms_out);
    write_out(gradient, tokens_.length, length, 0.0f, gradient_out);
    fields_[loss::kTermSum] = fold(terms_, tokens_.end);

    // The statistics leave out terms that are not finite. Those are rare, so they are looked for afterwards.
    if (!__builtin_isfinite(fields_[loss::kTermSum])) {
      tokens_.require(Domain::Finite, terms_.data);
      tokens_.take_ratios();
      evaluate(gradient_.data);
    }
    fields_[loss::kTokens] = tokens_.n_live;
    fields_[loss::kNonfinite] = tokens_.n_live - tokens_.n_usable;
    fields_[loss::kLogRatioSum] = fold(tokens_.log_ratios, tokens_.end);
    fields_[loss::kApproxKlSum] = fold(approx_kls_, tokens_.end);
    fields_[loss::kKlPenaltySum] = settings_.kl_estimator == KlEstimator::None ? 0.0 : fold(kls_, tokens_.end);
  }

 private:
  void evaluate(float* gradient) {
    apply_objective(gradient);
    if (tokens_.inputs[kWeights]) {
      const auto weigh = [&](int i, Floats x) { return masked(i, tokens_.at(kWeights, i) * x); };
      update(terms_.data, weigh);
      update(gradient, weigh);
    }
    if (settings_.kl_estimator != KlEstimator::None) add_kl_penalty(gradient);
    if (settings_.mean_within_sequence) {
      update(gradient, [&](int i, Floats x) { return masked(i, x / sequence_.n_tokens); });
    }
  }

  void apply_objective(float* gradient) {
    Counter n_clipped, n_clipped_positive, n_clipped_negative, n_capped;
    objective_.run([&](int64_t i, const Token& token, const Term& policy) __attribute__((always_inline)) {
      const Mask clipped = tokens_.usable(i) & policy.clipped;
      n_clipped.add(clipped);
      n_clipped_positive.add(clipped & (token.advantage > 0.0f));
      n_clipped_negative.add(clipped & (token.advantage < 0.0f));
      n_capped.add(tokens_.usable(i) & policy.capped);
      const Floats term = masked(i, policy.loss), derivative = masked(i, policy.derivative);
      store(terms_.data + i, term);
      store(gradient + i, derivative);
      store(approx_kls_.data + i, token.approx_kl());
    });
    fields_[loss::kClippedPositive] = n_clipped_positive.total();
    fields_[loss::kClippedNegative] = n_clipped_negative.total();
    fields_[loss::kClippedZero] = n_clipped.total() - n_clipped_positive.total() - n_clipped_negative.total();
    fields_[loss::kCapped] = n_capped.total();
  }

  void add_kl_penalty(float* gradient) {
    for (int i = 0; i < tokens_.end; i += kLanes) {
      const Term penalty = kl_term(settings_.kl_estimator, tokens_.token(i), tokens_.at(kRefLogprobs, i));
      store(kls_.data + i, masked(i, penalty.loss));
      store(terms_.data + i, masked(i, load<Floats>(terms_.data + i) + settings_.kl_coef * penalty.loss));
      store(gradient + i, masked(i, load<Floats>(gradient + i) + settings_.kl_coef * penalty.derivative));
    }
  }

  // Adding 0 turns −0 into +0.
  RLK_INLINE Floats masked(int64_t i, Floats x) const { return keep(tokens_.usable(i), x + 0.0f); }

  template <class Function>
  RLK_INLINE void update(float* values, Function function) {
    for (int i = 0; i < tokens_.end; i += kLanes) store(values + i, function(i, load<Floats>(values + i)));
  }

  TokenBlock tokens_;
  const Terms objective_;
  Buffer<float> terms_, gradient_, approx_kls_, kls_;
  const LossSettings settings_;
  const Sequence sequence_;
  double* const fields_;
};

template <class Terms>
void loss_block(const Block& block, const LossSettings& settings, Sequence sequence, float* terms, float* gradient,
                double* fields) {
  LossBlock<Terms>(block, settings, sequence, fields).run(block.length, terms, gradient);
}

inline void scale_gradient_block(const float* gradient, Column scale, int length, void* out, DType out_dtype) {
  const uintptr_t two_blocks_ahead = reinterpret_cast<uintptr_t>(gradient) + 2 * kBlock * sizeof(float);
  for (size_t byte = 0; byte < length * sizeof(float); byte += kCacheLine) prefetch(two_blocks_ahead + byte);
  // Padding and sequences without an advantage are half of many batches.
  static constexpr float kZeros[kBlock] = {};
  if (out == gradient && std::memcmp(gradient, kZeros, length * sizeof(float)) == 0) return;
  Buffer<float> gradient_buffer, scale_buffer, tail;
  const float* unscaled = stage({gradient, 1, DType::Float32}, length, gradient_buffer);
  // One scale for all tokens stays in one register's worth of the buffer.
  const float* scales = stage(scale, scale.stride ? length : kLanes, scale_buffer);
  const int position_mask = scale.stride ? -1 : 0;
  const int size = out_dtype == DType::Float32 ? 4 : 2;
  // The last register of a ragged block would run past the output.
  char* target = static_cast<char*>(length % kLanes ? tail.data : out);
  for (int i = 0; i < length; i += kLanes) {
    const Floats x = load<Floats>(unscaled + i);
    const Floats scaled = keep(x != 0.0f, x * load<Floats>(scales + (i & position_mask)));
    if (out_dtype == DType::Float32) {
      store(target + i * size, scaled);
    } else if (out_dtype == DType::BFloat16) {
      store_bfloat16(target + i * size, scaled);
    } else {
      store_float16(target + i * size, scaled);
    }
  }
  if (target != out) std::memcpy(out, target, length * size);
}

}  // namespace rlk::RLK_ISA
