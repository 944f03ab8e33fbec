// One block first cuts the queries into runs, each inside one sequence. A run's tiles start at its own first
// key, so its place in the batch does not change how sums are rounded.
#include "cuda/attention.h"
#include "cuda/divisor.h"
#include "ops/hybrid_attention/cuda_ranges.h"

namespace vk::cuda {
namespace {

constexpr int kPlanThreads = 1024;

struct Params {
  Tensor out, q, k, v;  // in bytes
  Tensor lse, key_ranges, sinks, key_mask;
  Heads heads;
  Divisor head_count, key_group, value_group;
  int queries, most_rows;
  int* runs;  // their number, the first query of each, and then the number of queries
};

VK_DEVICE Ranges ranges_of(const Params& p, int query) {
  return read_ranges(p.key_ranges, p.k.shape[0], query);
}

// The ranges do not name sequences. One starts at a query whose keys lie apart from its neighbour's.
VK_DEVICE bool starts_sequence(const Params& p, int query) {
  const Ranges mine = ranges_of(p, query), before = ranges_of(p, max(query - 1, 0));
  return !query ||
         ((mine.high() || before.high()) && (mine.low() >= before.high() || mine.high() <= before.low()));
}

// Op over the warps before this one and `carry`, which becomes Op over all. No value is negative.
template <class Op>
VK_DEVICE int scan_warps(int value, int& carry, int* scratch) {
  if (lane_index() == 0) store(scratch + warp_index(), value);
  sync_block();
  const int other = load(scratch + lane_index());
  const int before = Op{}(carry, warp_reduce<Op>(lane_index() < warp_index() ? other : 0));
  carry = Op{}(carry, warp_reduce<Op>(other));
  return before;
}

VK_KERNEL(kPlanThreads, 1) plan_kernel(const Params p) {
  int* const scratch = shared_memory<int>();
  const uint32_t up_to_me = ~0u >> (31 - lane_index());
  int last_start = 0, count = 0;
  for (int first = 0; first < p.queries; first += kPlanThreads) {
    const int query = first + thread_index();
    const uint32_t starts = ballot(query < p.queries && starts_sequence(p, query));
    const auto latest = [&](uint32_t lanes) {
      return lanes ? query - lane_index() + 63 - leading_zeros(lanes) : 0;
    };
    const int start = max(scan_warps<Max>(latest(starts), last_start, scratch), latest(starts & up_to_me));
    const bool leads = query < p.queries && (query - start) % p.most_rows == 0;
    const uint32_t leaders = ballot(leads);
    const int before = scan_warps<Sum>(count_ones(leaders), count, scratch + 32);
    if (leads) store(p.runs + before + count_ones(leaders & up_to_me), query);
  }
  if (thread_index() == 0) store(p.runs, count), store(p.runs + 1 + count, p.queries);
}

// One head of one run. What a tile seldom needs stays in shared memory, to spare registers.
struct Run {
  struct Shared {
    Ranges ranges[128];
    Ranges clear;      // keys that every row sees
    Pack<int, 2> gap;  // keys that none sees
  };

  VK_DEVICE Run(const Params& p, int run, int head, Shared* shared) : p(p), shared(shared), head(head) {
    first_query = load(p.runs + 1 + run);
    rows = load(p.runs + 2 + run) - first_query;
    keys = p.k.at<char>(0, p.key_group.quotient(head));
    values = p.v.at<char>(0, p.value_group.quotient(head));
    if (const int row = thread_index(); row < rows)
      store(shared->ranges + row, ranges_of(p, first_query + row));
    sync_block();

    Ranges clear{0, INT32_MAX, 0, INT32_MAX};
    int gap_begin = 0, gap_end = INT32_MAX;
    for (int row = lane_index(); row < rows; row += 32) {
      const Ranges r = load(shared->ranges + row);
      const bool two = r.begin < r.end && r.last_begin < r.last_end;
      const int unmasked = max(r.last_end - p.key_mask.shape[1], 0);
      begin = min(begin, r.low()), end = max(end, r.high());
      clear = {max(clear.begin, r.begin), min(clear.end, r.end), max(clear.last_begin, r.last_begin),
               min(clear.last_end, unmasked)};
      gap_begin = max(gap_begin, two ? min(r.end, r.last_end) : r.high());
      gap_end = min(gap_end, two ? max(r.begin, r.last_begin) : INT32_MAX);
    }
    begin = warp_reduce<Min>(begin), end = warp_reduce<Max>(end);
    if (warp_index() == 0) {
      clear = {warp_reduce<Max>(clear.begin), warp_reduce<Min>(clear.end), warp_reduce<Max>(clear.last_begin),
               warp_reduce<Min>(clear.last_end)};
      const Pack<int, 2> gap{warp_reduce<Max>(gap_begin), min(warp_reduce<Min>(gap_end), end)};
      // The core has a barrier before it asks about a tile.
      if (lane_index() == 0) store(&shared->clear, clear), store(&shared->gap, gap);
    }
  }

