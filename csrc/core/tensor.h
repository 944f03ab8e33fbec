// The view of a tensor that every kernel takes. It owns nothing and knows neither Python nor PyTorch.
#pragma once

#include <cstdint>

// Code shared between instruction sets must never get a symbol: the linker would keep one build of it.
#define VK_INLINE inline __attribute__((always_inline))

// The same, and CUDA kernels may call it too.
#if defined(__CUDACC__)
#define VK_ANYWHERE __host__ __device__ VK_INLINE
#else
#define VK_ANYWHERE VK_INLINE
#endif

namespace vk {

struct BFloat16 {
  uint16_t bits;
};

struct Half {
  uint16_t bits;
};

enum class DType { float32, bfloat16, float16, int32, int64, boolean, uint8, int8 };

struct Tensor {
  static constexpr int kMaxDims = 5;

  void* data = nullptr;  // null for an optional tensor that was not given
  DType dtype = DType::float32;
  int ndim = 0;
  int64_t shape[kMaxDims] = {};
  int64_t strides[kMaxDims] = {};  // in elements

  // The address of an element, or of the sub-tensor that the leading indices pick.
  template <class T, class... Index>
  VK_ANYWHERE T* at(Index... index) const {
    int axis = 0;
    int64_t offset = 0;
    ((offset += index * strides[axis++]), ...);
    return static_cast<T*>(data) + offset;
  }

  // An element of an int32 or int64 tensor.
  template <class... Index>
  VK_INLINE int64_t integer(Index... index) const {
    return dtype == DType::int32 ? *at<int32_t>(index...) : *at<int64_t>(index...);
  }

  // One of `count` equal parts along an axis.
  VK_INLINE Tensor part(int axis, int64_t index, int64_t count) const {
    Tensor view = *this;
    view.shape[axis] /= count;
    view.data = static_cast<char*>(data) + index * view.shape[axis] * strides[axis] * element_size();
    return view;
  }

  VK_ANYWHERE int64_t element_size() const {
    if (dtype == DType::bfloat16 || dtype == DType::float16) return 2;
    return dtype >= DType::boolean ? 1 : dtype == DType::int64 ? 8 : 4;
  }
};

// Calls body with a value of the C++ type of a floating-point dtype.
template <class Body>
VK_INLINE void dispatch_float(DType dtype, Body body) {
  if (dtype == DType::bfloat16) return body(BFloat16{});
  if (dtype == DType::float16) return body(Half{});
  return body(float{});
}

VK_ANYWHERE constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
VK_ANYWHERE constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
VK_ANYWHERE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
VK_ANYWHERE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace vk
