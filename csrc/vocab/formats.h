// The three float formats of logits, moved a group of registers at a time.
#pragma once

#include <type_traits>

#include "simd/fast.h"
#include "simd/half.h"
#include "vocab/kernels.h"

namespace rlk::RLK_ISA {

template <int kElementSize, Floats load_one(const void*), void store_one(void*, Floats)>
struct InOrder {
  static constexpr int kSize = kElementSize;
  static RLK_INLINE Group read(const void* source) {
    Group x;
    for (int r = 0; r < kGroupRegisters; ++r) {
      x.registers[r] = load_one(static_cast<const char*>(source) + r * kLanes * kSize);
    }
    return x;
  }
  static RLK_INLINE void write(void* target, const Group& x) {
    for (int r = 0; r < kGroupRegisters; ++r) {
      store_one(static_cast<char*>(target) + r * kLanes * kSize, x.registers[r]);
    }
  }
};

using Float32 = InOrder<4, load<Floats>, store<Floats>>;
using BFloat16 = InOrder<2, load_bfloat16, store_bfloat16>;
using Float16 = InOrder<2, load_float16, store_float16>;

// Even elements in the first two registers and odd ones in the last two, which takes no shuffle in either direction.
struct InterleavedBFloat16 {
  static constexpr int kSize = 2;
  static RLK_INLINE Group read(const char* source) {
    Group x;
    for (int r = 0; r < 2; ++r) {
      const Words bits = load<Words>(source + r * sizeof(Words));
      x.registers[r] = bit_cast<Floats>(bits << 16);
      x.registers[r + 2] = bit_cast<Floats>(bits & 0xffff0000);
    }
    return x;
  }
  // Rounds to nearest with ties away from zero, a quarter of the work of ties to even. Not for arbitrary NaNs.
  static RLK_INLINE void write(char* target, const Group& x) {
    for (int r = 0; r < 2; ++r) {
      const Words even = bit_cast<Words>(x.registers[r]) + 0x8000, odd = bit_cast<Words>(x.registers[r + 2]) + 0x8000;
      store(target + r * sizeof(Words), even >> 16 | (odd & 0xffff0000));
    }
  }
};

// The fastest way to read a format where the order within a group does not matter.
template <class Format>
using AnyOrder = std::conditional_t<std::is_same_v<Format, BFloat16>, InterleavedBFloat16, Format>;

// Asks for the group that a loop will reach after about a trip to memory.
template <class Format>
RLK_INLINE void prefetch_ahead(const char* group) {
  constexpr int kDistance = 8192;
  for (int byte = 0; byte < kGroup * Format::kSize; byte += kCacheLine) {
    prefetch(reinterpret_cast<uintptr_t>(group) + kDistance + byte);
  }
}

template <class Visitor>
RLK_INLINE auto with_format(DType dtype, Visitor visit) {
  return dtype == DType::Float32 ? visit(Float32{}) : dtype == DType::BFloat16 ? visit(BFloat16{}) : visit(Float16{});
}

// The first `count` elements, followed by zeros. Nothing beyond them is touched.
template <class Format>
RLK_INLINE Group read_some(const char* source, int64_t count) {
  char padded[kGroup * Format::kSize] = {};
  std::memcpy(padded, source, count * Format::kSize);
  return Format::read(padded);
}

template <class Format>
RLK_INLINE void write_some(char* target, int64_t count, const Group& x) {
  char padded[kGroup * Format::kSize];
  Format::write(padded, x);
  std::memcpy(target, padded, count * Format::kSize);
}

template <bool kSoftcap>
RLK_INLINE Group softcapped(const Group& x, float inv_softcap) {
  return kSoftcap ? fast_tanh(each([](Floats x, Floats inv_softcap) { return x * inv_softcap; }, x, inv_softcap)) : x;
}

inline float read_logit(const char* logit, DType dtype, Transform transform) {
  const Group x = with_format(dtype, [&](auto format) { return read_some<decltype(format)>(logit, 1); });
  return (transform.inv_softcap ? softcapped<true>(x, transform.inv_softcap) : x).registers[0][0];
}

inline void write_logit(char* out, DType dtype, float value) {
  with_format(dtype, [&](auto format) { write_some<decltype(format)>(out, 1, {{splat(value)}}); });
}

}  // namespace rlk::RLK_ISA