  VK_DEVICE const void* query(int row) const { return row_at(p.q, first_query + row, head); }
  VK_DEVICE void* output(int row) const { return row_at(p.out, first_query + row, head); }
  VK_DEVICE const void* key(uint32_t i) const { return keys + i * p.k.strides[0]; }
  VK_DEVICE const void* value(uint32_t i) const { return values + i * p.v.strides[0]; }

  VK_DEVICE int next(int first, int count) const {
    const Pack<int, 2> gap = load(&shared->gap);
    return gap[0] <= first && first < gap[1] ? first + (gap[1] - first) / count * count : first;
  }

  VK_DEVICE bool sees_all(int first, int count) const {
    const Ranges r = load(&shared->clear);
    return (r.begin <= first && first + count <= r.end) ||
           (r.last_begin <= first && first + count <= r.last_end);
  }

  VK_DEVICE uint64_t visible(int row, int first, uint64_t asked) const {
    const Ranges r = load(shared->ranges + row);
    uint64_t seen = keys_between(r.last_begin, r.last_end, first);
    if (p.key_mask.shape[1]) {
      const int64_t origin = r.last_end - p.key_mask.shape[1];
      for (uint64_t left = asked & seen & keys_between(max(origin, 0), r.last_end, first); left;) {
        const int i = 63 - leading_zeros(left);
        left ^= uint64_t{1} << i;
        if (!load(p.key_mask.at<uint8_t>(first_query + row, first + i - origin))) seen ^= uint64_t{1} << i;
      }
    }
    return seen | keys_between(r.begin, r.end, first);
  }

  VK_DEVICE float finish(int row, Softmax softmax, bool writes) const {
    if (load(shared->ranges + row).is_bad()) softmax.total = kNan;
    return finish_row(softmax, p.sinks, p.lse, first_query + row, head, writes);
  }

  static constexpr bool kScattered = false;
  const Params& p;
  Shared* shared;
  const char *keys, *values;
  int head, first_query, rows, begin = INT32_MAX, end = 0;
};

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) hybrid_kernel(const Params p) {
  static_assert(Core::kRows <= 128 && Core::kRows <= Core::kThreads && Core::kSharedBytes % 16 == 0);
  if (Core::kSharedBytes >= kMostSharedBytes) return;  // never launched on such a card, where it would spill
  auto* const shared = reinterpret_cast<Run::Shared*>(shared_memory<char>() + Core::kSharedBytes);
  // The last runs go first, since under a causal mask they are the longest.
  for (int run = load(p.runs) - 1 - p.head_count.quotient(block_index()); run >= 0;
       run -= p.head_count.quotient(block_count())) {
    Core::attend(Run(p, run, p.head_count.remainder(block_index()), shared), p.heads);
    sync_block();
  }
}

void hybrid_attention(Context& context, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v,
                      Tensor key_ranges, Scale scale, Tensor sinks, Tensor key_mask) {
  const int64_t queries = q.shape[0], heads = q.shape[1];
  if (max(queries, k.shape[0]) >= kMaxKeys) fail("attention on a GPU takes fewer than ", kMaxKeys, " tokens");
  int* const runs = context.workspace<int>(queries + 2);
  if (!runs) return;
  const auto start_with = [&](auto core) {
    using Core = decltype(core);
    const Params p{in_bytes(out),
                   in_bytes(q),
                   in_bytes(k),
                   in_bytes(v),
                   lse,
                   key_ranges,
                   sinks,
                   key_mask,
                   heads_of(q, v, out, scale_or_default(scale, q.shape[2])),
                   Divisor(heads),
                   Divisor(heads / k.shape[1]),
                   Divisor(heads / v.shape[1]),
                   static_cast<int>(queries),
                   Core::kRows,
                   runs};
    launch(context, plan_kernel, 1, kPlanThreads, 64 * sizeof(int), p);
    // Only the GPU knows how many runs there are. Spare blocks leave at once, and too few take turns.
    const int64_t slots = min(queries, 2 * ceil_div(queries, Core::kRows) + 8);
    launch(context, hybrid_kernel<Core>, slots * heads, Core::kThreads,
           Core::kSharedBytes + sizeof(Run::Shared), p);
  };
  // DQ-DETR's cross-attention has a position beside the content of each query and key.
  if (q.shape[2] != 64 || v.shape[2] != 32 || !suits_tensor_cores(context, q, k, v))
    return dispatch_core<Run>(context, q, k, v, start_with);
  dispatch_narrow(q.dtype, [&](auto type) { start_with(TensorCore<decltype(type), 64, 4, 1, 64, 3, 32>{}); });
}

const Export exported("hybrid_attention", hybrid_attention);

}  // namespace
}  // namespace vk::cuda
