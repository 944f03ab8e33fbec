#pragma once

#include "cpu/simd.h"

namespace vk::VK_ISA {

// One head of one window. Its tokens are numbered row by row, and the padding comes after them.
struct Window {
  int64_t image, top, left, head, width, tokens;

  // Heads are innermost, as they share cache lines and memory pages.
  Window(const Tensor& q, int64_t size, int64_t index) {
    const int64_t* shape = q.shape;
    const int64_t down = ceil_div(shape[1], size), across = ceil_div(shape[2], size);
    head = index % shape[3], index /= shape[3];
    left = index % across * size, index /= across;
    top = index % down * size;
    image = index / down;
    width = min(size, shape[2] - left);
    tokens = width * min(size, shape[1] - top);
  }

  static int64_t count(const Tensor& q, int64_t size) {
    return q.shape[0] * ceil_div(q.shape[1], size) * ceil_div(q.shape[2], size) * q.shape[3];
  }

  template <class T>
  T** list(T** rows, const Tensor& x, int64_t first, int64_t count, const Tensor& pad = {}) const {
    T* const corner = x.at<T>(image, top, left, head);
    const int64_t real = min(count, tokens - first), down = x.strides[1], across = x.strides[2];
    int64_t i = 0;
    for (int64_t row = first / width, column = first % width; i < real; ++row, column = 0)
      for (const int64_t end = min(real, i + width - column); i < end; ++i, ++column)
        rows[i] = corner + row * down + column * across;
    for (; i < count; ++i) rows[i] = pad.at<T>(head);
    return rows + count;
  }
};

}  // namespace vk::VK_ISA
