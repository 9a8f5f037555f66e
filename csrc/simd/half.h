// bfloat16 and float16 in memory, float32 in registers. Stores round to nearest, ties to even, as torch does.
#pragma once

#include "simd/vector.h"

namespace rlk::RLK_ISA {

typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

RLK_INLINE Words load_halves(const void* source) {
#if defined(RLK_X86) && RLK_LANES == 16
  return Words(_mm512_cvtepu16_epi32(load<__m256i>(source)));  // GCC 12 would widen in two pieces
#elif defined(RLK_X86) && RLK_LANES == 8
  return Words(_mm256_cvtepu16_epi32(load<__m128i>(source)));
#else
  return __builtin_convertvector(load<Halves>(source), Words);
#endif
}

RLK_INLINE void store_halves(void* target, Words bits) { store(target, __builtin_convertvector(bits, Halves)); }

RLK_INLINE Floats load_bfloat16(const void* source) { return bit_cast<Floats>(load_halves(source) << 16); }

RLK_INLINE void store_bfloat16(void* target, Floats x) {
  const Words bits = bit_cast<Words>(x);
  const Words rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  store_halves(target, x == x ? rounded : Words{} + 0x7fc0);
}

constexpr int32_t kFloat16Rebias = (127 - 15) << 23;

RLK_INLINE Floats load_float16(const void* source) {
  const Words bits = load_halves(source);
  const Ints shifted = bit_cast<Ints>((bits & 0x7fff) << 13);
  // A subnormal is read with an implicit one, which is then subtracted.
  const Ints subnormal = bit_cast<Ints>(bit_cast<Floats>(shifted + kFloat16Rebias + (1 << 23)) - 0x1p-14f);
  Ints magnitude = shifted < (1 << 23) ? subnormal : shifted + kFloat16Rebias;
  magnitude = shifted >= (31 << 23) ? shifted | 0x7f800000 : magnitude;
  return bit_cast<Floats>(bit_cast<Words>(magnitude) | (bits & 0x8000) << 16);
}

RLK_INLINE void store_float16(void* target, Floats x) {
  const Floats magnitude = abs(x);
  const Words bits = bit_cast<Words>(magnitude);
  const Words normal = (bits - kFloat16Rebias + 0xfff + ((bits >> 13) & 1)) >> 13;
  // The last place of 0.5 is 2⁻²⁴, so this addition does the rounding of a subnormal.
  const Words subnormal = bit_cast<Words>(magnitude + 0.5f) - bit_cast<uint32_t>(0.5f);
  Words rounded = magnitude < 0x1p-14f ? subnormal : normal;
  rounded = magnitude >= 0x1p16f ? Words{} + 0x7c00 : rounded;
  rounded = x == x ? rounded : Words{} + 0x7e00;
  store_halves(target, rounded | (bit_cast<Words>(x) >> 16 & 0x8000));
}

}  // namespace rlk::RLK_ISA
