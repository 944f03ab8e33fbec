#include "core/binding.h"
#include "ops/hybrid_attention/params.h"
#include "ops/hybrid_attention/runs.h"

namespace vk {

static void hybrid_attention(int threads, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v,
                             Tensor key_ranges, Scale scale, Tensor sinks, Tensor key_mask) {
  const std::vector<KeyRanges> ranges = read_ranges(key_ranges, k.shape[0]);
  const std::vector<QueryRun> runs = find_runs(ranges);
  cpu::hybrid_attention({threads, out, q, k, v, lse, sinks, key_mask, scale_or_default(scale, q.shape[2]),
                         ranges.data(), runs.data(), static_cast<int64_t>(runs.size())});
}

static const Binding hybrid_attention_binding("hybrid_attention", hybrid_attention);

}  // namespace vk
