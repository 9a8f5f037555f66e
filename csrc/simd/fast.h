// exp, tanh and log1p to about one unit in the last place, for loops over a whole vocabulary.
#pragma once

#include "simd/table.h"

namespace rlk::RLK_ISA {

// Four registers that take each step together. A polynomial is one long chain of dependent instructions, and a core
// does not look far enough ahead to overlap such chains unless they are interleaved.
constexpr int kGroupRegisters = 4;
constexpr int kGroup = kGroupRegisters * kLanes;

struct Group {
  Floats registers[kGroupRegisters];
};

RLK_INLINE Group load_group(const float* x) {
  return {{load<Floats>(x), load<Floats>(x + kLanes), load<Floats>(x + 2 * kLanes), load<Floats>(x + 3 * kLanes)}};
}

RLK_INLINE Floats part(const Group& group, int index) { return group.registers[index]; }
RLK_INLINE Floats part(float value, int) { return splat(value); }

// Applies a function of registers to groups and scalars.
template <class Function, class... Operands>
RLK_INLINE Group each(Function function, const Operands&... operands) {
  return {{function(part(operands, 0)...), function(part(operands, 1)...), function(part(operands, 2)...),
           function(part(operands, 3)...)}};
}

template <class... Rest>
RLK_INLINE Group polynomial(const Group& x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 1) {
    return each(multiply_add, rest..., x, constant);
  } else {
    return each(multiply_add, polynomial(x, rest...), x, constant);
  }
}

// exp(inv_temperature·d) for d ≤ 0: exactly 1 at 0, and exactly 0 from 2⁻¹²⁷ down.
class Decay {
 public:
  RLK_INLINE explicit Decay(double inv_temperature) : rate_(inv_temperature * kLog2E), floor_(-127.0f / rate_) {}

  // y − peak, made finite so that its product with a weight of 0 is 0.
  template <class Peak>
  RLK_INLINE Group below(const Group& y, const Peak& peak) const {
    return each([](Floats y, Floats peak, Floats floor) { return at_least(y - peak, floor); }, y, peak, floor_);
  }

  // `d` comes from `below`.
  RLK_INLINE Group operator()(const Group& d) const {
    const Group shifted = each(multiply_add, d, rate_, kStepShifter);
    const Group rest = each(multiply_add, d, rate_, each([](Floats x) { return kStepShifter - x; }, shifted));
    return each([](Floats x, Floats shifted) { return x * power_of_step(shifted); }, power_near_zero(rest), shifted);
  }

 private:
  // Minimax fits of 2ˣ within half a step of 0.
  static RLK_INLINE Group power_near_zero(const Group& x) {
    if (kSteps == 32) return polynomial(x, 1.0f, 0.6931573f, 0.2402266f);
    if (kSteps == 8) return polynomial(x, 1.0f, 0.69314724f, 0.24025764f, 0.05549622f);
    return polynomial(x, 1.0f, 0.6931472f, 0.24022648f, 0.0555036f, 0.009618507f, 0.0013390809f, 0.00015326007f);
  }

  float rate_, floor_;
};

RLK_INLINE Group fast_tanh(const Group& x) {
  // A minimax fit of (tanh(x) − x)/x³ on [0, 1].
  const Group square = each([](Floats x) { return x * x; }, x);
  const Group series = polynomial(square, -0.33333296f, 0.13332346f, -0.05387985f, 0.021486698f, -0.007946055f,
                                  0.00230126f, -0.00035840503f);
  const Group near = each(multiply_add, each([](Floats x, Floats square) { return x * square; }, x, square), series, x);
  // Few logits reach their softcap.
  const Floats* squares = square.registers;
  if (!any((squares[0] > 1.0f) | (squares[1] > 1.0f) | (squares[2] > 1.0f) | (squares[3] > 1.0f))) return near;

  const Decay decay(2.0);
  const Group e = decay(decay.below(each([](Floats x) { return -abs(x); }, x), 0.0f));
  const auto choose = [](Floats x, Floats near, Floats e) {
    const Floats far = 1.0f - (e + e) / (1.0f + e);
    return x * x > 1.0f ? (x < 0.0f ? -far : far) : near;
  };
  return each(choose, x, near, e);
}

// For a finite x ≥ 0.
RLK_INLINE Floats fast_log1p(Floats x) {
  // 1 + x = 2ᵏ·(1 + f) with 1 + f in [√½, √2), and ln(1 + f) = 2·atanh(s). Where k is 0, f is x without a rounding.
  constexpr int32_t kRootHalf = 0x3f3504f3, kMantissa = 0x007fffff;
  const Ints bits = bit_cast<Ints>(1.0f + x) - kRootHalf, k = bits >> 23;
  const Floats f = k == 0 ? x : bit_cast<Floats>((bits & kMantissa) + kRootHalf) - 1.0f;
  const Floats s = f / (2.0f + f), square = s * s;
  Floats series = multiply_add(square, splat(2.0f / 9), splat(2.0f / 7));
  series = multiply_add(square, multiply_add(square, series, splat(2.0f / 5)), splat(2.0f / 3));
  const Floats near = s * multiply_add(square, series, splat(2.0f));
  return multiply_add(__builtin_convertvector(k, Floats), splat(kLn2), near);
}

}  // namespace rlk::RLK_ISA
