// The kernels' working memory.
//
// A large allocation is fresh from the system each time, and faulting it in can take longer than computing
// it. So large blocks lie on huge pages, and those that were freed last are kept for the next call.
#pragma once

#include "core/tensor.h"

namespace vk::cpu {

// Aligned to a cache line, and uninitialised.
struct Block {
  void* data;
  int64_t bytes;
};

int64_t bytes_of(const Tensor& tensor);
Block allocate(int64_t bytes);
void recycle(Block block);
// Hands every kept block back to the system.
void release_memory();

// Asks for huge pages under a contiguous tensor that has not been written yet.
void prefer_huge_pages(const Tensor& tensor);
// Hands the memory under a contiguous tensor back to the system. Its values are then undefined.
void discard(const Tensor& tensor);

// Uninitialised floats in equal parts, each aligned to a cache line. Made before a parallel region, from
// which an exception could not escape.
class Buffer {
 public:
  explicit Buffer(int64_t floats, int64_t parts = 1);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  VK_INLINE float* part(int64_t index = 0) const {
    return static_cast<float*>(block_.data) + index * stride_;
  }

 private:
  int64_t stride_;
  Block block_;
};

}  // namespace vk::cpu
