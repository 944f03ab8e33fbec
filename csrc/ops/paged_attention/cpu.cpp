#include "cpu/ranged_attention.h"
#include "ops/paged_attention/params.h"

namespace vk::VK_ISA {
namespace {

using Params = PagedAttentionParams;

constexpr int kStepKeys = 16;                  // keys that all heads work on before any moves on
constexpr int kRows = 4;                       // queries that share one load of a key or value
constexpr int kValueVectors = kRegisters / 8;  // of each query's sums, held in registers

// Lists one head's rows for `count` of a sequence's tokens.
template <class T>
void list_rows(const T** rows, const Params& p, const Tensor& cache, int64_t sequence, int64_t head,
               int64_t first, int64_t count) {
  const int64_t page_size = cache.shape[1];
  const int64_t* page = p.pages + p.sequences[sequence].first_page + first / page_size;
  for (int64_t j = 0, slot = first % page_size; j < count; ++j) {
    rows[j] = cache.at<T>(*page, slot, head);
    if (++slot == page_size) slot = 0, ++page;
  }
}

// What a split leaves for one head and query: the weighted sum of values, then its softmax's peak and total.
struct Partials {
  const int64_t width, stride;
  const cpu::Buffer buffer;

  explicit Partials(const Params& p)
      : width(round_up(p.out.shape[2], kLanes)), stride(width + kLanes), buffer(p.partial_count * stride) {}

  float* at(const Params& p, const PagedSequence& s, int64_t split, int64_t head, int64_t query = 0) const {
    return buffer.part() + (s.first_partial + (split * p.q.shape[1] + head) * s.queries + query) * stride;
  }
};

// Scores Rows queries against kStepKeys keys. Dim is the head size where it is a tuned one, else 0.
template <class T, int Dim, int Rows>
VK_INLINE void score_step(float* scores, const float* queries, const T* const* keys, int64_t offset,
                          int64_t dim, float scale, Lookahead& lookahead) {
  if (Dim) dim = Dim;
  const int64_t stride = round_up(words_in<T>(dim), kLanes);
  Vec products[Rows][kStepKeys];
  for (int j = 0; j < kStepKeys; ++j) {
    lookahead.step();
    const T* key = keys[j] + offset;
    Vec sums[Rows] = {};
    for (int64_t d = 0; d < dim; d += kLanes * Words<T>::kPack) {
      const Vec words = Words<T>::along(key + d, dim - d);
      VK_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r] = Words<T>::multiply_add(words, load(queries + r * stride + d / Words<T>::kPack), sums[r]);
    }
    for (int r = 0; r < Rows; ++r) products[r][j] = sums[r];
  }
  for (int r = 0; r < Rows; ++r)
    for (int j = 0; j < kStepKeys; j += kLanes)
      store(scores + r * kSplitKeys + j, sum_each(products[r] + j) * scale);
}

// Adds `count` weighted values to the sums of Rows queries.
template <class T, int Dim, int Rows>
VK_INLINE void sum_step(float* out, int64_t out_stride, const float* weights, const T* const* values,
                        int64_t offset, int64_t count, int64_t dim, Lookahead& lookahead) {
  if (Dim) dim = Dim;
  constexpr int kVectors = Dim ? min(Dim / kLanes, kValueVectors) : 1;
  for (int64_t d = 0; d < dim; d += kVectors * kLanes) {
    Vec sums[Rows][kVectors] = {};
    for (int64_t j = 0; j < count; ++j) {
      if (d == 0) lookahead.step();
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec value = load(values[j] + offset + d + v * kLanes, Dim ? kLanes : dim - d);
        VK_UNROLL
        for (int r = 0; r < Rows; ++r)
          sums[r][v] = fma(splat(weights[r * kSplitKeys + j]), value, sums[r][v]);
      }
    }
    VK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* to = out + r * out_stride + d + v * kLanes;
        store(to, load(to) + sums[r][v]);
      }
    }
  }
}

