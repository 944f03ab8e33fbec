#pragma once

#include "cpu/runtime.h"
#include "ops/pixel_linear/group_norm.h"

namespace vk {

struct PixelPoolParams {
  int threads;
  Tensor out, residual_out;  // [height, width, channels]
  Tensor x, residual;        // [height * factor, width * factor, channels]
  GroupNorm norm;
  int64_t factor;
};

VK_CPU_KERNEL(pixel_pool, PixelPoolParams)

}  // namespace vk
