#pragma once

#include "cpu/runtime.h"

namespace vk {

struct MaxPool {
  Tensor out, x;         // [batch, height, width, channels]
  int64_t size, stride;  // a size of 0 spreads the windows evenly

  struct Span {
    int64_t begin, end;
  };

  // The inputs under an output, along axis 1 or 2.
  VK_ANYWHERE Span window(int axis, int64_t place) const {
    const int64_t inputs = x.shape[axis], outputs = out.shape[axis], first = place * stride - size / 2;
    if (size) return {max(first, 0), min(first + size, inputs)};
    return {place * inputs / outputs, ceil_div((place + 1) * inputs, outputs)};
  }
};

struct MaxPoolParams : MaxPool {
  int threads;
};

VK_CPU_KERNEL(max_pool, MaxPoolParams)

}  // namespace vk
