// exp and log that equal the float64 function rounded to float32, on every input (tests/backends/test_exact_math.py).
// That is proved by trying them all, so they are the one place on the exact path that may use fused multiply-adds.
#pragma once

#include "simd/table.h"

namespace rlk::RLK_ISA {

// The high part has 32 significant bits, so its product with an exponent is exact.
constexpr double kLn2High = 0x1.62e42feep-1;
constexpr double kLn2Low = 0x1.a39ef35793c76p-33;

// Beyond this the exponential is 0 or infinity in float32.
constexpr float kExpLimit = 112.0f;

// exp of kCount values within ±kExpLimit, or NaN. `out` may be `x`.
// Each step is taken for all of them together: a core does not look far enough ahead to overlap such long chains of
// dependent instructions by itself, and one register at a time takes three times as long.
template <int kCount>
RLK_INLINE void exp_in_float64(const float* x, float* out) {
  constexpr int kChains = kCount / kDoubleLanes;
  // Adding this rounds to an integer and leaves it in the low bits, with the exponent's bias added.
  constexpr double kShifter = 0x1.8p52 + 1023;
  static constexpr double kTaylor[] = {1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320,
                                       1.0 / 5040,      1.0 / 720,      1.0 / 120,     1.0 / 24,     1.0 / 6,
                                       1.0 / 2,         1.0,            1.0};

  // x = k·ln 2 + r
  Doubles r[kChains], scale[kChains], series[kChains];
  for (int i = 0; i < kChains; ++i) {
    const Doubles wide = load_widened(x + i * kDoubleLanes);
    const Doubles shifted = multiply_add_doubles(wide, every(kLog2E), every(kShifter)), k = shifted - kShifter;
    r[i] = multiply_add_doubles(k, every(-kLn2Low), multiply_add_doubles(k, every(-kLn2High), wide));
    scale[i] = bit_cast<Doubles>(bit_cast<Longs>(shifted) << 52);
    series[i] = every(kTaylor[0]);
  }
#pragma GCC unroll 12
  for (int power = 1; power <= 12; ++power) {
    for (int i = 0; i < kChains; ++i) series[i] = multiply_add_doubles(series[i], r[i], every(kTaylor[power]));
  }
  for (int i = 0; i < kChains; ++i) store_rounded(out + i * kDoubleLanes, series[i] * scale[i]);
}

struct Attempt {
  Floats value;
  Mask near_tie;  // elsewhere `value` is correctly rounded, unless the input is `beyond_pairs`
};

// exp(x) = power·exp(head + tail), where the subtraction that gives `head` is exact.
struct Reduced {
  Floats power, head, tail;
};

RLK_INLINE Reduced reduced(Floats x) {
  constexpr float kLn2Head = kLn2, kLn2Tail = kLn2 - kLn2Head;
  const Floats shifted = multiply_add(x, splat(kLog2E), splat(kStepShifter)), step = shifted - kStepShifter;
  return {power_of_step(shifted), multiply_add(step, splat(-kLn2Head), x),
          multiply_add(step, splat(-kLn2Tail), error_of_step(shifted))};
}

// Carries about 36 bits in pairs of float32, in half the instructions of float64. That settles the rounding of all but
// about one value in 6,000 (in 400 on AVX2). It needs fused multiply-adds and a table.
constexpr bool kHasExpInPairs = kSteps > 1;
constexpr float kPairLimit = 50.0f;  // within it no intermediate value that matters is subnormal
RLK_INLINE Mask beyond_pairs(Floats x) { return abs(x) > kPairLimit; }

RLK_INLINE Attempt exp_in_pairs(const Reduced& parts) {
  constexpr float kSlack = 0x3p-23f;  // for the error of `low`; with 0x2p-23, two inputs come out wrong
  const auto [power, head, tail] = parts;

  // exp(r) = 1 + head + rest. The series is too flat to notice the tail, and need not wait for it.
  const Floats r = head + tail;
  Floats series = kSteps == 32 ? splat(1.0f / 24) : multiply_add(head, splat(1.0f / 120), splat(1.0f / 24));
  series = multiply_add(head, multiply_add(head, series, splat(1.0f / 6)), splat(0.5f));
  const Floats rest = multiply_add(r * r, series, tail);

  const Floats high = multiply_add(power, head, power);
  const Floats low = multiply_add(power, rest, multiply_add(power, head, power - high));
  const Floats inner = multiply_add(low, splat(1 - kSlack), high), outer = multiply_add(low, splat(1 + kSlack), high);
  return {inner, inner != outer};
}

// For one register amid other work. A run of values is faster through exponentiate.h.
RLK_INLINE Floats exact_exp(Floats x) {
  if constexpr (kHasExpInPairs) {
    const auto [value, near_tie] = exp_in_pairs(reduced(x));
    if (__builtin_expect(!any(near_tie | beyond_pairs(x)), true)) return value;
  }
  float lanes[kLanes];
  store(lanes, clamp(x, kExpLimit));
  exp_in_float64<kLanes>(lanes, lanes);
  return load<Floats>(lanes);
}

// log of kRegisters registers, with the steps of all taken together, as above.
template <int kRegisters>
RLK_INLINE void exact_log(Floats (&x)[kRegisters]) {
  constexpr int kChains = 2 * kRegisters;
  constexpr uint64_t kOne = 0x3ff0000000000000, kRootHalf = 0x3fe6a09e667f3bcd, kMantissa = 0x000fffffffffffff;
  float lanes[kRegisters * kLanes];
  std::memcpy(lanes, x, sizeof lanes);

  // x = 2ᵏ·(1 + f) with 1 + f in [√½, √2), and ln(1 + f) = 2·atanh(s) = 2s + s·z·series.
  Doubles k[kChains], f[kChains], s[kChains], z[kChains], series[kChains];
  for (int i = 0; i < kChains; ++i) {
    const Longs bits = bit_cast<Longs>(load_widened(lanes + i * kDoubleLanes)) + (kOne - kRootHalf);
    k[i] = bit_cast<Doubles>(bits >> 52 | bit_cast<uint64_t>(0x1p52)) - (0x1p52 + 1023);
    f[i] = bit_cast<Doubles>((bits & kMantissa) + kRootHalf) - 1.0;
    s[i] = f[i] / (2.0 + f[i]);
    z[i] = s[i] * s[i];
    series[i] = every(2.0 / 21);
  }
#pragma GCC unroll 9
  for (int power = 19; power >= 3; power -= 2) {
    for (int i = 0; i < kChains; ++i) series[i] = multiply_add_doubles(series[i], z[i], every(2.0 / power));
  }
  for (int i = 0; i < kChains; ++i) {
    // 2s = f − s·f keeps the rounding of s out of the leading term.
    const Doubles small = multiply_add_doubles(s[i], multiply_add_doubles(-z[i], series[i], f[i]), k[i] * -kLn2Low);
    store_rounded(lanes + i * kDoubleLanes, multiply_add_doubles(k[i], every(kLn2High), f[i]) - small);
  }
  for (int r = 0; r < kRegisters; ++r) {
    const Floats special = x[r] == 0.0f ? splat(-kInfinity) : x[r] < 0.0f ? splat(kNaN) : x[r];
    x[r] = ((x[r] > 0.0f) & (x[r] < kInfinity)) ? load<Floats>(lanes + r * kLanes) : special;
  }
}

RLK_INLINE Floats exact_log(Floats x) {
  Floats one[] = {x};
  exact_log(one);
  return one[0];
}

}  // namespace rlk::RLK_ISA
