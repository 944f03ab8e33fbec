#pragma once

#include "cpu/runtime.h"

namespace vk {

struct MaskNmsParams {
  int threads;
  bool* kept;            // for each place in the order
  Tensor masks;          // bool [instances, height, width], or uint8 with 8 columns a byte
  const int64_t* order;  // the masks, best first
  double threshold;
};

VK_CPU_KERNEL(mask_nms, MaskNmsParams)

}  // namespace vk
