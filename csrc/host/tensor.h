// A borrowed view of a CPU tensor, passed from Python as a DLPack capsule.
//
// DLPack carries shape, strides and dtype, so every access can be checked here. Unlike the buffer protocol it knows
// bfloat16, and unlike Tensor.numpy() it leaves the storage resizable, which FSDP needs.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "dtype.h"

namespace rlk {

inline void require(bool condition, const char* subject, const char* expectation) {
  if (!condition) throw std::invalid_argument(std::string(subject) + " must " + expectation);
}

struct Tensor {
  static constexpr int kMaxDims = 4;

  char* data;
  DType dtype;
  int ndim;
  int64_t shape[kMaxDims];
  int64_t strides[kMaxDims];  // in elements

  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < ndim; ++dim) count *= shape[dim];
    return count;
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int dim = ndim - 1; dim >= 0; expected *= shape[dim--]) {
      if (shape[dim] > 1 && strides[dim] != expected) return numel() == 0;
    }
    return true;
  }

  // The elements of a contiguous tensor, once its dtype and size are as the caller expects.
  template <class Element>
  Element* elements(const char* name, DType expected_dtype, int64_t expected_numel) const {
    require(dtype == expected_dtype && numel() == expected_numel && is_contiguous(), name,
            "be contiguous, with the dtype and size that the kernel expects");
    return reinterpret_cast<Element*>(data);
  }
};

namespace dlpack {

// The layout of DLTensor, which is the first member of what a "dltensor" capsule points to.
struct Header {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

inline DType dtype_of(const Header& header) {
  constexpr int kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6;
  constexpr struct { int code; DType dtype; } kKnown[] = {
      {kFloat, DType::Float32}, {kBFloat, DType::BFloat16}, {kFloat, DType::Float16}, {kFloat, DType::Float64},
      {kBool, DType::Bool},     {kUInt, DType::UInt8},      {kInt, DType::Int8},      {kInt, DType::Int16},
      {kInt, DType::Int32},     {kInt, DType::Int64},
  };
  for (const auto& known : kKnown) {
    if (header.code == known.code && header.bits == 8 * size_of(known.dtype) && header.lanes == 1) return known.dtype;
  }
  throw std::invalid_argument("a tensor has a dtype that the C++ kernels do not read");
}

inline Tensor view(const Header& header) {
  constexpr int kCpu = 1, kCudaPinned = 3, kRocmPinned = 11;
  const int device = header.device_type;
  require(device == kCpu || device == kCudaPinned || device == kRocmPinned, "every tensor", "be on the CPU");
  require(header.ndim <= Tensor::kMaxDims, "every tensor", "have at most four dimensions");
  Tensor tensor{static_cast<char*>(header.data), dtype_of(header), header.ndim, {}, {}};
  int64_t compact = 1;
  for (int dim = header.ndim - 1; dim >= 0; compact *= header.shape[dim--]) {
    tensor.shape[dim] = header.shape[dim];
    tensor.strides[dim] = header.strides ? header.strides[dim] : compact;
  }
  require(tensor.data || tensor.numel() == 0, "every tensor", "have storage of its own");
  if (tensor.data) tensor.data += header.byte_offset;
  require(reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0, "every tensor",
          "be aligned to its element size");
  return tensor;
}

}  // namespace dlpack
}  // namespace rlk

// The capsule is not consumed: the call's arguments keep it, and so the tensor, alive.
template <>
struct pybind11::detail::type_caster<rlk::Tensor> {
  PYBIND11_TYPE_CASTER(rlk::Tensor, const_name("DLPackCapsule"));

  bool load(handle source, bool) {
    if (!PyCapsule_IsValid(source.ptr(), "dltensor")) return false;
    value = rlk::dlpack::view(*static_cast<const rlk::dlpack::Header*>(PyCapsule_GetPointer(source.ptr(), "dltensor")));
    return true;
  }
};
