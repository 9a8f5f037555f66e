// Presents float32 matrices to this unit's `multiply`. Products in float32 read a matrix where it lies, so it must stay
// there. Products in bfloat16 get a rounded copy, in pairs.
#pragma once

#include "simd/half.h"
#if defined(RLK_TILE_PRODUCTS)
#include "simd/tile_product.h"
#else
#include "simd/product.h"
#endif

namespace rlk::RLK_ISA {

constexpr bool kPairsOperands = kDepthPerWord == 2;

// The upper half of each word is the nearest bfloat16, with ties away from zero. Not for arbitrary NaNs.
RLK_INLINE Words load_rounding(const float* source) { return load<Words>(source) + 0x8000; }

inline void pair_columns(Matrix source, int rows, int columns, Matrix pairs) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += kLanes) {
      store_halves(pairs[row] + column / 2, load_rounding(source[row] + column) >> 16);
    }
  }
}

inline void pair_rows(Matrix source, int rows, int columns, Matrix pairs) {
  for (int row = 0; row < rows; row += 2) {
    for (int column = 0; column < columns; column += kLanes) {
      const Words first = load_rounding(source[row] + column), second = load_rounding(source[row + 1] + column);
      store(pairs[row / 2] + column, bit_cast<Floats>(first >> 16 | (second & 0xffff0000)));
    }
  }
}

// The constructors take the largest sizes that `take` will see.
class Left {
 public:
  Left(Arena& arena, int rows, int depth) : words_(kPairsOperands ? arena.matrix(rows, (depth + 1) / 2) : Matrix{}) {}

  void take(Matrix source, int rows, int depth) {
    kPairsOperands ? pair_columns(source, rows, depth, words_) : void(words_ = source);
  }

  Elements from_row(int row) const { return words_.from(row).elements(); }

 private:
  Matrix words_;
};

class Right {
 public:
  Right() = default;
  Right(Arena& arena, int depth, int columns)
      : words_(kPairsOperands ? arena.matrix((depth + 1) / 2, columns) : Matrix{}) {}

  void take(Matrix source, int depth, int columns) {
    kPairsOperands ? pair_rows(source, depth, round_up(columns, 2 * kLanes), words_) : void(words_ = source);
  }

  Matrix words() const { return words_; }

 private:
  Matrix words_;
};

// The left side, from a matrix of [depth, rows]. Only the tile registers need it turned in memory.
class TransposedLeft {
 public:
  TransposedLeft(Arena& arena, int depth, int rows)
      : by_depth_(arena, depth, rows), by_row_(kTurns ? arena.matrix(rows, depth / 2) : Matrix{}) {}

  void take(Matrix source, int depth, int rows) {
    by_depth_.take(source, depth, rows);
    if (kTurns) transpose(by_depth_.words(), depth / 2, rows, by_row_);
  }

  Elements from_depth(int depth) const {
    const int word = depth / kDepthPerWord;
    return kTurns ? by_row_.from(0, word).elements() : by_depth_.words().from(word).transposed();
  }

 private:
  static constexpr bool kTurns = kProductStep > kDepthPerWord;
  Right by_depth_;
  const Matrix by_row_;
};

}  // namespace rlk::RLK_ISA