// One split of a sequence's keys, for all its queries and a group of heads. The KV cache is read once, in the
// order of memory. A row below is one head of one query, numbered head * queries + query.
template <class T>
class SplitStream {
 public:
  static int64_t workspace_floats(const Params& p) {
    return p.q.shape[1] * kStreamedQueries * (round_up(p.q.shape[2], kLanes) + kSplitKeys);
  }

  SplitStream(const Params& p, const KeySplit& split, int64_t first_head, int64_t heads)
      : p_(p),
        sequence_(p.sequences[split.sequence]),
        first_key_(split.first_key),
        count_(min(kSplitKeys, sequence_.keys - first_key_)),
        first_head_(first_head),
        heads_(heads) {
    list(keys_, p.k, split.sequence);
    list(values_, p.v, split.sequence);
  }

  void run(float* workspace, const Partials& partials) {
    const int64_t queries = sequence_.queries, rows = heads_ * queries;
    const int64_t dim = p_.q.shape[2], value_dim = p_.out.shape[2],
                  stride = round_up(words_in<T>(dim), kLanes);
    float *scores = workspace, *packed = scores + rows * kSplitKeys;
    float* sums = partials.at(p_, sequence_, first_key_ / kSplitKeys, first_head_);
    for (int64_t head = 0; head < heads_; ++head)
      for (int64_t i = 0; i < queries; ++i)
        pack_along(packed + (head * queries + i) * stride,
                   p_.q.at<T>(sequence_.first_query + i, first_head_ + head), dim);

    with_head_size(dim, [&](auto size) {
      sweep(p_.k, keys_, [&](auto count, int64_t row, int64_t key, int64_t offset, Lookahead& lookahead) {
        score_step<T, size, count>(scores + row * kSplitKeys + key, packed + row * stride, keys_ + key,
                                   offset, dim, p_.scale * kLog2E, lookahead);
      });
    });

    for (int64_t row = 0; row < rows; ++row) {
      const int64_t end = p_.ranges[sequence_.first_query + row % queries].end[0];
      const int64_t visible = max(0, min(end - first_key_, count_));
      float *weights = scores + row * kSplitKeys, *partial = sums + row * partials.stride;
      const Softmax softmax = exponentiate(weights, visible);
      for (int64_t j = round_up(visible, kLanes); j < count_; j += kLanes) store(weights + j, Vec{});
      for (int64_t d = 0; d < partials.width; d += kLanes) store(partial + d, Vec{});
      partial[partials.width] = softmax.peak[0];
      partial[partials.width + 1] = softmax.total[0];
    }

    with_head_size(value_dim, [&](auto size) {
      sweep(p_.v, values_, [&](auto count, int64_t row, int64_t key, int64_t offset, Lookahead& lookahead) {
        sum_step<T, size, count>(sums + row * partials.stride, partials.stride,
                                 scores + row * kSplitKeys + key, values_ + key, offset,
                                 min(kStepKeys, count_ - key), value_dim, lookahead);
      });
    });
  }

 private:
  int64_t heads_per_cached(const Tensor& cache) const { return p_.q.shape[1] / cache.shape[2]; }

  // Repeats of the last row fill the last step.
  void list(const T** rows, const Tensor& cache, int64_t sequence) {
    list_rows(rows, p_, cache, sequence, first_head_ / heads_per_cached(cache), first_key_, count_);
    for (int64_t j = count_; j < round_up(count_, kStepKeys); ++j) rows[j] = rows[count_ - 1];
  }

  // Calls step(Count<rows>, first row, first key, offset of the cached head, lookahead) over the split.
  template <class Step>
  VK_INLINE void sweep(const Tensor& cache, const T* const* listed, Step step) {
    const int64_t cached = heads_ / heads_per_cached(cache),
                  rows = heads_per_cached(cache) * sequence_.queries;
    const int64_t steps = cached * ceil_div(rows, kRows) * kStepKeys;
    Lookahead lookahead;
    for (int64_t key = 0; key < count_; key += kStepKeys) {
      if (key + kStepKeys < count_) {
        lookahead.aim(listed + key + kStepKeys, kStepKeys, cached * cache.shape[3], steps);
      } else if (listed == keys_) {
        lookahead.aim(values_, kStepKeys, heads_ / heads_per_cached(p_.v) * p_.v.shape[3], steps);
      }
      for (int64_t head = 0; head < cached; ++head)
        for (int64_t row = 0; row < rows; row += kRows)
          with_count<kRows>(rows - row, [&](auto count) {
            step(count, head * rows + row, key, head * cache.strides[2], lookahead);
          });
    }
  }

