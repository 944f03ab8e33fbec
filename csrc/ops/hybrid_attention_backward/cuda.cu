// A first kernel checks the ranges, and notes for each tile of queries which keys it sees.
#include <numeric>

#include "cuda/attention.h"
#include "cuda/attention_backward.h"
#include "cuda/divisor.h"
#include "ops/hybrid_attention/cuda_ranges.h"

namespace vk::cuda {
namespace {

struct Reach {
  Ranges some, all;  // of each range, the hull and the intersection over a tile's queries
};

struct Params {
  Tensor dq, dk, dv, grad, q, k, v;  // in bytes
  Tensor dsinks, grad_lse, key_ranges, sinks, key_mask;
  Heads heads;
  Divisor key_group, value_group;  // grouped-query attention: query heads for each key or value head
  Divisor span, spans;             // the heads that a block takes, and how many blocks take them all
  int queries, keys;
  Ranges* ranges;
  Reach* reaches;
  Summary* summaries;  // [heads, queries]
};

VK_KERNEL(32, 1) reach_kernel(const Params p) {
  Ranges some{INT32_MAX, 0, INT32_MAX, 0}, all{0, INT32_MAX, 0, INT32_MAX};
  for (int i = lane_index(); i < kGradientTile; i += 32) {
    const int query = block_index() * kGradientTile + i;
    const Ranges r = query < p.queries ? read_ranges(p.key_ranges, p.keys, query) : Ranges{};
    if (query < p.queries) store(p.ranges + query, r);
    if (r.begin < r.end) some.begin = min(some.begin, r.begin), some.end = max(some.end, r.end);
    if (r.last_begin < r.last_end)
      some.last_begin = min(some.last_begin, r.last_begin), some.last_end = max(some.last_end, r.last_end);
    const int unmasked = max(r.last_end - p.key_mask.shape[1], 0);
    all = {max(all.begin, r.begin), min(all.end, r.end), max(all.last_begin, r.last_begin),
           min(all.last_end, unmasked)};
  }
  some = {warp_reduce<Min>(some.begin), warp_reduce<Max>(some.end), warp_reduce<Min>(some.last_begin),
          warp_reduce<Max>(some.last_end)};
  all = {warp_reduce<Max>(all.begin), warp_reduce<Min>(all.end), warp_reduce<Max>(all.last_begin),
         warp_reduce<Min>(all.last_end)};
  if (lane_index() == 0)
    store(&p.reaches[block_index()].some, some), store(&p.reaches[block_index()].all, all);
}

struct Problem {
  VK_DEVICE Problem(const Params& p, int rows)
      : p(p),
        queries(p.queries),
        keys(p.keys),
        first(p.spans.quotient(block_index()) * rows),
        head(p.spans.remainder(block_index()) * p.span.value()) {}

  VK_DEVICE const void* query(int i) const { return row_at(p.q, i, head); }
  VK_DEVICE const void* grad(int i) const { return row_at(p.grad, i, head); }
  VK_DEVICE const void* key(int j) const { return row_at(p.k, j, p.key_group.quotient(head)); }
  VK_DEVICE const void* value(int j) const { return row_at(p.v, j, p.value_group.quotient(head)); }
  VK_DEVICE void* dq(int i) const { return row_at(p.dq, i, head); }
  VK_DEVICE void* dk(int j) const { return row_at(p.dk, j, p.key_group.quotient(head)); }
  VK_DEVICE void* dv(int j) const { return row_at(p.dv, j, p.value_group.quotient(head)); }
  VK_DEVICE Summary* summary(int i) const { return p.summaries + int64_t{head} * queries + i; }
  VK_DEVICE float factor(int i) const { return load(p.ranges + i).is_bad() ? kNan : 1; }
  VK_DEVICE bool ends_key_head() const { return !p.key_group.remainder(head + 1); }
  VK_DEVICE bool ends_value_head() const { return !p.value_group.remainder(head + 1); }
  VK_DEVICE bool next_head() { return p.span.remainder(++head); }

  VK_DEVICE int next_key(int query, int key) const {
    const Ranges r = load(&p.reaches[query / kGradientTile].some);
    const int found = min(key < r.end ? max(key, r.begin) : INT32_MAX,
                          key < r.last_end ? max(key, r.last_begin) : INT32_MAX);
    return found & -kGradientTile;
  }

