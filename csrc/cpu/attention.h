// The attention core of the window, hybrid and paged kernels: a block of one head's queries against tiles of
// keys, with an online softmax.
//
// Each query has a vector lane, so the softmax needs no reduction across lanes and a query's result does not
// depend on its neighbours. Queries are transposed on the way in and out; keys and values are only copied,
// from lists of row addresses, and making those lists is all that the three kernels do differently.
#pragma once

#include "core/key_ranges.h"
#include "cpu/matrix.h"
#include "cpu/prefetch.h"
#include "cpu/softmax.h"

namespace vk::VK_ISA {

constexpr int kStrip = kTileVectors * kLanes;  // queries in one register tile
constexpr int kTileKeys = 144;                 // a 12 x 12 window is one tile

template <class T>
class AttentionBlock {
 public:
  Lookahead lookahead;  // stepped once per tile matmul

  static int64_t workspace_floats(int64_t dim, int64_t value_dim) {
    return (kBlockQueries + kTileKeys) * (key_stride(dim) + value_stride(value_dim)) + kTileKeys * kStrip;
  }

  AttentionBlock(float* workspace, int64_t dim, int64_t value_dim, float scale)
      : dim_(dim),
        value_dim_(value_dim),
        key_stride_(key_stride(dim)),
        value_stride_(value_stride(value_dim)),
        scale_(scale * kLog2E),
        queries_(workspace),
        outputs_(queries_ + kBlockQueries * key_stride_),
        keys_(outputs_ + kBlockQueries * value_stride_),
        values_(keys_ + kTileKeys * key_stride_),
        scores_(values_ + kTileKeys * value_stride_) {}

  int64_t strips() const { return ceil_div(query_count_, kStrip); }

  // The tile matmuls that attending to a whole tile of keys takes.
  int64_t products() const { return strips() * ceil_div(key_count_ + value_dim_, kRows); }

