#pragma once

#include "cpu/runtime.h"
#include "ops/binarize_masks/resize.h"

namespace vk {

struct BinarizeMasksParams {
  int threads;
  Tensor out;     // contiguous: bool [instances, height, width], or uint8 with 8 columns a byte
  Tensor logits;  // [instances, rows, columns]
  int64_t width;
  Cut cut;
};

VK_CPU_KERNEL(binarize_masks, BinarizeMasksParams)

}  // namespace vk
