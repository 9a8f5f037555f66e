// The exact exp of a run of values.
//
// Float32 pairs leave the rounding unsure in about one register in 50 on AVX2. A branch on that would be mispredicted
// every time. So those registers are only noted, and are redone together at the end.
#pragma once

#include "simd/exact.h"

namespace rlk::RLK_ISA {

constexpr int kLongestRun = 1024;

// A caller that has clamped its values need not pay for the test of their range.
enum class Range { Any, WithinPairLimit };

RLK_INLINE Range range_of(const float* x, int length) {
  Words largest{};  // without their signs, floats are ordered as their bits are
#pragma GCC unroll 4
  for (int64_t i = 0; i < length; i += kLanes) {
    const Words bits = load<Words>(x + i) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  return any(largest > bit_cast<uint32_t>(kPairLimit)) ? Range::Any : Range::WithinPairLimit;
}

// A bit for each register of a run, the lowest for the last.
using Registers = unsigned __int128;

// Takes the lowest one out, and returns how many floats it lies before the last of the run.
RLK_INLINE int take_one(Registers& set) {
  const uint64_t low = set, high = set >> 64;
  set &= set - 1;
  return kLanes * (__builtin_ctzll(low ? low : high) + (low ? 0 : 64));
}

// Two at a time, since the chain of instructions for one leaves the core half idle.
__attribute__((noinline)) inline void redo_in_float64(const float* last_x, float* last_out, Registers unsure) {
  do {
    const Registers before = unsure;
    const int first = take_one(unsure);
    Registers others = unsure ? unsure : before;
    const int second = take_one(others);
    unsure = others;
    float pair[2 * kLanes];
    store(pair, clamp(load<Floats>(last_x - first), kExpLimit));
    store(pair + kLanes, clamp(load<Floats>(last_x - second), kExpLimit));
    exp_in_float64<2 * kLanes>(pair, pair);
    store(last_out - first, load<Floats>(pair));
    store(last_out - second, load<Floats>(pair + kLanes));
  } while (unsure);
}

// `length` is a multiple of kLanes, up to kLongestRun, and `out` is not `x`. It calls meanwhile(i) as it gets to x[i].
template <Range kRange, class Meanwhile>
__attribute__((noinline)) void exponentiate(const float* x, float* out, int length, Meanwhile meanwhile) {
  if constexpr (kHasExpInPairs) {
    static_assert(!kHasExpInPairs || kLongestRun / kLanes <= 8 * sizeof(Registers));
    if (length == 0) return;
    constexpr int64_t kInWord = 64 * kLanes;  // compilers make poor code of a loop on 128 bits
    const int64_t last = length - kLanes;
    Registers unsure = 0;
    // Starting each register one turn early shortens the chain of dependent instructions that the core must overlap.
    Reduced parts = reduced(load<Floats>(x));
    const auto finish = [&](int64_t i) __attribute__((always_inline)) {
      meanwhile(i);
      const auto [value, near_tie] = exp_in_pairs(parts);
      store(out + i, value);
      return any(kRange == Range::Any ? near_tie | beyond_pairs(load<Floats>(x + i)) : near_tie);
    };
    for (int64_t first = 0; first < last; first += kInWord) {
      const int64_t stop = last - first < kInWord ? last : first + kInWord;
      uint64_t word = 0;
#pragma GCC unroll 2
      for (int64_t i = first; i < stop; i += kLanes) {
        word += word + finish(i);
        parts = reduced(load<Floats>(x + i + kLanes));
      }
      unsure = unsure << (stop - first) / kLanes | word;
    }
    unsure += unsure + finish(last);
    if (unsure) redo_in_float64(x + last, out + last, unsure);
  } else {
    constexpr int kTogether = 4 * kLanes;
    for (int i = 0; i < length; i += kLanes) store(out + i, clamp(load<Floats>(x + i), kExpLimit));
    int i = 0;
    for (; i + kTogether <= length; i += kTogether) meanwhile(i), exp_in_float64<kTogether>(out + i, out + i);
    for (; i < length; i += kLanes) exp_in_float64<kLanes>(out + i, out + i);
  }
}

inline void exponentiate(const float* x, float* out, int length) {
  exponentiate<Range::Any>(x, out, length, [](int64_t) {});
}

}  // namespace rlk::RLK_ISA
