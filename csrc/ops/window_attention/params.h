#pragma once

#include "cpu/runtime.h"

namespace vk {

struct WindowAttentionParams {
  int threads;
  Tensor out, q, k, v;        // [batch, height, width, heads, dim]
  Tensor pad_key, pad_value;  // [heads, dim], both or neither
  Tensor bias;                // float32 [heads, window², window²], or none
  int64_t window, shift;
  float scale;
};

VK_CPU_KERNEL(window_attention, WindowAttentionParams)

}  // namespace vk
