#pragma once

#include "cpu/runtime.h"

namespace vk {

struct WindowAttentionBackwardParams {
  int threads;
  Tensor dq, dk, dv;          // [batch, height, width, heads, dim]
  Tensor dpads;               // [shares, 2, heads, dim]: each window's, or under a bias each padded token's
  Tensor dbias;               // as bias, and contiguous
  Tensor grad, q, k, v;       // as dq
  Tensor pad_key, pad_value;  // [heads, dim], both or neither
  Tensor bias;                // float32 [heads, window², window²], or none
  int64_t window, shift;
  float scale;
};

VK_CPU_KERNEL(window_attention_backward, WindowAttentionBackwardParams)

}  // namespace vk
