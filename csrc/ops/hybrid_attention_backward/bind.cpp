#include <algorithm>
#include <numeric>

#include "core/binding.h"
#include "ops/hybrid_attention/runs.h"
#include "ops/hybrid_attention_backward/params.h"

namespace vk {

// Sorts the runs by their first key, and groups those whose keys overlap.
static std::vector<AttentionPart> find_parts(std::vector<QueryRun>& runs,
                                             const std::vector<KeyRanges>& ranges, int64_t keys) {
  std::stable_sort(runs.begin(), runs.end(), [](auto& a, auto& b) { return a.origin < b.origin; });
  std::vector<AttentionPart> parts{{0, keys, 0, 0}};
  int64_t reach = 0;
  for (const QueryRun& run : runs) {
    if (AttentionPart& last = parts.back();
        reach > last.first_key && run.origin >= reach && run.origin < keys) {
      last.end_key = run.origin;
      parts.push_back({run.origin, keys, last.end_run, last.end_run});
    }
    ++parts.back().end_run;
    for (int64_t query = run.first; query < run.first + run.count; ++query)
      for (int r = 0; r < 2; ++r)
        if (ranges[query].begin[r] < ranges[query].end[r]) reach = max(reach, ranges[query].end[r]);
  }
  return parts;
}

static void hybrid_attention_backward(int threads, Tensor dq, Tensor dk, Tensor dv, Tensor dsinks,
                                      Tensor grad, Tensor grad_lse, Tensor q, Tensor k, Tensor v,
                                      Tensor key_ranges, Scale scale, Tensor sinks, Tensor key_mask) {
  const std::vector<KeyRanges> ranges = read_ranges(key_ranges, k.shape[0]);
  std::vector<QueryRun> runs = find_runs(ranges);
  const std::vector<AttentionPart> parts = find_parts(runs, ranges, k.shape[0]);
  cpu::hybrid_attention_backward({threads, dq, dk, dv, dsinks, grad, grad_lse, q, k, v, sinks, key_mask,
                                  scale_or_default(scale, q.shape[2]), ranges.data(), runs.data(),
                                  parts.data(), static_cast<int64_t>(parts.size()),
                                  std::gcd(k.shape[1], v.shape[1])});
}

static const Binding hybrid_attention_backward_binding("hybrid_attention_backward",
                                                       hybrid_attention_backward);

}  // namespace vk
