// Small matrices in a thread's scratch memory, and what a product of two is asked for.
#pragma once

#include "simd/turn.h"

namespace rlk::RLK_ISA {

// A unit that defines RLK_BFLOAT16_PRODUCTS multiplies bfloat16. Each 32-bit word of an operand then holds two elements
// that are neighbours in depth, the first in its low half. Results are float32 in every unit.
#if defined(RLK_BFLOAT16_PRODUCTS)
constexpr int kDepthPerWord = 2;
#else
constexpr int kDepthPerWord = 1;
#endif

constexpr int round_up(int count, int unit) { return (count + unit - 1) / unit * unit; }

// The left side of a product. Its words are read one by one, so either stride may be the dense one.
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

// Of out[rows, columns] = a[rows, depth] · b[depth, columns].
struct Extents {
  int rows, depth, columns;
};

// What becomes of the values that the result already holds. `Rescale` takes one factor a column.
enum class Update { Assign, Add, Rescale };

// Hands out scratch memory in order. From the address 0 it only measures.
struct Arena {
  uintptr_t next;

  // There is room for any unit to round both sizes up. Rows are an odd number of cache lines apart, so that a column
  // falls into every cache set.
  Matrix matrix(int rows, int columns) {
    const Matrix matrix{reinterpret_cast<float*>(next), round_up(columns, 64) + kCacheLine / int(sizeof(float))};
    next += round_up(rows, 32) * matrix.pitch * sizeof(float);
    return matrix;
  }
};

inline void clear(Matrix matrix, int rows) { std::memset(matrix.data, 0, rows * matrix.pitch * sizeof(float)); }

// Both sizes are rounded up to four.
inline void transpose(Matrix source, int rows, int columns, Matrix target) {
  for (int row = 0; row < rows; row += 4) {
    for (int column = 0; column < columns; column += 4) {
      turn_square(source[row] + column, source.pitch, target[column] + row, target.pitch);
    }
  }
}

}  // namespace rlk::RLK_ISA