  // Starts over with 1 to kBlockQueries queries.
  void load_queries(const T* const* rows, int64_t count) {
    query_count_ = count;
    for (int64_t first = 0; first < count; first += kLanes) {
      softmax_[first / kLanes] = Softmax{};
      float* to = lanes_of(queries_, first, key_stride_);
      for (int64_t d = 0; d < dim_; d += kLanes * kPack, to += kLanes * kStrip) {
        Vec tile[kLanes];
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i)
          tile[i] = Words<T>::along(rows[min(first + i, count - 1)] + d, dim_ - d);
        transpose(tile);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) store(to + i * kStrip, tile[i]);
      }
      float* sums = lanes_of(outputs_, first, value_stride_);
      for (int64_t d = 0; d < round_up(value_dim_, kSumRows); ++d) store(sums + d * kStrip, Vec{});
    }
  }

  // Copies the next tile, of 1 to kTileKeys keys.
  void load_keys(const T* const* keys, const T* const* values, int64_t count) {
    key_count_ = count;
    // Repeats of the last key fill the register tile and leave the largest score as it is.
    for (int64_t j = 0; j < round_up(count, kRows); ++j)
      pack_along(keys_ + j * key_stride_, keys[min(j, count - 1)], dim_);
    if constexpr (kMatrices) return transpose_values(values);
    pack_across<T>(values_, value_stride_, [=](int64_t j) { return values[j]; }, count, value_dim_);
  }

  // Every query of the strip sees the whole tile.
  void attend(int64_t strip) {
    with_count<kTileVectors>(vectors_in(strip), [&](auto vectors) {
      Vec tops[vectors];
      score<vectors>(strip, key_count_, tops);
      accumulate<vectors>(strip, key_count_, tops);
    });
  }

  // The strip sees the tile's first `count` keys, after edit(scores), which hides one by making it -inf.
  // scores[key * kStrip + query] counts from the start of the tile and of the strip.
  template <class Edit>
  void attend(int64_t strip, int64_t count, Edit edit) {
    with_count<kTileVectors>(vectors_in(strip), [&](auto vectors) {
      Vec tops[vectors];
      score<vectors>(strip, count, tops);
      edit(scores_);
      for (Vec& top : tops) top = splat(kLowest);
      for (int64_t j = 0; j < count; ++j)
        for (int v = 0; v < vectors; ++v) tops[v] = maximum(load(scores_ + j * kStrip + v * kLanes), tops[v]);
      accumulate<vectors>(strip, count, tops);
    });
  }

  // Writes each query's output row and, unless lse is null, its log-sum-exp.
  void store_outputs(T* const* rows, float sink = -kInfinity, float* lse = nullptr, int64_t lse_stride = 0) {
    for (int64_t first = 0; first < query_count_; first += kLanes) {
      Softmax& softmax = softmax_[first / kLanes];
      const Vec factor = softmax.close(sink);
      const int64_t count = min(kLanes, query_count_ - first);
      const float* sums = lanes_of(outputs_, first, value_stride_);
      for (int64_t d = 0; d < value_dim_; d += kLanes) {
        Vec tile[kLanes];
        // A query that saw nothing gives zeros, even beside one that saw a NaN.
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i)
          tile[i] = factor == 0.0f ? Vec{} : load(sums + (d + i) * kStrip) * factor;
        transpose(tile);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i)
          if (i < count) store(rows[first + i] + d, tile[i], value_dim_ - d);
      }
      for (int i = 0; lse && i < count; ++i) lse[(first + i) * lse_stride] = softmax.log_sum_exp(i);
    }
  }

 private:
  static constexpr int kPack = Words<T>::kPack;
  static constexpr bool kMatrices = kOnMatrixUnit<Words<T>>;
  static constexpr int kRows = kProductRows<T>, kSumRows = max(kLanes, kRows);
  static constexpr int kKeyWords = round_up(words_in<T>(kTileKeys), kLanes);

  static int64_t key_stride(int64_t dim) { return round_up(words_in<T>(dim), kLanes); }
  // Matmuls walk down the columns of the values; an odd number of cache lines spreads them over the cache.
  static int64_t value_stride(int64_t dim) { return (ceil_div(dim, 16) | 1) * 16; }

  // Transposed rows are stored as [strip][word][query in the strip].
  static float* lanes_of(float* rows, int64_t query, int64_t words) {
    return rows + query / kStrip * kStrip * words + query % kStrip;
  }

  int64_t vectors_in(int64_t strip) const { return ceil_div(query_count_ - strip * kStrip, kLanes); }

  // The matrix unit takes them as [channel][word].
  void transpose_values(const T* const* values) {
    for (int64_t d = 0; d < value_dim_; d += kLanes) {
      for (int64_t word = 0; word * kPack < key_count_; word += kLanes) {
        Vec tile[kLanes];
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const int64_t j = (word + i) * kPack;
          const T* const second = j + 1 < key_count_ ? values[j + 1] : nullptr;
          tile[i] = j < key_count_ ? Words<T>::across(values[j], second, d, value_dim_ - d) : Vec{};
        }
        transpose(tile);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) store(values_ + (d + i) * kKeyWords + word, tile[i]);
      }
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void score(int64_t strip, int64_t count, Vec* tops) {
    const float* queries = lanes_of(queries_, strip * kStrip, key_stride_);
    const int64_t stride = key_stride_, depth = words_in<T>(dim_);
    for (int v = 0; v < Vectors; ++v) tops[v] = splat(kLowest);
    for (int64_t j = 0; j < count; j += kRows) {
      lookahead.step();
      float* scores = scores_ + j * kStrip;
      const Vec scale = splat(scale_);
      Vec top[Vectors];
      row_product<T, Vectors>(keys_ + j * stride, stride, queries, kStrip, depth, [&](int r, int v, Vec sum) {
        const Vec logit = sum * scale;
        store(scores + r * kStrip + v * kLanes, logit);
        top[v] = r ? maximum(logit, top[v]) : logit;
      });
      for (int v = 0; v < Vectors; ++v) tops[v] = maximum(top[v], tops[v]);
    }
  }

  template <int Vectors>
  __attribute__((noinline)) void accumulate(int64_t strip, int64_t count, const Vec* tops) {
    Softmax* softmax = softmax_ + strip * kTileVectors;
    float* const scores = scores_;
    Vec factors[Vectors], peaks[Vectors], totals[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) factors[v] = softmax[v].raise(tops[v]), peaks[v] = softmax[v].peak;

    // Scores become words of weights in place, two keys at a time.
    for (int v = 0; v < Vectors && count % 2; ++v)
      store(scores + count * kStrip + v * kLanes, splat(-kInfinity));
    for (int64_t j = 0; j < count; j += 2) {
      VK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const float* from = scores + j * kStrip + v * kLanes;
        const Vec first = exp2<kPack == 2>(load(from) - peaks[v]);
        const Vec second = exp2<kPack == 2>(load(from + kStrip) - peaks[v]);
        totals[v] += first + second;
        float* to = scores + j / kPack * kStrip + v * kLanes;
        store(to, Words<T>::across(first, second));
        if (kPack == 1) store(to + kStrip, second);
      }
    }
    for (int v = 0; v < Vectors; ++v) softmax[v].total += totals[v];

    const int64_t words = words_in<T>(count);
    if (kMatrices)
      memset(scores + words * kStrip, 0, (round_up(words, kLanes) - words) * kStrip * sizeof(float));
    float* sums = lanes_of(outputs_, strip * kStrip, value_stride_);
    for (int64_t d = 0; d < value_dim_; d += kRows, sums += kRows * kStrip) {
      lookahead.step();
      const auto add = [&](int r, int v, Vec sum) {
        float* to = sums + r * kStrip + v * kLanes;
        store(to, fma(load(to), factors[v], sum));
      };
      if constexpr (kMatrices) {
        row_product<T, Vectors>(values_ + d * kKeyWords, kKeyWords, scores, kStrip, words, add);
      } else {
        tile_product<T, Vectors>(values_ + d, 1, value_stride_, scores, kStrip, words, add);
      }
    }
  }

  const MatrixUnit<Words<T>> unit_;
  const int64_t dim_, value_dim_, key_stride_, value_stride_;
  const float scale_;
  float *const queries_, *const outputs_, *const keys_, *const values_, *const scores_;
  int64_t query_count_ = 0, key_count_ = 0;
  Softmax softmax_[kBlockQueries / kLanes];
};

}  // namespace vk::VK_ISA
