// One thread takes a part's keys for a group of heads, so no two add to the same gradient.
#include "cpu/attention_backward.h"
#include "cpu/ranged_attention.h"
#include "ops/hybrid_attention_backward/params.h"

namespace vk::VK_ISA {
namespace {

using Params = HybridAttentionBackwardParams;

template <class T>
T** list(T** rows, const Tensor& x, int64_t first, int64_t count, int64_t head) {
  for (int64_t i = 0; i < count; ++i) rows[i] = x.at<T>(first + i, head);
  return rows;
}

template <class T>
void differentiate(AttentionGradient<T>& block, const Params& p, const QueryRun& run, int64_t first_key,
                   int64_t head) {
  constexpr int kQueries = AttentionGradient<T>::kQueries;
  T *rows[kQueries], *grads[kQueries];
  block.load_queries(list(rows, p.q, run.first, run.count, head),
                     list(grads, p.grad, run.first, run.count, head), run.count);
  const int64_t strips = ceil_div(run.count, kStrip);
  StripMask masks[kQueries / kStrip];
  for (int64_t s = 0; s < strips; ++s)
    masks[s].load(p.ranges + run.first + s * kStrip, min(kStrip, run.count - s * kStrip));
  const auto for_tiles = [&](auto body) {
    for (KeyTile tile = next_tile(masks, strips, run.origin, run.origin); tile.count;
         tile = next_tile(masks, strips, run.origin, tile.first + kTileKeys))
      body(tile.first, tile.count);
  };

  for_tiles([&](int64_t first, int64_t count) {
    block.score(first - first_key, count, [&](int64_t s, float* scores) {
      if (masks[s].sees_all(first, first + count, p.key_mask.shape[1])) return;
      masks[s].hide_outside(scores, first, count, kQueries);
      if (p.key_mask.data)
        masks[s].hide_masked(scores, first, count, p.key_mask, run.first + s * kStrip, kQueries);
    });
  });
  float lifts[kQueries] = {};
  for (int64_t i = 0; i < run.count; ++i) lifts[i] = *p.grad_lse.at<float>(run.first + i, head);
  block.weigh(p.sinks.data ? *p.sinks.at<float>(head) : -kInfinity, lifts);
  for (int64_t i = 0; i < run.count; ++i) *p.dsinks.at<float>(run.first + i, head) = lifts[i];
  for_tiles([&](int64_t first, int64_t count) { block.propagate(first - first_key, count); });
  block.store_queries(list(rows, p.dq, run.first, run.count, head));
}

template <class T>
void differentiate(AttentionGradient<T>& block, const Params& p, const AttentionPart& part, int64_t head) {
  constexpr int kQueries = AttentionGradient<T>::kQueries;
  const int64_t keys = part.end_key - part.first_key;
  const int64_t key_group = p.q.shape[1] / p.k.shape[1], value_group = p.q.shape[1] / p.v.shape[1];
  for (int64_t j = 0; head % key_group == 0 && j < keys; ++j)
    block.load_key(p.k.at<T>(part.first_key + j, head / key_group), j);
  for (int64_t j = 0; head % value_group == 0 && j < keys; ++j)
    block.load_value(p.v.at<T>(part.first_key + j, head / value_group), j);
  for (const QueryRun* run = p.runs + part.first_run; run < p.runs + part.end_run; ++run) {
    for (int64_t done = 0; done < run->count; done += kQueries) {
      const QueryRun piece{0, run->first + done, min(kQueries, run->count - done), run->origin};
      differentiate(block, p, piece, part.first_key, head);
    }
  }
  for (int64_t j = 0; (head + 1) % key_group == 0 && j < keys; ++j)
    block.store_key(p.dk.at<T>(part.first_key + j, head / key_group), j);
  for (int64_t j = 0; (head + 1) % value_group == 0 && j < keys; ++j)
    block.store_value(p.dv.at<T>(part.first_key + j, head / value_group), j);
}

}  // namespace

void hybrid_attention_backward(const Params& p) {
  const int64_t dim = p.q.shape[2], value_dim = p.v.shape[2], group = p.q.shape[1] / p.groups;
  int64_t keys = 0;
  for (int64_t i = 0; i < p.part_count; ++i) keys = max(keys, p.parts[i].end_key - p.parts[i].first_key);
  dispatch_float(p.q.dtype, [&](auto type) {
    using Block = AttentionGradient<decltype(type)>;
    const cpu::Buffer workspace(Block::workspace_floats(dim, value_dim, keys), p.threads);
    parallel_for(p.threads, p.part_count * p.groups, 1, [&](int64_t begin, int64_t end, int thread) {
      Block block(workspace.part(thread), dim, value_dim, keys, p.scale);
      for (int64_t item = begin * group; item < end * group; ++item)
        differentiate(block, p, p.parts[item / p.q.shape[1]], item % p.q.shape[1]);
    });
  });
}

}  // namespace vk::VK_ISA
