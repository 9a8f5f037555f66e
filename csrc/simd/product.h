// Products of small float32 matrices, a block of the result in registers at a time.
#pragma once

#include "simd/vector.h"

namespace rlk::RLK_ISA {

// Its elements are read one by one, so either stride may be the dense one.
struct Elements {
  const float* data;
  int64_t row_stride, column_stride;
};

// Dense rows, which are read and written in whole registers.
struct Matrix {
  float* data;
  int64_t pitch;

  RLK_INLINE float* operator[](int64_t row) const { return data + row * pitch; }
  RLK_INLINE Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, pitch}; }
  RLK_INLINE Elements elements() const { return {data, pitch, 1}; }
  RLK_INLINE Elements transposed() const { return {data, 1, pitch}; }
};

// What becomes of the values that the result already holds. `Rescale` takes one factor a column.
enum class Update { Assign, Add, Rescale };

// The sums, one row of `b` and one element of `a` must fit 32 registers with AVX-512, and 16 without.
constexpr int kProductRows = kLanes == 4 ? 4 : 6;
constexpr int kProductRegisters = kLanes == 16 ? 4 : 2;

template <Update kUpdate, int kRows, int kRegisters>
RLK_INLINE void multiply_block(Elements a, Matrix b, int depth, Matrix out, const float* factors) {
  Floats sums[kRows][kRegisters] = {};
  const float *left = a.data, *right = b.data;
#pragma GCC unroll 2
  for (int step = 0; step < depth; ++step, left += a.column_stride, right += b.pitch) {
    Floats row[kRegisters];
#pragma GCC unroll 4
    for (int r = 0; r < kRegisters; ++r) row[r] = load<Floats>(right + r * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Floats element = splat(left[i * a.row_stride]);
#pragma GCC unroll 4
      for (int r = 0; r < kRegisters; ++r) sums[i][r] = multiply_add(element, row[r], sums[i][r]);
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

struct Extents {
  int rows, depth, columns;
};

// out[rows, columns] from a[rows, depth] · b[depth, columns]. The columns are rounded up to two registers.
template <Update kUpdate>
void multiply(Elements a, Matrix b, Extents size, Matrix out, const float* factors = nullptr) {
  for (int column = 0; column < size.columns; column += kProductRegisters * kLanes) {
    const bool is_narrow = size.columns - column <= 2 * kLanes;
    (is_narrow ? multiply_columns<kUpdate, 2> : multiply_columns<kUpdate, kProductRegisters>)(
        a, b.from(0, column), size.rows, size.depth, out.from(0, column), factors ? factors + column : nullptr);
  }
}

}  // namespace rlk::RLK_ISA
