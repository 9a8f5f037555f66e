// exp and tanh to about one unit in the last place, for loops over a whole vocabulary.
#pragma once

#include "simd/vector.h"

namespace rlk::RLK_ISA {

// Four registers that take each step together. A polynomial is one long chain of dependent instructions, and a core
// does not look far enough ahead to overlap such chains unless they are interleaved.
constexpr int kGroupRegisters = 4;
constexpr int kGroup = kGroupRegisters * kLanes;

struct Group {
  Floats registers[kGroupRegisters];
};

RLK_INLINE Floats part(const Group& group, int index) { return group.registers[index]; }
RLK_INLINE Floats part(float value, int) { return splat(value); }

// Applies a function of registers to groups and scalars.
template <class Function, class... Operands>
RLK_INLINE Group each(Function function, const Operands&... operands) {
  return {{function(part(operands, 0)...), function(part(operands, 1)...), function(part(operands, 2)...),
           function(part(operands, 3)...)}};
}

// a·b + c, rounded once where the instruction set can.
RLK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(RLK_X86) && defined(__FMA__)
  return RLK_X86(fmadd_ps)(a, b, c);
#else
  return a * b + c;
#endif
}

template <class... Rest>
RLK_INLINE Group polynomial(const Group& x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 1) {
    return each(multiply_add, rest..., x, constant);
  } else {
    return each(multiply_add, polynomial(x, rest...), x, constant);
  }
}

// exp(gain·d) for d ≤ 0: exactly 1 at 0, and exactly 0 from 2⁻¹²⁷ down.
class Decay {
 public:
  RLK_INLINE explicit Decay(double gain) : rate_(gain * kLog2E), floor_(-127.0f / rate_) {}

  // y − peak, made finite so that its product with a weight of 0 is 0.
  RLK_INLINE Group below(const Group& y, float peak) const {
    return each([](Floats y, Floats peak, Floats floor) { return at_least(y - peak, floor); }, y, peak, floor_);
  }

  // `d` comes from `below`.
  RLK_INLINE Group operator()(const Group& d) const {
    // The addition rounds to an integer and leaves it in the low bits, with the exponent's bias added.
    constexpr float kShifter = 0x1.8p23f + 127;
    const Group shifted = each(multiply_add, d, rate_, kShifter);
    const Group fraction = each(multiply_add, d, rate_, each([](Floats x) { return kShifter - x; }, shifted));
    // A minimax fit of 2ˣ on [−½, ½].
    const Group power =
        polynomial(fraction, 1.0f, 0.6931472f, 0.24022648f, 0.0555036f, 0.009618507f, 0.0013390809f, 0.00015326007f);
    return each([](Floats x, Floats n) { return x * bit_cast<Floats>(bit_cast<Words>(n) << 23); }, power, shifted);
  }

 private:
  static constexpr double kLog2E = 0x1.71547652b82fep0;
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

}  // namespace rlk::RLK_ISA