  const Params& p_;
  const PagedSequence& sequence_;
  const int64_t first_key_, count_, first_head_, heads_;
  const T *keys_[kSplitKeys], *values_[kSplitKeys];
};

// Joins the splits of one head and query, in the order of their keys.
template <class T>
void merge_splits(const Params& p, const Partials& partials, const PagedSequence& s, int64_t head,
                  int64_t query) {
  const int64_t splits = ceil_div(s.keys, kSplitKeys), dim = p.out.shape[2];
  Softmax softmax;
  for (int64_t i = 0; i < splits; ++i)
    softmax.peak = maximum(splat(partials.at(p, s, i, head, query)[partials.width]), softmax.peak);
  Vec sums[kMaxHeadSize / kLanes];
  for (int64_t d = 0; d < dim; d += kLanes) sums[d / kLanes] = Vec{};
  for (int64_t i = 0; i < splits; ++i) {
    const float* partial = partials.at(p, s, i, head, query);
    const Vec factor = exp2(partial[partials.width] - softmax.peak);
    softmax.total += factor * partial[partials.width + 1];
    for (int64_t d = 0; d < dim; d += kLanes)
      sums[d / kLanes] = fma(load(partial + d), factor, sums[d / kLanes]);
  }
  const Vec factor = softmax.close(p.sinks.data ? *p.sinks.at<float>(head) : -kInfinity);
  T* out = p.out.at<T>(s.first_query + query, head);
  for (int64_t d = 0; d < dim; d += kLanes)
    store(out + d, factor == 0.0f ? Vec{} : sums[d / kLanes] * factor, dim - d);
  *p.lse.at<float>(s.first_query + query, head) = softmax.log_sum_exp(0);
}

// Into how many groups the heads are cut when there are too few splits to keep the threads busy.
int64_t head_groups(const Params& p) {
  int64_t groups = 1;
  for (int64_t n = 2; n <= p.k.shape[2] && p.threads > 1 && groups * p.split_count < 3 * p.threads; ++n)
    if (p.k.shape[2] % n == 0 && p.v.shape[2] % n == 0) groups = n;
  return groups;
}

template <class T>
void stream(const Params& p) {
  const int64_t heads = p.q.shape[1], groups = head_groups(p), group = heads / groups;
  const Partials partials(p);
  const cpu::Buffer workspace(SplitStream<T>::workspace_floats(p), p.threads);
  parallel_for(p.threads, p.split_count * groups, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t item = begin; item < end; ++item)
      SplitStream<T>(p, p.splits[item / groups], item % groups * group, group)
          .run(workspace.part(thread), partials);
  });
  const int64_t items = p.sequence_count * heads, floats = p.partial_count * partials.stride / max(items, 1);
  parallel_for(p.threads, items, grain_for(floats), [&](int64_t begin, int64_t end, int) {
    for (int64_t item = begin; item < end; ++item) {
      const PagedSequence& sequence = p.sequences[item / heads];
      if (sequence.queries > kStreamedQueries) continue;
      for (int64_t i = 0; i < sequence.queries; ++i) merge_splits<T>(p, partials, sequence, item % heads, i);
    }
  });
}

}  // namespace

void paged_attention(const Params& p) {
  dispatch_float(p.q.dtype, [&](auto type) {
    using T = decltype(type);
    stream<T>(p);
    ranged_attention<T>(
        p, Tensor{},
        [&](int64_t sequence, int64_t head, int64_t first, int64_t count, const T** keys, const T** values) {
          list_rows(keys, p, p.k, sequence, head * p.k.shape[2] / p.q.shape[1], first, count);
          list_rows(values, p, p.v, sequence, head * p.v.shape[2] / p.q.shape[1], first, count);
        });
  });
}

}  // namespace vk::VK_ISA
