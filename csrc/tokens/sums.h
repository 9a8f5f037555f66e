// Sums whose order depends on position alone, never on the width of a register.
#pragma once

#include "tokens/staging.h"

namespace rlk::RLK_ISA {

// Folds kCount registers that lie `stride` apart: the first half with the second, again and again.
template <int kCount, class Read>
RLK_INLINE Doubles fold_registers(Read read, int64_t first, int64_t stride) {
  if constexpr (kCount == 1) {
    return read(first);
  } else {
    // The last fold joins what the even registers and the odd ones have become.
    return fold_registers<kCount / 2>(read, first, 2 * stride) +
           fold_registers<kCount / 2>(read, first + stride, 2 * stride);
  }
}

// Folds the values in halves in float64. Zeros fold away exactly, so it starts at the least width that holds `end`.
inline double fold(Buffer<float>& values, int end) {
  if (end == 0) return 0.0;
  constexpr int kAtOnce = 16;
  int width = kAtOnce * kDoubleLanes;
  while (width < end) width *= 2;
  float* x = values.data;
  if (end < width) std::memset(x + end, 0, (width - end) * sizeof(float));

  Doubles partial[kBlock / kAtOnce / kDoubleLanes];
  const int stride = width / kAtOnce;
  int count = stride / kDoubleLanes;
  for (int i = 0; i < count; ++i) {
    partial[i] = fold_registers<kAtOnce>([x](int64_t at) { return load_widened(x + at); }, i * kDoubleLanes, stride);
  }
  for (count /= 2; count > 0; count /= 2) {
    for (int i = 0; i < count; ++i) partial[i] += partial[i + count];
  }
  return sum_lanes(partial[0]);
}

class Counter {
 public:
  RLK_INLINE void add(Mask mask) { lanes_ -= mask; }
  RLK_INLINE double total() const { return sum_lanes(lanes_); }

 private:
  Ints lanes_{};
};

class Maximum {
 public:
  RLK_INLINE void add(Mask among, Floats x) { lanes_ = at_least(lanes_, among ? x : splat(-kInfinity)); }
  RLK_INLINE double total() const { return max_lanes(lanes_); }

 private:
  Floats lanes_ = splat(-kInfinity);
};

}  // namespace rlk::RLK_ISA
