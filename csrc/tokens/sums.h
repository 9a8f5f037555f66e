// Sums whose order depends on position alone, never on the width of a register.
#pragma once

#include "tokens/staging.h"

namespace rlk::RLK_ISA {

// Folds the values in halves in float64. Zeros fold away exactly, so it starts at the least width that holds `end`.
inline double fold(Buffer<float>& values, int end) {
  if (end == 0) return 0.0;
  int width = 4 * kDoubleLanes;
  while (width < end) width *= 2;
  float* x = values.data;
  std::memset(x + end, 0, (width - end) * sizeof(float));

  // The first two folds happen in registers.
  alignas(64) double partial[kBlock / 4];
  const int quarter = width / 4;
  for (int i = 0; i < quarter; i += kDoubleLanes) {
    const auto at = [&](int part) { return load_widened(x + i + part * quarter); };
    store(partial + i, (at(0) + at(2)) + (at(1) + at(3)));
  }
  int half = quarter / 2;
  for (; half >= kDoubleLanes; half /= 2) {
    for (int i = 0; i < half; i += kDoubleLanes) {
      store(partial + i, load<Doubles>(partial + i) + load<Doubles>(partial + i + half));
    }
  }
  for (; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) partial[i] += partial[i + half];
  }
  return partial[0];
}

class Counter {
 public:
  RLK_INLINE void add(Mask mask) { lanes_ -= mask; }
  RLK_INLINE double total() const { return sum_lanes(lanes_); }

 private:
  Ints lanes_{};
};

}  // namespace rlk::RLK_ISA
