#pragma once

#include "cpu/runtime.h"

namespace vk {

constexpr int kSideBins = 16;

struct DecodeBoxesParams {
  int threads;
  Tensor boxes;  // float32 [batch, height * width, 4]
  Tensor bins;   // [batch, height, width, 4 * kSideBins]
  float stride;
};

VK_CPU_KERNEL(decode_boxes, DecodeBoxesParams)

}  // namespace vk
