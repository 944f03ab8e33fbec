// Attention of packed queries under key ranges: tiles outside the ranges are skipped, and only those on a
// boundary are masked.
#pragma once

#include "core/key_ranges.h"
#include "cpu/attention.h"
#include "cpu/parallel.h"
#include "cpu/runtime.h"

namespace vk::VK_ISA {

// The ranges of one strip of queries, lane by lane and in summary.
class StripMask {
 public:
  void load(const KeyRanges* ranges, int64_t count) {
    count_ = count;
    for (int r = 0; r < 2; ++r) {
      some_[r] = {INT32_MAX, 0};
      all_[r] = {0, INT32_MAX};
      for (int i = 0; i < kStrip; ++i) {
        const int32_t begin = begin_[r][i] = ranges[min(i, count - 1)].begin[r];
        const int32_t end = end_[r][i] = ranges[min(i, count - 1)].end[r];
        if (begin < end) some_[r] = {min(some_[r].begin, begin), max(some_[r].end, end)};
        all_[r] = {max(all_[r].begin, begin), min(all_[r].end, end)};
      }
    }
  }

  // The first key from `from` on that some query may see, or INT32_MAX.
  int64_t next_key(int64_t from) const {
    int64_t next = INT32_MAX;
    for (const Span& span : some_)
      if (from < span.end) next = min(next, max(span.begin, from));
    return next;
  }

  // How many of the tile's leading keys hold all that the strip sees of it.
  int64_t reach(int64_t tile) const {
    int64_t keys = 0;
    for (const Span& span : some_)
      if (span.begin < tile + kTileKeys) keys = max(keys, min(span.end - tile, kTileKeys));
    return keys;
  }

  // Whether every query sees all these keys, given that the last `masked` of its second range may be hidden.
  bool sees_all(int64_t begin, int64_t end, int64_t masked) const {
    return (all_[0].begin <= begin && end <= all_[0].end) ||
           (all_[1].begin <= begin && end <= all_[1].end - masked);
  }

  // `stride` is between the scores of neighbouring keys.
  void hide_outside(float* scores, int64_t tile, int64_t keys, int64_t stride = kStrip) const {
    for (int64_t i = 0; i < count_; i += kLanes) {
      const Ints begin0 = load_raw<Ints>(begin_[0] + i), end0 = load_raw<Ints>(end_[0] + i);
      const Ints begin1 = load_raw<Ints>(begin_[1] + i), end1 = load_raw<Ints>(end_[1] + i);
      Ints key = Ints{} + static_cast<int32_t>(tile);
      for (float* at = scores + i; at < scores + keys * stride; at += stride, key += 1) {
        // A difference is negative, and so sets the sign bit, where the key is outside that bound.
        const Ints outside = ((key - begin0) | (end0 - 1 - key)) & ((key - begin1) | (end1 - 1 - key));
        store(at, outside < 0 ? splat(-kInfinity) : VK_ISA::load(at));
      }
    }
  }

  // The columns of key_mask are the last keys of each query's second range.
  void hide_masked(float* scores, int64_t tile, int64_t keys, const Tensor& key_mask, int64_t first,
                   int64_t stride = kStrip) const {
    for (int64_t i = 0; i < count_; ++i) {
      const int64_t origin = end_[1][i] - key_mask.shape[1], end = min(end_[1][i], tile + keys);
      for (int64_t key = max(max(origin, begin_[1][i]), tile); key < end; ++key)
        if (!*key_mask.at<uint8_t>(first + i, key - origin)) scores[(key - tile) * stride + i] = -kInfinity;
    }
  }

 private:
  struct Span {
    int64_t begin, end;
  };

