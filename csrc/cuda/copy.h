// Copies of one token's keys or values, for the ops that write to the KV cache.
#pragma once

#include "cuda/launch.h"
#include "cuda/values.h"

namespace vk::cuda {

constexpr int kCopyThreads = 128;

// Calls body with the widest type that the rows of all the tensors are made of.
template <class Body, class... Tensors>
void dispatch_unit(Body body, const Tensor& first, const Tensors&... others) {
  all_aligned(16 / first.element_size(), first, others...) ? body(Chunk{}) : body(uint16_t{});
}

// The block copies the last two axes, [heads, dim], between places in two tensors with strides in bytes.
template <class Unit>
VK_DEVICE void copy_heads(const Tensor& cache, char* to, const char* from, int64_t from_stride) {
  const int64_t units = cache.shape[3] * cache.element_size() / sizeof(Unit);
  for (int64_t i = thread_index(); i < cache.shape[2] * units; i += kCopyThreads) {
    const int64_t head = i / units, unit = i - head * units;
    store(reinterpret_cast<Unit*>(to + head * cache.strides[2]) + unit,
          load(reinterpret_cast<const Unit*>(from + head * from_stride) + unit));
  }
}

}  // namespace vk::cuda
