// What the CUDA kernels of paged attention share: reading a sequence's tables without trusting them.
#pragma once

#include "cuda/attention.h"
#include "cuda/divisor.h"

namespace vk::cuda::paged {

// A sequence with few queries is streamed in splits of its keys, and one with more goes through the tiled
// core. Both choices follow from the sequence alone, so that the batch does not change its result.
constexpr int kStreamedQueries = 16, kShortestSplit = 256, kMostSplits = 32;

struct Params {
  Tensor out, q, k, v;  // in bytes
  Tensor pages;         // block_table in bytes; the low word of a page that exists is all of it
  Tensor lse, block_table, lengths, starts, prefixes, sinks;
  Heads heads;
  Divisor page_size, head_count, key_group, value_group;
  int capacity;      // the most keys of a sequence
  int most_queries;  // of a streamed sequence
  int most_splits;
  float* partials;  // for each streamed query, head and split: its sum of values, peak and total
};

struct Sequence {
  // One whose queries lie outside q has none.
  VK_DEVICE Sequence(const Params& p, int index) : index(index) {
    const int64_t begin = p.starts.ndim ? load_integer(p.starts, index) : index;
    const int64_t end = p.starts.ndim ? load_integer(p.starts, index + 1) : index + 1;
    const int64_t length = load_integer(p.lengths, index),
                  given = p.prefixes.ndim ? load_integer(p.prefixes, index) : 0;
    const bool inside = 0 <= begin && begin <= end && end <= p.q.shape[0];
    is_bad = length < 0 || length > p.capacity || given < 0;
    first_query = inside ? begin : 0, queries = inside ? end - begin : 0;
    keys = is_bad ? 0 : length, prefix = max(0, min(given, keys));
  }

  // The query sees the keys below this.
  VK_DEVICE int seen_by(int query) const { return max(keys - queries + query + 1, prefix); }
  VK_DEVICE bool is_streamed() const { return queries <= kStreamedQueries; }
  VK_DEVICE int split_keys() const { return max(kShortestSplit, (keys / kMostSplits + 64) / 64 * 64); }

  VK_DEVICE float* partial(const Params& p, int query, int head, int split) const {
    const bool packed = p.q.shape[0] <= p.lengths.shape[0] * p.most_queries;
    const int64_t slot = packed ? first_query + query : int64_t{index} * p.most_queries + query;
    return p.partials +
           ((slot * p.head_count.value() + head) * p.most_splits + split) * (p.heads.value_dim + 2);
  }

  // Where in [begin, end) the first page that does not exist starts, or else `end`. A whole warp calls it.
  VK_DEVICE int readable_end(const Params& p, int begin, int end) const {
    int found = end;
    const int last = begin < end ? p.page_size.quotient(end - 1) : -1;
    for (int i = p.page_size.quotient(begin) + lane_index(); i <= last; i += 32) {
      const int64_t page = load_integer(p.block_table, index, i);
      if (page < 0 || page >= p.k.shape[0]) found = min(found, max(begin, i * p.page_size.value()));
    }
    return warp_reduce<Min>(found);
  }

  // The key must be below `readable_end`.
  VK_DEVICE const void* find(const Params& p, const Tensor& cache, int key, int head) const {
    const int place = p.page_size.take(key);
    const uint32_t page = load(reinterpret_cast<const uint32_t*>(row_at(p.pages, index, key)));
    return row_at(cache, page, place, head);
  }

  int index, first_query, queries, keys, prefix;
  bool is_bad;
};

}  // namespace vk::cuda::paged
