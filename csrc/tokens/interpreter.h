// Runs a custom objective's program on a block. Each instruction is one tight loop over a strip of tokens, which is
// long enough to hide the cost of choosing the loop, and short enough that the temporaries stay in the L1 cache.
#pragma once

#include "tokens/objectives.h"

namespace rlk::RLK_ISA {

constexpr int kStrip = 256;

RLK_INLINE Mask as_mask(Floats flags) { return bit_cast<Mask>(flags); }

RLK_INLINE Floats square_root(Floats x) {
#if defined(RLK_X86)
  return RLK_X86(sqrt_ps)(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// The compiler drops the loads of operands that `function` ignores.
template <class Function>
RLK_INLINE void map_slots(const float* a, const float* b, const float* c, float* out, int length, Function function) {
  const auto one_register = [&](int64_t i) {
    store(out + i, bit_cast<Floats>(function(load<Floats>(a + i), load<Floats>(b + i), load<Floats>(c + i))));
  };
  if (length == kStrip) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < kStrip; i += kLanes) one_register(i);
  } else {
    for (int64_t i = 0; i < length; i += kLanes) one_register(i);
  }
}

__attribute__((noinline)) inline void execute(const Instruction& step, float* const* slots, int length) {
  const float *a = slots[step.operands[0]], *b = slots[step.operands[1]], *c = slots[step.operands[2]];
  float* out = slots[step.out];
#define RLK_MAP(result)                                                                             \
  map_slots(a, b, c, out, length,                                                                   \
            [](Floats x, [[maybe_unused]] Floats y, [[maybe_unused]] Floats z) { return result; }); \
  break
  switch (step.op) {
    case Op::Add: RLK_MAP(x + y);
    case Op::Sub: RLK_MAP(x - y);
    case Op::Mul: RLK_MAP(x * y);
    case Op::Div: RLK_MAP(x / y);
    case Op::Neg: RLK_MAP(-x);
    case Op::Abs: RLK_MAP(abs(x));
    case Op::Sqrt: RLK_MAP(square_root(x));
    case Op::Exp: {
      float x[kStrip];  // the result may have the operand's slot
      std::memcpy(x, a, length * sizeof(float));
      return exponentiate(x, out, length);
    }
    case Op::Log: RLK_MAP(exact_log(x));
    // A NaN on either side is passed on. Adding 0 settles a tie between −0 and +0.
    case Op::Minimum: RLK_MAP((y == y ? at_most(x, y) : y) + 0.0f);
    case Op::Maximum: RLK_MAP((y == y ? at_least(x, y) : y) + 0.0f);
    case Op::Lt: RLK_MAP(x < y);
    case Op::Le: RLK_MAP(x <= y);
    case Op::Eq: RLK_MAP(x == y);
    case Op::Ne: RLK_MAP(x != y);
    case Op::And: RLK_MAP(as_mask(x) & as_mask(y));
    case Op::Or: RLK_MAP(as_mask(x) | as_mask(y));
    case Op::Not: RLK_MAP(~as_mask(x));
    case Op::Where: RLK_MAP(as_mask(x) < 0 ? y : z);
    case Op::AndNot: RLK_MAP(~as_mask(x) & as_mask(y));
    case Op::ProductTimes: RLK_MAP(x * y * z);
    case Op::ProductPlus: RLK_MAP(x * y + z);
    case Op::ProductMinus: RLK_MAP(x * y - z);
    case Op::MinusProduct: RLK_MAP(z - x * y);
  }
#undef RLK_MAP
}

class Interpreter {
 public:
  // A token with a NaN among the user's inputs ceases to be usable.
  Interpreter(const Block& block, TokenBlock& tokens, const Routine& routine, const float* numbers)
      : tokens_(tokens),
        routine_(routine),
        numbers_(numbers),
        columns_{tokens.inputs[kLogprobs], tokens.inputs[kOldLogprobs], tokens.inputs[kAdvantages],
                 tokens.log_ratios.data, tokens.ratios(), tokens.p(), tokens.q(),
                 reinterpret_cast<const float*>(tokens.unclamped())} {
    for (int input = 0; input < routine.n_inputs; ++input) {
      const float* values = stage(column_of(block, kInputs + input), tokens.length, buffers_[input]);
      tokens.require(Domain::NotNaN, values);
      columns_[column::kSize + input] = values;
    }
  }