  int32_t begin_[2][kStrip], end_[2][kStrip];
  Span some_[2], all_[2];  // for each range, the hull and the intersection over the queries
  int64_t count_;
};

struct KeyTile {
  int64_t first, count;
};

// The first tile from key `from` on that any strip sees, counted from `origin`. Its count is 0 if there is
// none.
inline KeyTile next_tile(const StripMask* masks, int64_t strips, int64_t origin, int64_t from) {
  int64_t key = INT32_MAX;
  for (int64_t s = 0; s < strips; ++s) key = min(key, masks[s].next_key(from));
  KeyTile tile{key - (key - origin) % kTileKeys, 0};
  for (int64_t s = 0; key != INT32_MAX && s < strips; ++s)
    tile.count = max(tile.count, masks[s].reach(tile.first));
  return tile;
}

// Params has threads, q, out, lse, sinks, scale, and ranges for every query.
// find_keys(sequence, head, first, count, keys, values) lists the rows of `count` keys from `first` on.
template <class T, class Params, class FindKeys>
void attend_block(AttentionBlock<T>& block, const Params& p, const Tensor& key_mask, const QueryRun& queries,
                  int64_t head, FindKeys find_keys) {
  const Tensor &q = p.q, &out = p.out, &lse = p.lse, &sinks = p.sinks;
  T* rows[kBlockQueries];
  for (int64_t i = 0; i < queries.count; ++i) rows[i] = q.at<T>(queries.first + i, head);
  block.load_queries(rows, queries.count);
  const int64_t strips = block.strips();
  StripMask masks[kBlockQueries / kStrip];
  for (int64_t s = 0; s < strips; ++s)
    masks[s].load(p.ranges + queries.first + s * kStrip, min(kStrip, queries.count - s * kStrip));

  // Lists the next tile that any query sees, keys first and then values.
  const T* listed[2 * kTileKeys];
  KeyTile next{};
  const auto list_from = [&](int64_t from) {
    next = next_tile(masks, strips, queries.origin, from);
    if (next.count) find_keys(queries.sequence, head, next.first, next.count, listed, listed + next.count);
  };

  for (list_from(queries.origin); next.count;) {
    const int64_t tile = next.first, count = next.count;
    block.load_keys(listed, listed + count, count);
    list_from(tile + kTileKeys);
    block.lookahead.aim(listed, 2 * next.count, min(q.shape[2], out.shape[2]), block.products());
    for (int64_t s = 0; s < strips; ++s) {
      const StripMask& mask = masks[s];
      if (mask.sees_all(tile, tile + count, key_mask.shape[1])) {
        block.attend(s);
      } else if (const int64_t keys = mask.reach(tile)) {
        block.attend(s, keys, [&](float* scores) {
          mask.hide_outside(scores, tile, keys);
          if (key_mask.data) mask.hide_masked(scores, tile, keys, key_mask, queries.first + s * kStrip);
        });
      }
    }
  }

  for (int64_t i = 0; i < queries.count; ++i) rows[i] = out.at<T>(queries.first + i, head);
  block.store_outputs(rows, sinks.data ? *sinks.at<float>(head) : -kInfinity,
                      lse.at<float>(queries.first, head), lse.strides[0]);
}

// Attends every head of p.runs[0 .. p.run_count).
template <class T, class Params, class FindKeys>
void ranged_attention(const Params& p, const Tensor& key_mask, FindKeys find_keys) {
  if (!p.run_count) return;
  const int64_t heads = p.q.shape[1], dim = p.q.shape[2], value_dim = p.out.shape[2];
  const cpu::Buffer workspace(AttentionBlock<T>::workspace_floats(dim, value_dim), p.threads);
  // Many threads share a run by strips, each of which then copies the keys for itself.
  int64_t height = kBlockQueries;
  while (height > kStrip && heads * p.run_count * ceil_div(kBlockQueries, height) < 2 * p.threads)
    height = round_up(height / 3, kStrip);
  const int64_t cuts = ceil_div(kBlockQueries, height), pieces = p.run_count * cuts;
  // Runs of one head follow each other, so that its keys stay in the cache.
  parallel_for(p.threads, heads * pieces, 1, [&](int64_t begin, int64_t end, int thread) {
    AttentionBlock<T> block(workspace.part(thread), dim, value_dim, p.scale);
    for (int64_t item = begin; item < end; ++item) {
      QueryRun run = p.runs[item % pieces / cuts];
      run.first += item % cuts * height, run.count = min(height, run.count - item % cuts * height);
      if (run.count > 0) attend_block(block, p, key_mask, run, item / pieces, find_keys);
    }
  });
}

}  // namespace vk::VK_ISA
