// Products of small bfloat16 matrices on the tile registers of AMX, with the interface of product.h.
#pragma once

#include "simd/matrix.h"

namespace rlk::RLK_ISA {

constexpr int kTileSide = 16;  // a tile has this many rows, each of this many words

// The rows and the depth of a product are multiples of this: two tiles of rows, and one of depth.
constexpr int kProductStep = 2 * kTileSide;

// GCC's intrinsics do not declare the memory that they read and write.
RLK_INLINE void expose(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// Gives all eight tiles their full size, and leaves the thread with the shapes that it came with.
class ProductScope {
 public:
  ProductScope() {
    Shapes full{};
    full.palette = 1;
    for (int tile = 0; tile < 8; ++tile) full.row_bytes[tile] = kTileSide * sizeof(float), full.rows[tile] = kTileSide;
    expose(&before_);
    _tile_storeconfig(&before_);
    expose(&full);
    _tile_loadconfig(&full);
    expose(&full);
  }

  ~ProductScope() {
    _tile_loadconfig(&before_);
    expose(&before_);
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static_assert(sizeof(Shapes) == 64);
  Shapes before_{};
};

// A square of two tiles by two. The sums are in the tiles 0 to 3, the rows of `a` in 4 and 5, and `b` in 6 and 7.
template <Update kUpdate>
RLK_INLINE void multiply_block(Elements a, Matrix b, int depth, Matrix out) {
  const int64_t a_bytes = a.row_stride * sizeof(float), b_bytes = b.pitch * sizeof(float);
  const int64_t out_bytes = out.pitch * sizeof(float);
  float *const upper = out[0], *const lower = out[kTileSide];
  if (kUpdate == Update::Assign) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  } else {
    _tile_loadd(0, upper, out_bytes);
    _tile_loadd(1, &upper[kTileSide], out_bytes);
    _tile_loadd(2, lower, out_bytes);
    _tile_loadd(3, &lower[kTileSide], out_bytes);
  }
  for (int word = 0; word < depth / kDepthPerWord; word += kTileSide) {
    _tile_loadd(4, &a.data[word], a_bytes);
    _tile_loadd(6, b[word], b_bytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, &b[word][kTileSide], b_bytes);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, &a.data[kTileSide * a.row_stride + word], a_bytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, upper, out_bytes);
  _tile_stored(1, &upper[kTileSide], out_bytes);
  _tile_stored(2, lower, out_bytes);
  _tile_stored(3, &lower[kTileSide], out_bytes);
}

// Once a softmax has found its peak, most factors are 1.
inline void rescale(Matrix out, Extents size, const float* factors) {
  for (int column = 0; column < size.columns; column += kLanes) {
    const Floats factor = load<Floats>(factors + column);
    if (!any(factor != 1.0f)) continue;
    for (int row = 0; row < size.rows; ++row) store(out[row] + column, load<Floats>(out[row] + column) * factor);
  }
}

// The rows of `a` must be dense. The columns are rounded up to two tiles.
template <Update kUpdate>
void multiply(Elements a, Matrix b, Extents size, Matrix out, const float* factors = nullptr) {
  if constexpr (kUpdate == Update::Rescale) rescale(out, size, factors);
  expose(out.data);
  for (int column = 0; column < size.columns; column += kProductStep) {
    for (int row = 0; row < size.rows; row += kProductStep) {
      const Elements rows{a.data + row * a.row_stride, a.row_stride, 1};
      multiply_block<kUpdate>(rows, b.from(0, column), size.depth, out.from(row, column));
    }
  }
  expose(out.data);
}

}  // namespace rlk::RLK_ISA
