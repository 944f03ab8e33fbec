#pragma once

#include "core/key_ranges.h"
#include "cpu/runtime.h"

namespace vk {

// Keys that no other part's queries see, and the runs of the queries that do. The parts cover all the keys.
struct AttentionPart {
  int64_t first_key, end_key, first_run, end_run;
};

struct HybridAttentionBackwardParams {
  int threads;
  Tensor dq, dk, dv;  // [tokens, heads, dim]
  Tensor dsinks;      // float32 [queries, heads]: each query's share
  Tensor grad;        // of the output
  Tensor grad_lse;    // float32 [queries, heads]
  Tensor q, k, v;
  Tensor sinks, key_mask;  // optional
  float scale;
  const KeyRanges* ranges;
  const QueryRun* runs;
  const AttentionPart* parts;
  int64_t part_count;
  int64_t groups;  // of heads that share no key or value head with another
};

VK_CPU_KERNEL(hybrid_attention_backward, HybridAttentionBackwardParams)

}  // namespace vk