  // Each lane looks at one tile.
  VK_DEVICE int next_query(int query, int key) const {
    for (key &= -kGradientTile; query < queries; query += min(32 * kGradientTile, queries - query)) {
      const bool real = lane_index() * kGradientTile < queries - query;
      if (const uint32_t found = ballot(real && next_key(query + lane_index() * kGradientTile, key) == key))
        return query + count_ones((found - 1) & ~found) * kGradientTile;
    }
    return queries;
  }

  VK_DEVICE bool sees_all(int query, int key) const {
    const Ranges r = load(&p.reaches[query / kGradientTile].all);
    key &= -kGradientTile;
    return (r.begin <= key && key + kGradientTile <= r.end) ||
           (r.last_begin <= key && key + kGradientTile <= r.last_end);
  }

  VK_DEVICE float bias(int i, int j) const {
    const Ranges r = load(p.ranges + i);
    const int64_t column = j - r.last_end + p.key_mask.shape[1];
    const bool last =
        r.last_begin <= j && j < r.last_end && (column < 0 || load(p.key_mask.at<uint8_t>(i, column)));
    return last || (r.begin <= j && j < r.end) ? 0 : -kInfinity;
  }

  VK_DEVICE Summary finish(int i, Softmax row, float product, bool writes) const {
    float sunk = 0;
    if (p.sinks.ndim) {
      const float sink = load(p.sinks.at<float>(head)) * kLog2E;
      product *= row.raise(sink);
      sunk = row.add(sink);
    }
    const Summary found = Summary::of(row, product, load(p.grad_lse.at<float>(i, head)));
    if (writes)
      store(summary(i), found), store(p.dsinks.at<float>(i, head), sunk * row.reciprocal() * found.shift);
    return found;
  }

  const Params& p;
  int queries, keys, first, head;
};

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) hybrid_queries_kernel(const Params p) {
  Core::of_queries(Problem(p, Core::kRows), p.heads);
}

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) hybrid_keys_kernel(const Params p) {
  Problem problem(p, Core::kRows);
  Core::of_keys(problem, p.heads);
}

void hybrid_attention_backward(Context& context, Tensor dq, Tensor dk, Tensor dv, Tensor dsinks, Tensor grad,
                               Tensor grad_lse, Tensor q, Tensor k, Tensor v, Tensor key_ranges, Scale scale,
                               Tensor sinks, Tensor key_mask) {
  const int64_t queries = q.shape[0], keys = k.shape[0], heads = q.shape[1];
  if (max(queries, keys) >= kMaxKeys) fail("attention on a GPU takes fewer than ", kMaxKeys, " tokens");
  const int64_t tiles = ceil_div(queries, kGradientTile), groups = std::gcd(k.shape[1], v.shape[1]);
  Ranges* const ranges = context.workspace<Ranges>(queries + 2 * tiles + ceil_div(queries * heads, 2));
  if (!ranges) return;
  Params p{in_bytes(dq),
           in_bytes(dk),
           in_bytes(dv),
           in_bytes(grad),
           in_bytes(q),
           in_bytes(k),
           in_bytes(v),
           dsinks,
           grad_lse,
           key_ranges,
           sinks,
           key_mask,
           heads_of(q, v, dq, scale_or_default(scale, q.shape[2])),
           Divisor(heads / k.shape[1]),
           Divisor(heads / v.shape[1]),
           Divisor(1),
           Divisor(heads),
           static_cast<int>(queries),
           static_cast<int>(keys),
           ranges,
           reinterpret_cast<Reach*>(ranges + queries),
           reinterpret_cast<Summary*>(ranges + queries + 2 * tiles)};
  launch(context, reach_kernel, tiles, 32, 0, p);
  const auto run = [&](auto core) {
    using Core = decltype(core);
    launch(context, hybrid_queries_kernel<Core>, ceil_div(queries, Core::kRows) * heads, Core::kThreads,
           Core::kSharedBytes, p);
    // The heads that share a key or a value head add to the same sums, so one block takes them all.
    p.span = Divisor(heads / groups), p.spans = Divisor(groups);
    launch(context, hybrid_keys_kernel<Core>, ceil_div(keys, Core::kRows) * groups, Core::kThreads,
           Core::kSharedBytes, p);
  };
  dispatch_gradient(context, run, q, k, v, grad);
}

const Export exported("hybrid_attention_backward", hybrid_attention_backward);

}  // namespace
}  // namespace vk::cuda
