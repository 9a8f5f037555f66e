#pragma once

#include <cstdint>

namespace rlk {

enum class DType { Float32, BFloat16, Float16, Float64, Bool, UInt8, Int8, Int16, Int32, Int64 };

// Static, like everything else that the units of several instruction sets share.
static constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: case DType::UInt8: case DType::Int8: return 1;
    case DType::BFloat16: case DType::Float16: case DType::Int16: return 2;
    case DType::Float32: case DType::Int32: return 4;
    default: return 8;
  }
}

}  // namespace rlk
