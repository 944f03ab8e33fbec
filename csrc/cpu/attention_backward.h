// The gradient of attention for a block of one head's queries, in float32.
//
// The block keeps the weights of all its keys, so it needs nothing from the forward pass, and takes five
// matmuls: QKᵀ and dO Vᵀ in `score`, and those for dQ, dK and dV in `propagate`. As in the forward pass,
// each query has a vector lane.
#pragma once

#include "cpu/attention.h"

namespace vk::VK_ISA {

template <class T>
class AttentionGradient {
 public:
  static constexpr int kQueries = 144;  // also the stride between the keys' rows of scores

  // The keys of a call are numbered from 0 to `keys`.
  static int64_t workspace_floats(int64_t dim, int64_t value_dim, int64_t keys) {
    return (3 * kQueries + kTileRows + 2 * keys) * (stride_for(dim) + stride_for(value_dim)) +
           2 * (keys + kSumRows) * kQueries;
  }

  AttentionGradient(float* workspace, int64_t dim, int64_t value_dim, int64_t keys, float scale)
      : keys_(workspace, dim, keys), values_(workspace, value_dim, keys), scale_(scale) {
    weights_ = workspace;
    slopes_ = weights_ + (keys + kSumRows) * kQueries;
  }

  // A head's keys and values are gathered once. Their gradients start at zero, and add up over blocks.
  void load_key(const T* row, int64_t key) { keys_.load_key(row, key); }
  void load_value(const T* row, int64_t key) { values_.load_key(row, key); }
  void store_key(T* row, int64_t key) const { keys_.store_sum(row, key); }
  void store_value(T* row, int64_t key) const { values_.store_sum(row, key); }

  // Starts a block of 1 to kQueries queries, with the gradients of their outputs.
  void load_queries(const T* const* queries, const T* const* grads, int64_t count) {
    count_ = count, scored_ = propagated_ = 0;
    keys_.load_queries(queries, count);
    values_.load_queries(grads, count);
    for (int v = 0; v < vectors(); ++v) softmax_[v] = Softmax{};
    memset(keys_.query_sums, 0, ceil_div(count, kStrip) * kStrip * keys_.stride * sizeof(float));
  }

  // Takes a tile of 1 to kTileKeys keys. edit(strip, scores) may change scores[key * kQueries + query], which
  // counts from the start of the tile and of the strip.
  template <class Edit>
  void score(int64_t first, int64_t count, Edit edit) {
    for (int64_t strip = 0; strip * kStrip < count_; ++strip) {
      const int64_t corner = scored_ * kQueries + strip * kStrip;
      with_count<kTileVectors>(vectors() - strip * kTileVectors, [&](auto vectors) {
        keys_.template multiply<vectors>(weights_ + corner, strip, first, count, scale_ * kLog2E);
        edit(strip, weights_ + corner);
        Vec tops[vectors];
        for (int v = 0; v < vectors; ++v) tops[v] = softmax_[strip * kTileVectors + v].peak;
        for (const float* row = weights_ + corner; row < weights_ + corner + count * kQueries;
             row += kQueries)
          for (int v = 0; v < vectors; ++v) tops[v] = maximum(load(row + v * kLanes), tops[v]);
        for (int v = 0; v < vectors; ++v) softmax_[strip * kTileVectors + v].peak = tops[v];
        values_.template multiply<vectors>(slopes_ + corner, strip, first, count, 1);
      });
    }
    scored_ += count;
  }

  // Ends the scoring. `lifts` holds the gradient of each query's log-sum-exp, and gets that of the sink.
  void weigh(float sink, float (&lifts)[kQueries]) {
    for (int v = 0; v < vectors(); ++v) shifts_[v] = Vec{};
    for (int64_t first = 0; first < scored_; first += kTileKeys) {
      for (int v = 0; v < vectors(); v += kTileVectors) {
        with_count<kTileVectors>(vectors() - v, [&](auto vectors) {
          exponentiate<vectors>(v, first, min(first + kTileKeys, scored_));
        });
      }
    }
    for (int v = 0; v < vectors(); ++v) {
      Softmax& softmax = softmax_[v];
      factors_[v] = softmax.close(sink);
      shifts_[v] = load(lifts + v * kLanes) - shifts_[v] * factors_[v];
      const Vec sunk = exp2(sink * kLog2E - softmax.peak) / softmax.total;
      store(lifts + v * kLanes, softmax.total == 0.0f ? Vec{} : sunk * shifts_[v]);
    }
  }

