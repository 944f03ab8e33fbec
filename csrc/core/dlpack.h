// Reads the tensor in a DLPack capsule (https://dmlc.github.io/dlpack/latest/c_api.html).
#pragma once

#include "core/errors.h"
#include "core/tensor.h"

namespace vk {

// The layout of DLTensor, with which a "dltensor" capsule begins.
struct DLTensor {
  enum Device : int32_t { kCpu = 1, kCuda = 2, kPinned = 3 };
  enum Code : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t* shape;
  int64_t* strides;  // null means row-major
  uint64_t byte_offset;
};

inline DType dtype_of(const DLTensor& t) {
  if (t.code == DLTensor::kFloat && t.bits == 32) return DType::float32;
  if (t.code == DLTensor::kFloat && t.bits == 16) return DType::float16;
  if (t.code == DLTensor::kBFloat && t.bits == 16) return DType::bfloat16;
  if (t.code == DLTensor::kInt && t.bits == 32) return DType::int32;
  if (t.code == DLTensor::kInt && t.bits == 64) return DType::int64;
  if (t.code == DLTensor::kInt && t.bits == 8) return DType::int8;
  if (t.code == DLTensor::kUnsigned && t.bits == 8) return DType::uint8;
  if (t.code == DLTensor::kBool && t.bits == 8) return DType::boolean;
  fail("no kernel takes DLPack type ", int{t.code}, " of ", int{t.bits}, " bits");
}

inline Tensor view_of(const DLTensor& t) {
  if (t.ndim > Tensor::kMaxDims) fail("kernels take up to ", Tensor::kMaxDims, " axes, not ", t.ndim);
  Tensor view;
  view.data = static_cast<char*>(t.data) + t.byte_offset;
  view.dtype = dtype_of(t);
  view.ndim = t.ndim;
  int64_t dense = 1;
  for (int axis = t.ndim - 1; axis >= 0; --axis) {
    view.shape[axis] = t.shape[axis];
    view.strides[axis] = t.strides ? t.strides[axis] : dense;
    dense *= t.shape[axis];
  }
  return view;
}

}  // namespace vk