  // Calls consume(i, token, term) for each register of tokens.
  template <class Consume>
  RLK_INLINE void run(Consume consume) const {
    if (tokens_.end == 0) return;
    const int n_columns = column::kSize + routine_.n_inputs, n_own = routine_.n_slots - n_columns;
    // The usual program takes a few kilobytes of the stack. With shorter strips even the largest takes about 64.
    const int strip = n_own <= kMaxSteps / 8 ? kStrip : kStrip / 8;
    float* own = static_cast<float*>(__builtin_alloca_with_align(n_own * strip * sizeof(float), 8 * kCacheLine));
    float** slots = static_cast<float**>(__builtin_alloca(routine_.n_slots * sizeof(float*)));
    for (int slot = 0; slot < n_own; ++slot) slots[n_columns + slot] = own + slot * strip;

    // A uniform value fills a strip too, so that one loop serves every mix of operands.
    const int longest = tokens_.end < strip ? tokens_.end : strip;
    for (int number = 0; number < routine_.n_numbers; ++number) {
      const Floats value = splat(numbers_[number]);
      for (int i = 0; i < longest; i += kLanes) store(own + number * strip + i, value);
    }
    const Instruction* body = routine_.code + routine_.n_uniform_instructions;
    const Instruction* const last = routine_.code + routine_.n_instructions;
    for (const Instruction* step = routine_.code; step != body; ++step) execute(*step, slots, longest);
    take_probabilities(slots);

    const int* results = routine_.results;
    for (int first = 0; first < tokens_.end; first += strip) {
      const int length = tokens_.end - first < strip ? tokens_.end - first : strip;
      // The host has checked that no instruction writes a column.
      for (int slot = 0; slot < n_columns; ++slot) slots[slot] = const_cast<float*>(columns_[slot]) + first;
      for (const Instruction* step = body; step != last; ++step) execute(*step, slots, length);
      const float *loss = slots[results[0]], *derivative = slots[results[1]];
      const float *clipped = slots[results[2]], *capped = slots[results[3]];
      for (int64_t i = 0; i < length; i += kLanes) {
        const Term term{load<Floats>(loss + i), load<Floats>(derivative + i), load<Mask>(clipped + i),
                        load<Mask>(capped + i)};
        consume(first + i, tokens_.token(first + i), term);
      }
    }
  }

 private:
  void take_probabilities(const float* const* slots) const {
    if (routine_.only_compares) {
      const auto magnitude = [&](int index) { return __builtin_fabsf(*slots[routine_.thresholds[index]]); };
      return tokens_.take_probabilities_to_compare(magnitude(0), magnitude(1));
    }
    if (routine_.reads[column::kProb]) tokens_.take_p();
    if (routine_.reads[column::kOldProb]) tokens_.take_q();
  }

  TokenBlock& tokens_;
  const Routine& routine_;
  const float* const numbers_;
  const float* columns_[column::kSize + kMaxUserInputs];
  Buffer<float> buffers_[kMaxUserInputs];
};

// The block's live tokens, and the sum or the maximum of the routine's result over its usable ones.
inline void reduce_block(const Block& block, const Routine& routine, const float* numbers, bool maximum,
                         double* fields) {
  TokenBlock tokens(block);
  const Interpreter interpreter(block, tokens, routine, numbers);
  if (routine.reads[column::kRatio]) tokens.take_ratios();
  Buffer<float> values;
  const Floats neutral = splat(maximum ? -kInfinity : 0.0f);
  interpreter.run([&](int i, const Token&, const Term& term) {
    store(values.data + i, tokens.usable(i) ? term.loss : neutral);
  });
  fields[summary::kTokens] = tokens.n_live;
  if (!maximum) {
    fields[summary::kValue] = fold(values, tokens.end);
    return;
  }
  Floats largest = neutral;
  Mask has_nan{};
  for (int i = 0; i < tokens.end; i += kLanes) {
    const Floats x = load<Floats>(values.data + i);
    largest = at_least(largest, x);
    has_nan |= x != x;
  }
  fields[summary::kValue] = any(has_nan) ? kNaN : max_lanes(largest);
}

}  // namespace rlk::RLK_ISA
