// Products of small matrices, a block of the result in registers at a time.
#pragma once

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "simd/matrix.h"

namespace rlk::RLK_ISA {

// The rows and the depth of a product are multiples of this.
constexpr int kProductStep = kDepthPerWord;

// These products need nothing set up.
struct ProductScope {};

// The sums, one row of `b` and one word of `a` must fit the registers: 32 with AVX-512 and NEON, and otherwise 16. For
// NEON, GCC loads so far ahead that more than four rows would spill.
constexpr int kProductRows = kLanes == 4 ? 4 : 6;
#if defined(__aarch64__)
constexpr int kProductRegisters = 4;
#else
constexpr int kProductRegisters = kLanes == 16 ? 4 : 2;
#endif

// Adds to each lane of `sum` the product of one word of `a` and that lane's word of `b`.
RLK_INLINE Floats accumulate(const float* a, Floats b, Floats sum) {
#if defined(RLK_BFLOAT16_PRODUCTS) && defined(__aarch64__)
  return vbfdotq_lane_f32(sum, vreinterpretq_bf16_f32(b), vcreate_bf16(load<uint32_t>(a)), 0);
#elif defined(RLK_BFLOAT16_PRODUCTS)
  return _mm512_dpbf16_ps(sum, __m512bh(load<uint32_t>(a) + Words{}), __m512bh(b));
#elif defined(__aarch64__)
  return vfmaq_n_f32(sum, b, *a);
#else
  return multiply_add(splat(*a), b, sum);
#endif
}

template <Update kUpdate, int kRows, int kRegisters>
RLK_INLINE void multiply_block(Elements a, Matrix b, int depth, Matrix out, const float* factors) {
  Floats sums[kRows][kRegisters] = {};
  const float *left = a.data, *right = b.data;
#pragma GCC unroll 2
  for (int step = 0; step < depth; step += kDepthPerWord, left += a.column_stride, right += b.pitch) {
    Floats row[kRegisters];
#pragma GCC unroll 4
    for (int r = 0; r < kRegisters; ++r) row[r] = load<Floats>(right + r * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int r = 0; r < kRegisters; ++r) sums[i][r] = accumulate(left + i * a.row_stride, row[r], sums[i][r]);
    }
  }
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int r = 0; r < kRegisters; ++r) {
      float* target = out[i] + r * kLanes;
      Floats sum = sums[i][r];
      if (kUpdate == Update::Add) sum += load<Floats>(target);
      if (kUpdate == Update::Rescale) sum = multiply_add(load<Floats>(target), load<Floats>(factors + r * kLanes), sum);
      store(target, sum);
    }
  }
}

// Some columns of `b` stay in the first-level cache while the rows of `a` pass.
template <Update kUpdate, int kRegisters, int kRows = kProductRows>
void multiply_columns(Elements a, Matrix b, int rows, int depth, Matrix out, const float* factors) {
  for (; rows >= kRows; rows -= kRows, a.data += kRows * a.row_stride, out = out.from(kRows)) {
    multiply_block<kUpdate, kRows, kRegisters>(a, b, depth, out, factors);
  }
  if constexpr (kRows > 1) {
    if (rows) multiply_columns<kUpdate, kRegisters, (kRows > 4 ? 4 : kRows / 2)>(a, b, rows, depth, out, factors);
  }
}

// The columns are rounded up to two registers.
template <Update kUpdate>
void multiply(Elements a, Matrix b, Extents size, Matrix out, const float* factors = nullptr) {
  for (int column = 0; column < size.columns; column += kProductRegisters * kLanes) {
    const bool is_narrow = size.columns - column <= 2 * kLanes;
    (is_narrow ? multiply_columns<kUpdate, 2> : multiply_columns<kUpdate, kProductRegisters>)(
        a, b.from(0, column), size.rows, size.depth, out.from(0, column), factors ? factors + column : nullptr);
  }
}

}  // namespace rlk::RLK_ISA
