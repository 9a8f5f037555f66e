// Brings a block's inputs, of any dtype and stride, to whole registers of float32. The buffers stay in the L1 cache.
#pragma once

#include "simd/half.h"
#include "tokens/kernels.h"

namespace rlk::RLK_ISA {

template <class Element>
struct alignas(64) Buffer {
  // The spare cache lines keep equal positions of neighbouring buffers out of one cache set.
  Element data[kBlock + 48];
};

RLK_INLINE int whole_registers(int length) { return (length + kLanes - 1) / kLanes * kLanes; }

template <class Source, class Target, class Convert>
RLK_INLINE void gather(Column column, int length, Target* __restrict out, Convert convert) {
  const Source* source = static_cast<const Source*>(column.data);
  if (column.stride == 1) {
    for (int i = 0; i < length; ++i) out[i] = convert(source[i]);
  } else if (column.stride == 0) {
    for (int i = 0; i < length; ++i) out[i] = convert(source[0]);
  } else {
    for (int i = 0; i < length; ++i) out[i] = convert(source[i * column.stride]);
  }
  for (int i = length; i < whole_registers(length); ++i) out[i] = 0;
}

// Returns the input itself where that is already in the right form, and null for an absent one.
inline const float* stage(Column column, int length, Buffer<float>& buffer) {
  if (!column.data) return nullptr;
  float* out = buffer.data;
  const auto to_float = [](auto value) { return static_cast<float>(value); };
  switch (column.dtype) {
    case DType::Float32:
      if (column.stride == 1 && length % kLanes == 0) return static_cast<const float*>(column.data);
      gather<float>(column, length, out, to_float);
      break;
    case DType::BFloat16:
    case DType::Float16: {
      Buffer<uint16_t> bits;
      gather<uint16_t>(column, length, bits.data, [](uint16_t value) { return value; });
      for (int i = 0; i < length; i += kLanes) {
        store(out + i, column.dtype == DType::BFloat16 ? load_bfloat16(bits.data + i) : load_float16(bits.data + i));
      }
      break;
    }
    case DType::Float64: gather<double>(column, length, out, to_float); break;
    case DType::Bool: gather<uint8_t>(column, length, out, [](uint8_t value) { return value ? 1.0f : 0.0f; }); break;
    case DType::UInt8: gather<uint8_t>(column, length, out, to_float); break;
    case DType::Int8: gather<int8_t>(column, length, out, to_float); break;
    case DType::Int16: gather<int16_t>(column, length, out, to_float); break;
    case DType::Int32: gather<int32_t>(column, length, out, to_float); break;
    case DType::Int64: gather<int64_t>(column, length, out, to_float); break;
  }
  return out;
}

// Writes a lane mask, and returns the end of the last register that has a live token.
inline int stage_mask(Column column, int length, Buffer<int32_t>& buffer) {
  static constexpr uint8_t kLive = 1;
  if (!column.data) column = {&kLive, 0, DType::Bool};
  int32_t* out = buffer.data;
  const auto nonzero = [](auto value) { return -static_cast<int32_t>(value != 0); };
  switch (column.dtype) {
    case DType::Bool:
    case DType::UInt8:
    case DType::Int8: gather<uint8_t>(column, length, out, nonzero); break;
    case DType::Int16: gather<int16_t>(column, length, out, nonzero); break;
    case DType::Int32: gather<int32_t>(column, length, out, nonzero); break;
    case DType::Int64: gather<int64_t>(column, length, out, nonzero); break;
    case DType::Float32: gather<float>(column, length, out, nonzero); break;
    case DType::Float64: gather<double>(column, length, out, nonzero); break;
    case DType::BFloat16:
    case DType::Float16:
      gather<uint16_t>(column, length, out, [&](uint16_t bits) { return nonzero(bits & 0x7fff); });
      break;
  }
  int end = whole_registers(length);
  while (end > 0 && !any(load<Mask>(out + end - kLanes))) end -= kLanes;
  return end;
}

// Whether a mask is absent, or is one byte a token with no zero. Most blocks of a long sequence are like that.
inline bool keeps_all(Column mask, int length) {
  return !mask.data || (mask.stride == 1 && size_of(mask.dtype) == 1 && !std::memchr(mask.data, 0, length));
}

// Prefetches one input of the next block. A block's loops share these out among them, so that the memory bus works
// for as long as the core does.
class Lookahead {
 public:
  Lookahead(const Block* next, int input) {
    if (!next) return;
    const Column column = column_of(*next, input);
    if (column.stride != 1) return;
    start_ = reinterpret_cast<uintptr_t>(column.data);
    size_ = size_of(column.dtype);
    extent_ = next->extent;
  }

  // One token's line. To test whether it may be live would cost a loop more than the odd line too many.
  RLK_INLINE void operator()(int64_t i) const { prefetch(start_ + i * size_); }

  RLK_INLINE void fetch_from(int first) const {
    for (int i = first; i < extent_; i += kCacheLine / sizeof(float)) (*this)(i);
  }

 private:
  static constexpr char kNothing = 0;  // a prefetch of an unmapped address is slow
  uintptr_t start_ = reinterpret_cast<uintptr_t>(&kNothing);
  int64_t size_ = 0;
  int extent_ = 0;
};

// Copies a block's results out, with `filler` for the tokens past the last live one.
template <class Element>
RLK_INLINE void write_out(const Element* results, int n_results, int length, Element filler, Element* out) {
  if (!out) return;
  if (out != results) std::memcpy(out, results, n_results * sizeof(Element));
  for (int i = n_results; i < length; ++i) out[i] = filler;
}

RLK_INLINE void write_flags(const Buffer<int32_t>& masks, int n_results, int length, bool* out) {
  for (int i = 0; i < n_results; ++i) out[i] = masks.data[i] != 0;
  std::memset(out + n_results, 0, length - n_results);
}

}  // namespace rlk::RLK_ISA
