#pragma once

#include "cpu/runtime.h"

namespace vk {

struct WindowAttentionBackwardParams {
  int threads;
  Tensor dq, dk, dv;          // [batch, height, width, heads, dim]
  Tensor dpads;               // [windows, 2, heads, dim]: each window's share, if there is padding
  Tensor grad, q, k, v;       // as dq
  Tensor pad_key, pad_value;  // [heads, dim], both or neither
  int64_t window;
  float scale;
};

VK_CPU_KERNEL(window_attention_backward, WindowAttentionBackwardParams)

}  // namespace vk
