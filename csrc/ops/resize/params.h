#pragma once

#include "cpu/runtime.h"
#include "ops/resize/filters.h"

namespace vk {

// Of one image.
struct ResizeParams {
  int threads;
  Tensor out;  // [batch, height, width, 3]
  int64_t image;
  const uint8_t* pixels;
  PixelLayout layout;
  Filter filter;
  Order order;
  Tensor levels;  // float32 [3, 256]
  float fill;
};

VK_CPU_KERNEL(resize, ResizeParams)

}  // namespace vk
