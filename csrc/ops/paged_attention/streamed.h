// Decoding on a GPU. A block takes one split of a sequence's keys, for all the queries and query heads that
// read the same rows of the KV cache. The splits are then merged in order.
#pragma once

#include "ops/paged_attention/sequence.h"

namespace vk::cuda::paged {

// Grouped-query attention. A part is the query heads that share both their key head and their value head.
// Where keys and values have different head counts, a block takes the 2 or 4 parts that share one of them.
struct Sharing {
  Divisor part_heads, groups, splits;
  int parts;
};

// Up to 16 rows of a part, numbered by query and then by head, against one split.
struct Split {
  VK_DEVICE Split(const Params& p, const Sharing& sharing)
      : p(p),
        part_heads(sharing.part_heads),
        sequence(p, sharing.splits.quotient(sharing.groups.quotient(block_index()))) {
    first_head = sharing.groups.remainder(block_index()) * sharing.parts * part_heads.value();
    split = sharing.splits.remainder(sharing.groups.quotient(block_index()));
    begin = min(int64_t{split} * sequence.split_keys(), sequence.keys);
    wanted_end = begin + min(sequence.split_keys(), sequence.keys - begin);
    all_rows = sequence.is_streamed() && begin < wanted_end ? sequence.queries * part_heads.value() : 0;
    end = all_rows ? sequence.readable_end(p, begin, wanted_end) : begin;
  }

  // Calls body for each 16 rows.
  template <class Body>
  VK_DEVICE void for_each_batch(Body body) {
    for (first_row = 0; first_row < all_rows; first_row += 16) {
      if (first_row) sync_block();
      rows = min(16, all_rows - first_row);
      body();
    }
  }

  VK_DEVICE int query_of(int row) const { return part_heads.quotient(first_row + row); }
  VK_DEVICE int head_of(int row, int part) const {
    return first_head + part * part_heads.value() + part_heads.remainder(first_row + row);
  }

  VK_DEVICE const void* query(int row, int part = 0) const {
    return row_at(p.q, sequence.first_query + query_of(row), head_of(row, part));
  }
  VK_DEVICE float* output(int row, int part = 0) const {
    return sequence.partial(p, query_of(row), head_of(row, part), split);
  }
  VK_DEVICE const void* key(int i, int part = 0) const {
    return sequence.find(p, p.k, i, p.key_group.quotient(first_head) + part);
  }
  VK_DEVICE const void* value(int i, int part = 0) const {
    return sequence.find(p, p.v, i, p.value_group.quotient(first_head) + part);
  }
  VK_DEVICE int next(int first, int) const { return first; }
  VK_DEVICE bool sees_all(int first, int count) const {
    return first + count <= min(end, sequence.seen_by(0));
  }
  VK_DEVICE uint64_t visible(int row, int first, uint64_t) const {
    return keys_between(0, min(end, sequence.seen_by(query_of(row))), first);
  }

  VK_DEVICE float finish(int row, Softmax softmax, bool writes, int part = 0) const {
    if (writes) {
      const bool reads_bad_page = end < min(wanted_end, sequence.seen_by(query_of(row)));
      store(output(row, part) + p.heads.value_dim, softmax.peak);
      store(output(row, part) + p.heads.value_dim + 1, reads_bad_page ? kNan : softmax.total);
    }
    return 1;
  }

  const Params& p;
  const Divisor& part_heads;
  const Sequence sequence;
  int first_head, split, begin, end, wanted_end, all_rows, first_row, rows;
};

struct SplitParams {
  Params op;
  Sharing sharing;
};

static VK_KERNEL(kPlainThreads, 2) plain_split_kernel(const SplitParams p) {
  Split split(p.op, p.sharing);
  Heads heads = p.op.heads;
  heads.out_dtype = DType::float32;
  split.for_each_batch([&] { PlainCore<1>::attend(split, heads); });
}

// Each of four warps takes 16 keys of one part from every stage, which holds 64 rows of each cache.
template <int kDim>
struct Stages {
  static constexpr int kThreads = 128, kCount = kDim == 128 ? 2 : 4;
  static constexpr int kPitch = kDim + 8;  // floats in a row of a warp's results, with its softmax at the end

