// Moves rows between the tensors, in any float format, and float32 matrices in a thread's scratch memory.
#pragma once

#include "simd/operands.h"
#include "tree/kernels.h"
#include "vocab/formats.h"

namespace rlk::RLK_ISA {

using tree::Gradients, tree::Job, tree::KeyStates, tree::States, tree::Stripe;
using tree::kMostPanels, tree::kPanelRows, tree::kTileKeys;

// A weight near 2⁻¹²⁶ makes subnormal products, each of which costs an x86 core a hundred cycles.
class FlushSubnormals {
#if defined(RLK_X86)
 public:
  FlushSubnormals() { _mm_setcsr(before_ | kFlushResults | kFlushOperands); }
  ~FlushSubnormals() { _mm_setcsr(before_); }

 private:
  static constexpr unsigned kFlushResults = 0x8000, kFlushOperands = 0x40;
  const unsigned before_ = _mm_getcsr();
#endif
};

RLK_INLINE Floats plus(Floats a, Floats b) { return a + b; }
RLK_INLINE Floats times(Floats a, Floats b) { return a * b; }
RLK_INLINE void store_group(float* target, const Group& x) { Float32::write(target, x); }
RLK_INLINE Floats sum_registers(const Group& x) { return (part(x, 0) + part(x, 1)) + (part(x, 2) + part(x, 3)); }

RLK_INLINE char* address(const States& states, int64_t node, int64_t head) {
  return states.data + node * states.node_stride + head * states.head_stride;
}

RLK_INLINE char* address(const Job& job, const KeyStates& states, int64_t node, int64_t head) {
  return node < 0 ? address(states.ancestors, node + job.n_ancestors, head) : address(states.row, node, head);
}

// Calls visit(column, group) along a row. Zeros fill the last group.
template <class Visitor>
RLK_INLINE void read_row(DType dtype, const char* row, int width, Visitor visit) {
  with_format(dtype, [&](auto format) __attribute__((always_inline)) {
    using Format = decltype(format);
    int column = 0;
    for (; column + kGroup <= width; column += kGroup) visit(column, Format::read(row + column * Format::kSize));
    if (column < width) visit(column, read_some<Format>(row + column * Format::kSize, width - column));
  });
}

// A weight of 0 would not hide a NaN or an infinity from a product. So a row that holds one arrives as zeros, and its
// fault is returned: NaN, or else 0. Added to the logits, a fault reaches just the pairs that the mask lets through.
inline float fetch_row(DType dtype, const char* row, int width, float* target) {
  Group faults{};
  read_row(dtype, row, width, [&](int column, const Group& x) {
    store_group(target + column, x);
    faults = each(multiply_add, x, 0.0f, faults);
  });
  if (!any(sum_registers(faults) != 0.0f)) return 0.0f;
  std::memset(target, 0, width * sizeof(float));
  return kNaN;
}

inline void prefetch_row(const char* row, int bytes) {
  for (int byte = 0; byte < bytes; byte += kCacheLine) prefetch(reinterpret_cast<uintptr_t>(row + byte));
}

inline float dot_row(DType dtype, const char* row, int width, const float* other) {
  Group sums{};
  read_row(dtype, row, width, [&](int column, const Group& x) {
    sums = each(multiply_add, x, load_group(other + column), sums);
  });
  return sum_lanes(sum_registers(sums));
}

inline void write_row(const float* source, int width, float gain, DType dtype, char* row) {
  with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    for (int column = 0; column < width; column += kGroup) {
      const Group x = each(times, load_group(source + column), gain);
      char* target = row + column * Format::kSize;
      column + kGroup <= width ? Format::write(target, x) : write_some<Format>(target, width - column, x);
    }
  });
}

inline void add_row(const float* __restrict source, int width, float gain, char* row) {
  float* __restrict target = reinterpret_cast<float*>(row);
  for (int column = 0; column < width; ++column) target[column] += gain * source[column];
}

}  // namespace rlk::RLK_ISA
