#pragma once

#include "cpu/runtime.h"
#include "ops/deformable_attention/level.h"

namespace vk {

// A query's head has levels x points samples.
struct Sampling {
  Tensor value;      // [batch, keys, heads, dim]
  Tensor locations;  // [batch, queries, heads, 2 * samples], as x and y, in any float dtype
  Tensor weights;    // [batch, queries, heads, samples], likewise
  int64_t level_count;
  Level levels[kMostLevels];  // checked
};

struct DeformableAttentionParams {
  int threads;
  Tensor out;  // [batch, queries, heads, dim]
  const Sampling& sampling;
};

VK_CPU_KERNEL(deformable_attention, DeformableAttentionParams)

}  // namespace vk
