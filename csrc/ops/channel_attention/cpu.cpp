// Three passes: Q'K over chunks of tokens, the chunks' sum and its softmax, and that matrix applied to V.
// The gradient is made of the same passes.
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/softmax.h"
#include "cpu/tile.h"
#include "ops/channel_attention/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kStepTokens = 32;  // tokens that all groups work on before any moves on
constexpr int kVectors = 2;      // a head of 32 is a whole number of tiles in every instruction set

// Dim is the head size where it is a tuned one, else 0.
template <class T, int Dim>
class ChannelAttention {
 public:
  explicit ChannelAttention(const ChannelAttentionParams& p)
      : p_(p),
        tokens_(p.q.shape[1]),
        groups_(p.q.shape[2]),
        // Depends on the tokens alone, so the order of the sums is the same in any batch and on any threads.
        chunk_(round_up(max(4 * dim(), ceil_div(tokens_, tokens_ < 8192 ? 8 : 32)), kStepTokens)),
        chunks_(ceil_div(tokens_, chunk_)),
        workspace_(2 * max(kStepTokens, width()) * width(), p.threads) {}

  void forward() const {
    const cpu::Buffer logits = matrices(chunks_), weights = matrices(1);
    multiply(logits, p_.q, p_.k);
    for_groups([&](int64_t item, float* rows) {
      softmax(rows, logits, item);
      store_transposed(weights.part(item), rows);
    });
    apply(p_.out, p_.v, weights);
  }

  // With A the softmax and S the gradient of Q'K: dV = dO A, dK = Q S and dQ = K S'.
  void backward(const Tensor& dq, const Tensor& dk, const Tensor& dv) const {
    const Tensor& grad = p_.out;
    const cpu::Buffer logits = matrices(chunks_), products = matrices(chunks_);
    const cpu::Buffer to_queries = matrices(1), to_keys = matrices(1), to_values = matrices(1);
    multiply(logits, p_.q, p_.k);
    multiply(products, grad, p_.v);
    for_groups([&](int64_t item, float* weights) {
      const int64_t n = dim(), w = width();
      float* const slopes = weights + w * w;
      softmax(weights, logits, item);
      sum_chunks(slopes, products, item);
      for (int64_t row = 0; row < n * w; row += w) {
        Vec mean{};
        for (int64_t j = row; j < row + n; j += kLanes) mean = fma(load(weights + j), load(slopes + j), mean);
        mean = sum_all(mean);
        for (int64_t j = row; j < row + n; j += kLanes)
          store(slopes + j, load(weights + j) * (load(slopes + j) - mean) * p_.scale);
      }
      store_transposed(to_queries.part(item), slopes);
      store_upright(to_keys.part(item), slopes);
      store_upright(to_values.part(item), weights);
    });
    apply(dq, p_.k, to_queries);
    apply(dk, p_.q, to_keys);
    apply(dv, grad, to_values);
  }

 private:
  static constexpr int kPack = Words<T>::kPack;
  // Whether an operand that is read word by word needs no copy.
  static constexpr bool kInPlace = std::is_same_v<T, float> && Dim;

  VK_INLINE int64_t dim() const { return Dim ? Dim : p_.q.shape[3]; }
  VK_INLINE int64_t width() const { return round_up(dim(), kVectors * kLanes); }
  VK_INLINE int64_t tiles() const { return ceil_div(dim(), kTileRows) * ceil_div(dim(), kVectors * kLanes); }

  cpu::Buffer matrices(int64_t each) const {
    return cpu::Buffer(width() * width(), p_.q.shape[0] * each * groups_);
  }

