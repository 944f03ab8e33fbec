#pragma once

#include "cpu/runtime.h"
#include "ops/pixel_linear/group_norm.h"

namespace vk {

struct PixelLinearParams {
  int threads;
  Tensor moments;      // of what is written, float32 [2, groups]
  Tensor out;          // [height, width, channels]
  Tensor x, residual;  // as out, and either may be out; or float32 colours. The residual is optional
  Tensor weight;       // [outputs, inputs]
  GroupNorm norm;
  Tensor stem;   // float32 [colours, channels], for whichever map has colours
  Tensor turns;  // float32 [side, (row, column), (cos, sin), channels], optional
};

VK_CPU_KERNEL(pixel_linear, PixelLinearParams)

}  // namespace vk
