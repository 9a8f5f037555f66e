// Registers of the instruction set's own width, as GCC and Clang vector types.
// A comparison gives a Mask, and `mask ? a : b` selects by lane.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__SSE2__)
// GCC 12 mistakes the placeholder operands inside its own AVX-512 intrinsics for faults.
#pragma GCC diagnostic push
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

// RLK_X86(name) is the intrinsic of that name for this unit's registers.
#if RLK_LANES == 16 && defined(__AVX512F__)
#define RLK_X86(name) _mm512_##name
#elif RLK_LANES == 8 && defined(__AVX2__)
#define RLK_X86(name) _mm256_##name
#elif RLK_LANES == 4 && defined(__SSE2__)
#define RLK_X86(name) _mm_##name
#endif

#define RLK_INLINE inline __attribute__((always_inline))

namespace rlk::RLK_ISA {

constexpr int kLanes = RLK_LANES;
constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();
constexpr float kNaN = __builtin_nanf("");

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef uint64_t Longs __attribute__((vector_size(4 * kLanes)));
using Mask = Ints;

template <class Vector>
RLK_INLINE Vector load(const void* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

template <class Vector>
RLK_INLINE void store(void* target, Vector vector) {
  std::memcpy(target, &vector, sizeof vector);
}

// A store through memcpy may change anything, so a loop would read its pointers and bounds again after each one.
RLK_INLINE void store(float* target, Floats x) {
  typedef Floats Unaligned __attribute__((aligned(alignof(float))));
  *reinterpret_cast<Unaligned*>(target) = x;
}

// Any address will do, since a prefetch never faults.
RLK_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  asm volatile("");  // GCC takes a function that only prefetches to have no effect, and drops its calls
}

template <class To, class From>
RLK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&from);
}

// Subtracting zero keeps the sign of −0; adding it would not.
RLK_INLINE Floats splat(float value) { return value - Floats{}; }
RLK_INLINE Doubles every(double value) { return value - Doubles{}; }

RLK_INLINE Floats abs(Floats x) { return bit_cast<Floats>(bit_cast<Ints>(x) & 0x7fffffff); }
RLK_INLINE Floats keep(Mask mask, Floats x) { return bit_cast<Floats>(mask & bit_cast<Ints>(x)); }
RLK_INLINE Mask is_finite(Floats x) { return abs(x) < kInfinity; }

// These three pass on a NaN in x.
#if defined(RLK_X86)
RLK_INLINE Floats at_most(Floats x, Floats limit) { return RLK_X86(min_ps)(limit, x); }
RLK_INLINE Floats at_least(Floats x, Floats limit) { return RLK_X86(max_ps)(limit, x); }
#else
RLK_INLINE Floats at_most(Floats x, Floats limit) { return limit < x ? limit : x; }
RLK_INLINE Floats at_least(Floats x, Floats limit) { return limit > x ? limit : x; }
#endif
RLK_INLINE Floats clamp(Floats x, float limit) { return at_least(at_most(x, splat(limit)), splat(-limit)); }

RLK_INLINE bool any(Mask mask) {
#if defined(RLK_X86) && RLK_LANES == 16
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0;
#elif defined(RLK_X86)
  return RLK_X86(movemask_ps)(bit_cast<Floats>(mask)) != 0;
#else
  int32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= mask[lane];
  return bits != 0;
#endif
}

// Combines the lower half of the lanes with the upper half, again and again.
template <class Vector, class Combine>
RLK_INLINE auto fold_lanes(Vector x, Combine combine) {
  if constexpr (sizeof x == 2 * sizeof x[0]) {
    return combine(x[0], x[1]);
  } else {
    typedef std::decay_t<decltype(x[0])> Half __attribute__((vector_size(sizeof x / 2)));
    Half halves[2];
    std::memcpy(halves, &x, sizeof x);
    return fold_lanes(combine(halves[0], halves[1]), combine);
  }
}

template <class Vector>
RLK_INLINE auto sum_lanes(Vector x) {
  return fold_lanes(x, [](auto a, auto b) { return a + b; });
}

RLK_INLINE float max_lanes(Floats x) {
  return fold_lanes(x, [](auto a, auto b) { return a > b ? a : b; });
}

// a·b + c, rounded once where the instruction set can.
RLK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(RLK_X86) && defined(__FMA__)
  return RLK_X86(fmadd_ps)(a, b, c);
#else
  return a * b + c;
#endif
}

RLK_INLINE Doubles multiply_add_doubles(Doubles a, Doubles b, Doubles c) {
#if defined(RLK_X86) && defined(__FMA__)
  return RLK_X86(fmadd_pd)(a, b, c);
#else
  return a * b + c;
#endif
}

// Half a register of float32 in memory is a whole register of float64.
constexpr int kDoubleLanes = kLanes / 2;
typedef float HalfFloats __attribute__((vector_size(2 * kLanes)));

RLK_INLINE Doubles load_widened(const float* source) {
#if defined(RLK_X86) && RLK_LANES > 4
  return RLK_X86(cvtps_pd)(load<HalfFloats>(source));  // GCC 12 would convert in two pieces
#else
  return __builtin_convertvector(load<HalfFloats>(source), Doubles);
#endif
}

RLK_INLINE void store_rounded(float* target, Doubles x) { store(target, __builtin_convertvector(x, HalfFloats)); }

// The lanes of one register of float32, in float64.
struct Widened {
  Doubles low, high;
};
typedef double WideDoubles __attribute__((vector_size(8 * kLanes)));

RLK_INLINE Widened widened(Floats x) {
  const WideDoubles wide = __builtin_convertvector(x, WideDoubles);
  return load<Widened>(&wide);
}

RLK_INLINE Floats rounded(Widened x) {
  WideDoubles wide;
  std::memcpy(&wide, &x, sizeof wide);
  return __builtin_convertvector(wide, Floats);
}

}  // namespace rlk::RLK_ISA