  void multiply(const cpu::Buffer& products, const Tensor& left, const Tensor& right) const {
    parallel_for(p_.threads, p_.q.shape[0] * chunks_, 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t item = begin; item < end; ++item)
        multiply_chunk(products, left, right, item, workspace_.part(thread));
    });
  }

  template <class Body>
  void for_groups(Body body) const {
    parallel_for(p_.threads, p_.q.shape[0] * groups_, grain_for(chunks_ * dim() * dim()),
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t item = begin; item < end; ++item) body(item, workspace_.part(thread));
                 });
  }

  void apply(const Tensor& to, const Tensor& x, const cpu::Buffer& weights) const {
    const int64_t steps = ceil_div(tokens_, kStepTokens);
    parallel_for(p_.threads, p_.q.shape[0] * steps, 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t item = begin; item < end; ++item)
        apply_step(to, x, weights, item / steps, item % steps * kStepTokens, workspace_.part(thread));
    });
  }

  // Lists the rows, each with all its groups, of the step after the one at `token`.
  VK_INLINE const T** list_next(const T** rows, const Tensor& x, int64_t image, int64_t token) const {
    for (int64_t t = token + kStepTokens; t < min(token + 2 * kStepTokens, tokens_); ++t)
      *rows++ = x.at<T>(image, t);
    return rows;
  }

  void multiply_chunk(const cpu::Buffer& products, const Tensor& left, const Tensor& right, int64_t item,
                      float* workspace) const {
    const int64_t image = item / chunks_, first = item % chunks_ * chunk_, n = dim(), w = width();
    float *queries = workspace, *keys = workspace + kStepTokens * w;
    memset(workspace, 0, 2 * kStepTokens * w * sizeof(float));
    memset(products.part(item * groups_), 0, groups_ * w * w * sizeof(float));
    const T* upcoming[2 * kStepTokens];
    Lookahead lookahead;
    for (int64_t token = first; token < min(first + chunk_, tokens_); token += kStepTokens) {
      const int64_t count = min(kStepTokens, tokens_ - token);
      const T** end = list_next(list_next(upcoming, left, image, token), right, image, token);
      lookahead.aim(upcoming, end - upcoming, groups_ * n, groups_ * tiles());
      for (int64_t group = 0; group < groups_; ++group) {
        if (!kInPlace) pack_across<T>(queries, w, rows_of(left, image, token, group), count, n);
        const float* const words = kInPlace ? left.at<float>(image, token, group) : queries;
        pack_across<T>(keys, w, rows_of(right, image, token, group), count, n);
        float* product = products.part(item * groups_ + group);
        for (int64_t i = 0; i < n; i += kTileRows) {
          for (int64_t j = 0; j < n; j += kVectors * kLanes) {
            lookahead.step();
            tile_product<T, kVectors>(words + i, 1, kInPlace ? left.strides[1] : w, keys + j, w,
                                      words_in<T>(count), [&](int r, int v, Vec sum) {
                                        float* to = product + (i + r) * w + j + v * kLanes;
                                        store(to, load(to) + sum);
                                      });
          }
        }
      }
    }
  }

  void sum_chunks(float* rows, const cpu::Buffer& products, int64_t item) const {
    const int64_t image = item / groups_, group = item % groups_, n = dim(), w = width();
    memset(rows, 0, w * w * sizeof(float));
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const float* product = products.part((image * chunks_ + chunk) * groups_ + group);
      for (int64_t i = 0; i < n * w; i += kLanes) store(rows + i, load(rows + i) + load(product + i));
    }
  }

  void softmax(float* rows, const cpu::Buffer& logits, int64_t item) const {
    const int64_t n = dim(), w = width();
    sum_chunks(rows, logits, item);
    for (float* row = rows; row < rows + n * w; row += w) {
      for (int64_t j = 0; j < n; j += kLanes) store(row + j, load(row + j) * (p_.scale * kLog2E));
      const Vec total = exponentiate(row, n).total;
      for (int64_t j = 0; j < n; j += kLanes) store(row + j, load(row + j) / total);
    }
  }

  // These two leave a matrix as `apply` takes it: in words along the channels that it sums over.
  void store_upright(float* weights, const float* rows) const {
    const int64_t w = width();
    for (int64_t i = 0; i < dim(); i += kPack)
      for (int64_t j = 0; j < w; j += kLanes)
        store(weights + i / kPack * w + j,
              Words<T>::across(load(rows + i * w + j), load(rows + (i + kPack - 1) * w + j)));
  }

  void store_transposed(float* weights, const float* rows) const {
    const int64_t n = dim(), w = width();
    for (int64_t i = 0; i < w; i += kLanes) {
      for (int64_t j = 0; j < n; j += kLanes) {
        Vec tile[kLanes];
        for (int r = 0; r < kLanes; ++r) tile[r] = load(rows + (i + r) * w + j);
        transpose(tile);
        for (int r = 0; r < kLanes; r += kPack)
          store(weights + (j + r) / kPack * w + i, Words<T>::across(tile[r], tile[r + kPack - 1]));
      }
    }
  }

  void apply_step(const Tensor& to, const Tensor& x, const cpu::Buffer& matrices, int64_t image,
                  int64_t token, float* values) const {
    const int64_t count = min(kStepTokens, tokens_ - token), n = dim(), w = width();
    const bool in_place = kInPlace && count == kStepTokens;
    const int64_t out_stride = to.strides[1], stride = in_place ? x.strides[1] : w;
    const T* upcoming[2 * kStepTokens];
    const T** end = list_next(list_next(upcoming, x, image, token), to, image, token);
    Lookahead lookahead;
    lookahead.aim(upcoming, end - upcoming, groups_ * n,
                  groups_ * kStepTokens / kTileRows * w / (kVectors * kLanes));
    for (int64_t group = 0; group < groups_; ++group) {
      const auto row = rows_of(x, image, token, group);
      for (int64_t t = 0; !in_place && t < kStepTokens; ++t)
        pack_along(values + t * w, row(min(t, count - 1)), n);
      const float* const words = in_place ? x.at<float>(image, token, group) : values;
      const float* weights = matrices.part(image * groups_ + group);
      for (int64_t t = 0; t < count; t += kTileRows) {
        T* out = to.at<T>(image, token + t, group);
        for (int64_t i = 0; i < n; i += kVectors * kLanes) {
          lookahead.step();
          tile_product<T, kVectors>(words + t * stride, stride, 1, weights + i, w, words_in<T>(n),
                                    [&](int r, int v, Vec sum) {
                                      const int64_t column = i + v * kLanes, left = Dim ? kLanes : n - column;
                                      if (t + r < count && left > 0)
                                        store(out + r * out_stride + column, sum, left);
                                    });
        }
      }
    }
  }

  static VK_INLINE auto rows_of(const Tensor& x, int64_t image, int64_t token, int64_t group) {
    return [first = x.at<const T>(image, token, group), stride = x.strides[1]](int64_t t) {
      return first + t * stride;
    };
  }

  const ChannelAttentionParams& p_;
  const int64_t tokens_, groups_, chunk_, chunks_;
  const cpu::Buffer workspace_;
};

}  // namespace

void channel_attention(const ChannelAttentionParams& p) {
  dispatch_float(p.q.dtype, [&](auto type) {
    with_head_size(p.q.shape[3], [&](auto size) { ChannelAttention<decltype(type), size>(p).forward(); });
  });
}

void channel_attention_backward(const ChannelAttentionBackwardParams& p) {
  dispatch_float(p.dq.dtype, [&](auto type) {
    with_head_size(p.dq.shape[3], [&](auto size) {
      ChannelAttention<decltype(type), size>(p.forward).backward(p.dq, p.dk, p.dv);
    });
  });
}

}  // namespace vk::VK_ISA
