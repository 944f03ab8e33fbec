#pragma once

#include "ops/deformable_attention/params.h"

namespace vk {

struct DeformableAttentionBackwardParams {
  int threads;
  Tensor dvalue, dlocations, dweights;  // as the inputs, and contiguous
  Tensor grad;                          // [batch, queries, heads, dim]
  const Sampling& sampling;
};

VK_CPU_KERNEL(deformable_attention_backward, DeformableAttentionBackwardParams)

}  // namespace vk
