// Powers of two in steps of 1/kSteps, from a table that one shuffle reads. An exponential that takes its nearest step
// from here needs only a short polynomial for the rest.
#pragma once

#include "simd/vector.h"

namespace rlk::RLK_ISA {

#if defined(RLK_X86) && RLK_LANES > 4
constexpr int kStepBits = kLanes == 16 ? 5 : 3;
#else
constexpr int kStepBits = 0;
#endif
constexpr int kSteps = 1 << kStepBits;

constexpr double kLn2 = 0x1.62e42fefa39efp-1;
constexpr double kLog2E = 0x1.71547652b82fep0;

// Adding this to a float rounds it to a step, and leaves that in the low bits with the exponent's bias added.
constexpr float kStepShifter = 0x1.8p23f / kSteps + 127;

template <class Element>
class StepTable {
 public:
  template <class Entry>
  constexpr explicit StepTable(Entry entry) {
    for (int step = 0; step < kSteps; ++step) entries_[step] = entry(step);
  }

  // The bits of the entries for sums with kStepShifter.
  RLK_INLINE Floats at([[maybe_unused]] Floats shifted) const {
#if defined(RLK_X86) && RLK_LANES == 16
    return _mm512_permutex2var_ps(load<Floats>(entries_), __m512i(shifted), load<Floats>(entries_ + kLanes));
#elif defined(RLK_X86) && RLK_LANES == 8
    return _mm256_permutevar8x32_ps(load<Floats>(entries_), __m256i(shifted));
#else
    return splat(load<float>(entries_));
#endif
  }

 private:
  alignas(64) Element entries_[kSteps]{};
};

constexpr double root_of_two(int step) {
  double sum = 1.0;
  for (int power = 20; power > 0; --power) sum = 1.0 + sum * (kLn2 * step / kSteps) / power;
  return sum;
}

// 2 to the power of a step, rounded to float32. The step −127 gives 0.
RLK_INLINE Floats power_of_step(Floats shifted) {
  // Moved up into the exponent, the step k + f reads as 2ᵏ·(1 + f). The table bends that line into 2ᵏ·2ᶠ.
  static constexpr StepTable<int32_t> kBend(
      [](int step) { return (float(root_of_two(step)) - 1.0 - 1.0 * step / kSteps) * 0x1p23; });
  return bit_cast<Floats>((bit_cast<Words>(shifted) << (23 - kStepBits)) + bit_cast<Words>(kBend.at(shifted)));
}

// What that rounding left out, relative to the power.
RLK_INLINE Floats error_of_step(Floats shifted) {
  static constexpr StepTable<float> kError([](int step) { return root_of_two(step) / float(root_of_two(step)) - 1; });
  return kError.at(shifted);
}

}  // namespace rlk::RLK_ISA