  // The gradient of the logits of a vector of queries, between `weigh` and the key's `propagate`.
  VK_INLINE Vec slopes(int64_t key, int64_t query) const {
    const int64_t at = key * kQueries + query, v = query / kLanes;
    return load(weights_ + at) * factors_[v] * (load(slopes_ + at) + shifts_[v]);
  }

  // Takes the same tiles again, in order.
  void propagate(int64_t first, int64_t count) {
    const float* const weights = weights_ + propagated_ * kQueries;
    const float* const slopes = slopes_ + propagated_ * kQueries;
    for (int v = 0; v < vectors(); v += kTileVectors)
      with_count<kTileVectors>(vectors() - v, [&](auto vectors) { normalise<vectors>(v, count); });
    values_.add_to_sums(weights, first, count, count_);
    keys_.add_to_sums(slopes, first, count, count_);
    for (int64_t strip = 0; strip * kStrip < count_; ++strip) {
      with_count<kTileVectors>(vectors() - strip * kTileVectors, [&](auto vectors) {
        keys_.template add_to_query_sums<vectors>(slopes + strip * kStrip, strip, first, count);
      });
    }
    propagated_ += count;
  }

  void store_queries(T* const* rows) const {
    for (int64_t first = 0; first < count_; first += kLanes) {
      const float* sums = keys_.lanes_of(keys_.query_sums, first);
      for (int64_t d = 0; d < keys_.dim; d += kLanes) {
        Vec tile[kLanes];
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) tile[i] = load(sums + (d + i) * kStrip);
        transpose(tile);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i)
          if (first + i < count_) store(rows[first + i] + d, tile[i], keys_.dim - d);
      }
    }
  }

 private:
  // The register tile of dK and dV is two vectors wide, which divides a head of 32 in every instruction set.
  static constexpr int kSumRows = kTileRows * kTileVectors / 2;

  // Matmuls walk down the columns; an odd number of cache lines spreads those over the cache.
  static int64_t stride_for(int64_t dim) { return (round_up(dim, 2 * kLanes) + 15) / 16 * 16 | 16; }

  // The keys with the queries, or the values with the gradients of the outputs.
  struct Side {
    Side(float*& workspace, int64_t dim, int64_t keys) : dim(dim), stride(stride_for(dim)) {
      const auto take = [&](int64_t rows) { return (workspace += rows * stride) - rows * stride; };
      queries = take(kQueries), transposed = take(kQueries), query_sums = take(kQueries);
      gathered = take(keys + kTileRows), sums = take(keys);
      memset(queries, 0, (sums - queries) * sizeof(float));  // no stale subnormal may slow the padding
    }

    // Transposed rows are stored as [strip][element][query in the strip].
    float* lanes_of(float* rows, int64_t query) const {
      return rows + query / kStrip * kStrip * stride + query % kStrip;
    }

    void load_key(const T* row, int64_t key) {
      float *const to = gathered + key * stride, *const sum = sums + key * stride;
      load_row(to, row, dim);
      for (int64_t i = 0; i < stride; i += kLanes) store(sum + i, Vec{});
    }

    void store_sum(T* row, int64_t key) const {
      const float* from = sums + key * stride;
      for_vectors(dim, [=](int64_t i, auto left) { store(row + i, load(from + i), left); });
    }

    void load_queries(const T* const* rows, int64_t count) {
      for (int64_t i = 0; i < round_up(count, kLanes); ++i)
        load_row(queries + i * stride, rows[min(i, count - 1)], dim);
      for (int64_t first = 0; first < count; first += kLanes) {
        float* const to = lanes_of(transposed, first);
        for (int64_t d = 0; d < dim; d += kLanes) {
          Vec square[kLanes];
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = load(queries + (first + i) * stride + d);
          transpose(square);
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) store(to + (d + i) * kStrip, square[i]);
        }
      }
    }

    template <int Vectors>
    __attribute__((noinline)) void multiply(float* to, int64_t strip, int64_t first, int64_t count,
                                            float factor) const {
      const float *const lanes = lanes_of(transposed, strip * kStrip), *rows = gathered + first * stride;
      const int64_t step = stride, depth = dim;
      for (int64_t j = 0; j < count; j += kTileRows, to += kTileRows * kQueries, rows += kTileRows * step) {
        tile_product<float, Vectors>(rows, step, 1, lanes, kStrip, depth, [&](int r, int v, Vec sum) {
          store(to + r * kQueries + v * kLanes, sum * factor);
        });
      }
    }

    __attribute__((noinline)) void add_to_sums(const float* shares, int64_t first, int64_t count,
                                               int64_t depth) const {
      const int64_t step = stride;
      for (int64_t d = 0; d < dim; d += 2 * kLanes) {
        for (int64_t j = 0; j < count; j += kSumRows) {
          float* const to = sums + (first + j) * step + d;
          tile_product<float, 2, kSumRows>(shares + j * kQueries, kQueries, 1, queries + d, step, depth,
                                           [&](int r, int v, Vec sum) {
                                             float* at = to + r * step + v * kLanes;
                                             if (j + r < count) store(at, load(at) + sum);
                                           });
        }
      }
    }

    template <int Vectors>
    __attribute__((noinline)) void add_to_query_sums(const float* slopes, int64_t strip, int64_t first,
                                                     int64_t count) const {
      float* to = lanes_of(query_sums, strip * kStrip);
      for (int64_t d = 0; d < dim; d += kTileRows, to += kTileRows * kStrip) {
        tile_product<float, Vectors>(gathered + first * stride + d, 1, stride, slopes, kQueries, count,
                                     [&](int r, int v, Vec sum) {
                                       float* at = to + r * kStrip + v * kLanes;
                                       store(at, load(at) + sum);
                                     });
      }
    }

    const int64_t dim, stride;
    float *queries, *transposed, *query_sums, *gathered, *sums;
  };

  int vectors() const { return ceil_div(count_, kLanes); }

  template <int Vectors>
  void exponentiate(int first_vector, int64_t begin, int64_t end) {
    Softmax* const softmax = softmax_ + first_vector;
    float* const weights = weights_ + first_vector * kLanes;
    const float* const slopes = slopes_ + first_vector * kLanes;
    Vec totals[Vectors] = {}, products[Vectors] = {};
    for (int64_t row = begin * kQueries; row < end * kQueries; row += kQueries) {
      VK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec weight = exp2(load(weights + row + v * kLanes) - softmax[v].peak);
        store(weights + row + v * kLanes, weight);
        totals[v] += weight;
        products[v] = fma(weight, load(slopes + row + v * kLanes), products[v]);
      }
    }
    for (int v = 0; v < Vectors; ++v) softmax[v].total += totals[v], shifts_[first_vector + v] += products[v];
  }

  // Turns a tile's weights into probabilities, and their gradients into those of the unscaled logits.
  template <int Vectors>
  void normalise(int first_vector, int64_t count) {
    const int64_t corner = propagated_ * kQueries + first_vector * kLanes;
    float *const weights = weights_ + corner, *const slopes = slopes_ + corner;
    const Vec scale = splat(scale_);
    Vec factors[Vectors], shifts[Vectors];
    for (int v = 0; v < Vectors; ++v)
      factors[v] = factors_[first_vector + v], shifts[v] = shifts_[first_vector + v];
    for (int64_t row = 0; row < count * kQueries; row += kQueries) {
      VK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec weight = load(weights + row + v * kLanes) * factors[v];
        store(weights + row + v * kLanes, weight);
        store(slopes + row + v * kLanes, weight * scale * (load(slopes + row + v * kLanes) + shifts[v]));
      }
    }
  }

  Side keys_, values_;
  const float scale_;
  float *weights_, *slopes_;  // [key][query]
  int64_t count_ = 0, scored_ = 0, propagated_ = 0;
  Softmax softmax_[kQueries / kLanes];
  Vec factors_[kQueries / kLanes], shifts_[kQueries / kLanes];
};

}  // namespace vk::VK_ISA
