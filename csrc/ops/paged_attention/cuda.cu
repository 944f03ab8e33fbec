#include <numeric>

#include "ops/paged_attention/streamed.h"

namespace vk::cuda::paged {
namespace {

// The runs of sequence s are numbered from s + its first query / most_rows, so a search can find it.
VK_DEVICE int sequence_of(const Params& p, int run, int most_rows) {
  int low = 0;
  for (int high = p.lengths.shape[0]; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (load_integer(p.starts, middle) / most_rows <= run - middle ? low : high) = middle;
  }
  return low;
}

// One head of a run of a long sequence's queries.
struct Run {
  VK_DEVICE Run(const Params& p, int run, int head, int most_rows)
      : p(p), sequence(p, sequence_of(p, run, most_rows)), head(head) {
    const int64_t first = int64_t{run - sequence.index - sequence.first_query / most_rows} * most_rows;
    if (sequence.is_streamed() || first < 0 || first >= sequence.queries) return;
    first_row = first, rows = min(most_rows, sequence.queries - first_row);
    end = sequence.readable_end(p, 0, sequence.seen_by(first_row + rows - 1));
  }

  VK_DEVICE const void* query(int row) const {
    return row_at(p.q, sequence.first_query + first_row + row, head);
  }
  VK_DEVICE void* output(int row) const {
    return row_at(p.out, sequence.first_query + first_row + row, head);
  }
  VK_DEVICE const void* key(int i) const {
    return sequence.find(p, p.k, min(i, end - 1), p.key_group.quotient(head));
  }
  VK_DEVICE const void* value(int i) const {
    return sequence.find(p, p.v, min(i, end - 1), p.value_group.quotient(head));
  }
  VK_DEVICE int next(int first, int) const { return first; }
  VK_DEVICE bool sees_all(int first, int count) const {
    return first + count <= min(end, sequence.seen_by(first_row));
  }
  VK_DEVICE uint64_t visible(int row, int first, uint64_t) const {
    return keys_between(0, min(end, sequence.seen_by(first_row + row)), first);
  }

  VK_DEVICE float finish(int row, Softmax softmax, bool writes) const {
    if (sequence.is_bad || end < sequence.seen_by(first_row + row)) softmax.total = kNan;
    return finish_row(softmax, p.sinks, p.lse, sequence.first_query + first_row + row, head, writes);
  }

  static constexpr bool kScattered = true;
  static constexpr int begin = 0;
  const Params& p;
  const Sequence sequence;
  int head, first_row = 0, rows = 0, end = 0;
};

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) prefill_kernel(const Params p) {
  // The last runs go first, since they see the most keys.
  const int block = block_count() - 1 - block_index();
  const Run run(p, p.head_count.quotient(block), p.head_count.remainder(block), Core::kRows);
  if (run.rows) Core::attend(run, p.heads);
}

void stream(const Context& context, const Params& p, bool tuned) {
  const int key_group = p.key_group.value(), value_group = p.value_group.value();
  const int part_heads = std::gcd(key_group, value_group),
            sharers = key_group / part_heads * (value_group / part_heads);
  const int parts = tuned && (sharers == 2 || sharers == 4) ? sharers : 1;
  const int groups = p.head_count.value() / (parts * part_heads);
  const int64_t blocks = p.lengths.shape[0] * p.most_splits * groups;
  const SplitParams params{p, {Divisor(part_heads), Divisor(groups), Divisor(p.most_splits), parts}};
  if (!tuned)
    return launch(context, plain_split_kernel, blocks, kPlainThreads, PlainCore<1>::kSharedBytes, params);
  dispatch_tuned(p.heads.dtype, p.heads.key_dim, [&](auto type, auto size) {
    using Layout = Stages<decltype(size)::value>;
    launch(context, split_kernel<decltype(type), decltype(size)::value>, blocks, Layout::kThreads,
           Layout::shared_bytes(context.card, parts), params);
  });
}

void paged_attention(Context& context, Tensor out, Tensor lse, Tensor q, Tensor k, Tensor v,
                     Tensor block_table, Tensor lengths, Tensor starts, Tensor prefixes, Scale scale,
                     Tensor sinks) {
  const int64_t queries = q.shape[0], heads = q.shape[1], sequences = lengths.shape[0];
  if (max(queries, k.shape[0]) >= kMaxKeys)
    fail("attention on a GPU takes fewer than ", kMaxKeys, " queries and pages");
  const int capacity = min(block_table.shape[1] * k.shape[1], kMaxKeys - 1);
  const int most_queries = starts.ndim ? min(queries, kStreamedQueries) : 1;
  const int most_splits = min(ceil_div(capacity, kShortestSplit), kMostSplits);
  float* const partials = context.workspace<float>(min(queries, sequences * most_queries) * heads *
                                                   most_splits * (v.shape[3] + 2));
  if (!partials) return;
  const Params p{in_bytes(out),
                 in_bytes(q),
                 in_bytes(k),
                 in_bytes(v),
                 in_bytes(block_table),
                 lse,
                 block_table,
                 lengths,
                 starts,
                 prefixes,
                 sinks,
                 heads_of(q, v, out, scale_or_default(scale, q.shape[2])),
                 Divisor(k.shape[1]),
                 Divisor(heads),
                 Divisor(heads / k.shape[2]),
                 Divisor(heads / v.shape[2]),
                 capacity,
                 most_queries,
                 most_splits,
                 partials};

  if (starts.ndim && sequences && queries > kStreamedQueries) {
    dispatch_core<Run>(context, q, k, v, [&](auto core) {
      using Core = decltype(core);
      launch(context, prefill_kernel<Core>, (queries / Core::kRows + sequences) * heads, Core::kThreads,
             Core::kSharedBytes, p);
    });
  }
  stream(context, p, is_tuned_for(context, q, k, v));
  launch(context, merge_kernel, max(sequences, 1) * heads, kMergeThreads, kMergeThreads / 32 * sizeof(int),
         p);
}

const Export exported("paged_attention", paged_attention);

}  // namespace
}  // namespace vk::cuda::paged
