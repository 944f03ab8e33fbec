// The host's side of a kernel: choosing a variant, and launching it.
#pragma once

#include "cuda/hardware.h"

namespace vk::cuda {

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <class Params>
void launch(const Context& context, void (*kernel)(Params), int64_t blocks, int threads, int shared_bytes,
            const Params& params) {
  if (blocks > INT32_MAX) fail("the call needs ", blocks, " blocks, more than a GPU takes; split the batch");
  if (blocks) start(context, kernel, blocks, threads, shared_bytes, params);
}

// Whether every row can be read in whole, aligned groups of `count` elements. An absent tensor can.
inline bool is_aligned(const Tensor& x, int64_t count) {
  if (!x.ndim) return true;
  for (int axis = 0; axis < x.ndim - 1; ++axis)
    if (x.shape[axis] > 1 && x.strides[axis] % count) return false;
  return x.shape[x.ndim - 1] % count == 0 &&
         reinterpret_cast<uintptr_t>(x.data) % (count * x.element_size()) == 0;
}

template <class... Tensors>
bool all_aligned(int64_t count, const Tensors&... tensors) {
  return (is_aligned(tensors, count) && ...);
}

template <class... Tensors>
bool suits_tensor_cores(const Context& context, const Tensor& first, const Tensors&... others) {
  return context.card.has_tensor_cores(first.dtype) && all_aligned(8, first, others...);
}

// Calls body with a value of a 16-bit dtype's type.
template <class Body>
void dispatch_narrow(DType dtype, Body body) {
  dtype == DType::bfloat16 ? body(BFloat16{}) : body(Half{});
}

// Whether the attention kernels for tensor cores take these heads.
inline bool is_tuned_for(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v) {
  const int64_t dim = q.shape[q.ndim - 1];
  return (dim == 32 || dim == 64 || dim == 128) && dim == v.shape[v.ndim - 1] &&
         suits_tensor_cores(context, q, k, v);
}

// Calls body with the type of a 16-bit dtype, and a tuned head size as a Constant.
template <class Body>
void dispatch_tuned(DType dtype, int64_t dim, Body body) {
  dispatch_narrow(dtype, [&](auto type) {
    dim == 32   ? body(type, Constant<32>{})
    : dim == 64 ? body(type, Constant<64>{})
                : body(type, Constant<128>{});
  });
}

// Calls body with a dtype's type, and how many elements a thread reads at once as a Constant.
template <class Body>
void dispatch_vectors(DType dtype, bool aligned_to_four, Body body) {
  dispatch_float(dtype,
                 [&](auto type) { aligned_to_four ? body(type, Constant<4>{}) : body(type, Constant<1>{}); });
}

// With its strides in bytes, so that at<char>(...) finds a row whatever the dtype.
inline Tensor in_bytes(Tensor x) {
  for (int64_t& stride : x.strides) stride *= x.element_size();
  return x;
}

}  // namespace vk::cuda
