#pragma once

#include "cpu/runtime.h"

namespace vk {

struct MergeAttentionParams {
  int threads;
  Tensor out, a, b;     // [queries, heads, dim]
  Tensor a_lse, b_lse;  // float32 [queries, heads]
};

VK_CPU_KERNEL(merge_attention, MergeAttentionParams)

}  // namespace vk
