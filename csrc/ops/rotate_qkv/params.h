#pragma once

#include "cpu/runtime.h"

namespace vk {

struct RotateQkvParams {
  int threads;
  Tensor q;                 // [tokens, heads, dim]
  Tensor qkv;               // [tokens, heads + 2 * KV heads, dim]
  Tensor turns;             // float32 [tokens, 1 or heads, dim]: cos, sin, cos, sin...
  Tensor k_cache, v_cache;  // [pages, page_size, heads or KV heads, dim]
  const int64_t* slots;     // per token: page * page_size + place, or -1
  float eps;
};

VK_CPU_KERNEL(rotate_qkv, RotateQkvParams)

}  // namespace vk