  static int shared_bytes(const Card& card, int parts) {
    const int rows = 128 * buffers_used(kCount, card.has_async_copies()) + 16 * parts;
    return max(rows * Tile<kDim>::kRowBytes, 64 * kPitch * int{sizeof(float)});
  }
};

template <class T, int kDim>
VK_KERNEL(Stages<kDim>::kThreads, 3) split_kernel(const SplitParams p) {
  using Layout = Stages<kDim>;
  Split split(p.op, p.sharing);
  const int parts = p.sharing.parts, shift = parts == 1 ? 6 : parts == 2 ? 5 : 4, stage_keys = 1 << shift;
  const int key_heads = p.op.key_group.value() < p.op.value_group.value() ? parts : 1,
            value_heads = key_heads == 1 ? parts : 1;
  const int part = 16 * warp_index() >> shift, mine = 16 * warp_index() & (stage_keys - 1);
  const Tile<kDim> stages{shared_memory<Chunk>()},
      q = stages.from(128 * buffers_used(Layout::kCount, has_async_copies()));

  split.for_each_batch([&] {
    const int found_row = lane_index() % 16;
    if (warp_index() < parts)
      q.from(16 * warp_index()).fetch_found({split.query(found_row, warp_index()), found_row < split.rows});
    WarpAttention<T, kDim, 1, 16> warp;
    // The first part's warps fetch what all parts share.
    const auto fetch = [&](int step, int buffer) {
      const int key = split.begin + (step << shift) + mine + found_row, found = min(key, split.end - 1);
      const Tile<kDim> keys = stages.from(128 * buffer + 16 * warp_index());
      if (part < key_heads) keys.fetch_found({split.key(found, part), key < split.end});
      if (part < value_heads) keys.from(64).fetch_found({split.value(found, part), key < split.end});
    };
    pipeline<Layout::kCount>(
        (split.end - split.begin + stage_keys - 1) >> shift, fetch, [&](int step, int buffer) {
          const int first = split.begin + (step << shift) + mine;
          if (first >= split.end) return;
          warp.weigh(
              q.from(16 * part), stages.from(128 * buffer + (key_heads == 1 ? mine : 16 * warp_index())),
              p.op.heads.scale, !split.sees_all(first, 16),
              [&](int row, uint64_t asked) { return split.visible(min(row, split.rows - 1), first, asked); });
          warp.add_values(stages.from(128 * buffer + 64 + (value_heads == 1 ? mine : 16 * warp_index())));
        });

    // The warps of a part merge their results where the stages were.
    warp.gather();
    sync_block();
    const auto result = [&](int warp, int row) {
      return shared_memory<float>() + (16 * warp + row) * Layout::kPitch;
    };
    VK_UNROLLED (int r = 0; r < 2; ++r) {
      if (8 * r + fragment_row() >= split.rows) break;
      float* const row = result(warp_index(), 8 * r + fragment_row());
      VK_UNROLLED (int n = 0; n < kDim / 8; ++n) {
        store_floats<2>(row + 8 * n + fragment_column(), {warp.out[0][n][2 * r], warp.out[0][n][2 * r + 1]});
      }
      if (fragment_column() == 0) store(reinterpret_cast<Softmax*>(row + kDim), warp.rows[r]);
    }
    sync_block();
    const int warps = stage_keys / 16, column = thread_index() % kDim;
    for (int i = thread_index() / kDim; i < 16 * parts; i += Layout::kThreads / kDim) {
      const int row = i % 16, owner = i / 16;
      if (row >= split.rows) continue;
      Softmax merged;
      float sum = 0;
      for (int w = owner * warps; w < (owner + 1) * warps; ++w) {
        const Softmax own = load(reinterpret_cast<Softmax*>(result(w, row) + kDim));
        sum *= merged.raise(own.peak);
        const float weight = fast_exp2(own.peak - merged.peak);
        merged.total = fmaf(weight, own.total, merged.total);
        sum = fmaf(weight, load(result(w, row) + column), sum);
      }
      store(split.output(row, owner) + column, sum);
      split.finish(row, merged, column == 0, owner);
    }
  });
}

constexpr int kMergeThreads = 128;

// Whether cu_seqlens_q rises from 0 to the number of queries. The whole block calls it.
VK_DEVICE bool starts_are_good(const Params& p) {
  const int count = p.lengths.shape[0];
  int bad = load_integer(p.starts, 0) != 0 || load_integer(p.starts, count) != p.q.shape[0];
  for (int i = thread_index(); i < count; i += kMergeThreads)
    bad |= load_integer(p.starts, i) > load_integer(p.starts, i + 1);
  return !block_reduce<Max, kMergeThreads>(bad, shared_memory<int>());
}

// A block for each sequence and head, and a warp for each query. It runs last, so it also answers a bad
// cu_seqlens_q, which leaves no query its own.
static VK_KERNEL(kMergeThreads, 4) merge_kernel(const Params p) {
  const int head = p.head_count.remainder(block_index()), index = p.head_count.quotient(block_index());
  const int dim = p.heads.value_dim;
  if (p.starts.ndim && !starts_are_good(p)) {
    for (int64_t query = index; query < p.q.shape[0]; query += p.head_count.quotient(block_count())) {
      for (int i = thread_index(); i < dim; i += kMergeThreads)
        store_float(p.out.at<char>(query, head), p.heads.dtype, i, kNan);
      if (thread_index() == 0) store(p.lse.at<float>(query, head), kNan);
    }
    return;
  }
  const Sequence sequence(p, index);
  if (!sequence.is_streamed()) return;
  const int splits = sequence.keys ? (sequence.keys - 1) / sequence.split_keys() + 1 : 0;
  for (int query = warp_index(); query < sequence.queries; query += kMergeThreads / 32) {
    const float* const first = sequence.partial(p, query, head, 0);
    Softmax own;  // of this lane's split
    if (lane_index() < splits)
      own = {load(first + lane_index() * (dim + 2) + dim), load(first + lane_index() * (dim + 2) + dim + 1)};
    const float weight = own.raise(warp_reduce<Max>(own.peak));
    own.total = sequence.is_bad ? kNan : warp_reduce<Sum>(own.total);
    float sums[8] = {};
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const float factor = shuffle(weight, split);
      VK_UNROLLED (int i = 0; i < 8; ++i) {
        const int column = lane_index() + 32 * i;
        if (column < dim) sums[i] = fmaf(factor, load(first + split * (dim + 2) + column), sums[i]);
      }
    }
    const float factor =
        finish_row(own, p.sinks, p.lse, sequence.first_query + query, head, lane_index() == 0);
    VK_UNROLLED (int i = 0; i < 8; ++i) {
      const int column = lane_index() + 32 * i;
      if (column < dim)
        store_float(p.out.at<char>(sequence.first_query + query, head), p.heads.dtype, column,
                    sums[i] * factor);
    }
  }
}

}  // namespace vk::cuda::paged
