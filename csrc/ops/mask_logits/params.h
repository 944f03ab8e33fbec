#pragma once

#include "cpu/runtime.h"

namespace vk {

struct MaskLogitsParams {
  int threads;
  Tensor out;       // [instances, height, width], contiguous; float32 or the dtype of the others
  Tensor tokens;    // [instances, channels]
  Tensor features;  // [height, width, channels]
};

VK_CPU_KERNEL(mask_logits, MaskLogitsParams)

}  // namespace vk
