#pragma once

#include "cpu/runtime.h"

namespace vk {

struct LocalAttentionParams {
  int threads;
  Tensor
      out;  // [height, width, heads, value_dim]; or with the heads summed, float32 [value_dim, height, width]
  Tensor q;     // [height, width, heads, dim]
  Tensor k, v;  // [cells, cells, heads, dim and at least value_dim]
  int64_t side, value_dim;
  float scale;
};

VK_CPU_KERNEL(local_attention, LocalAttentionParams)

}  // namespace vk
