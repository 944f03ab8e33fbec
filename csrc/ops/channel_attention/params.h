#pragma once

#include "cpu/runtime.h"

namespace vk {

struct ChannelAttentionParams {
  int threads;
  Tensor out, q, k, v;  // [batch, tokens, groups, dim]
  float scale;
};

struct ChannelAttentionBackwardParams {
  ChannelAttentionParams forward;  // whose `out` is the gradient of the output
  Tensor dq, dk, dv;
};

VK_CPU_KERNEL(channel_attention, ChannelAttentionParams)
VK_CPU_KERNEL(channel_attention_backward, ChannelAttentionBackwardParams)

}  // namespace vk
