// Three passes: QᵀK over each split of the tokens, the softmax of the splits' sum, and its matmul with V.
// The gradient is made of the same passes.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/plain_product.h"
#include "cuda/softmax.h"
#include "cuda/tile.h"

namespace vk::cuda {
namespace {

// Fixed, so that neither the batch nor the card changes a result.
constexpr int kSplitTokens = 512;
constexpr int kThreads = 128, kStages = 4, kStageValues = 2048, kAppliedValues = 8192;

struct Params {
  Tensor out, q, k, v;    // in bytes
  float* logits;          // [batch, splits, groups, dim, dim]
  const float* products;  // likewise dOᵀV, for the gradient
  void* weights;          // [batch, groups, dim, dim]
  DType weight_dtype;
  float scale;
  int dim, splits;
  Divisor groups;
  Divisor spans;  // of an image's tokens, in the pass at hand
  Divisor tiles;  // of 32 channels
};

// A block's tokens of one group. Groups are innermost in the grid, as they share cache lines.
struct Span {
  VK_DEVICE Span(const Params& p, int index, int most) : image(index) {
    group = p.groups.take(image);
    first = int64_t{p.spans.take(image)} * most;
    count = min(most, p.q.shape[1] - first);
  }

  VK_DEVICE char* find(const Tensor& x, int token) const {
    return x.at<char>(image, first, group) + token * x.strides[1];
  }
  VK_DEVICE Source source(const Tensor& x, int token) const {
    return {find(x, min(token, count - 1)), token < count};
  }
  VK_DEVICE int64_t first_weight(const Params& p) const {
    return (int64_t{image} * p.groups.value() + group) * p.dim * p.dim;
  }

  int image, group, count;
  int64_t first;
};

// Each warp sums a quarter of the matrix.
template <class T, int kDim>
VK_KERNEL(kThreads, 2) logits_kernel(const Params p) {
  constexpr int kTokens = kStageValues / kDim, M = kDim / 32;
  const Span span(p, block_index(), kSplitTokens);
  const Tile<kDim> stages{shared_memory<Chunk>()};
  const int top = warp_index() / 2 * M, left = warp_index() % 2 * M;
  float sums[M][2 * M][4] = {};  // nvcc 12.1 crashes on `Fragments` with a local size
  pipeline<kStages>(
      (span.count + kTokens - 1) / kTokens,
      [&](int step, int buffer) {
        const Tile<kDim> q = stages.from(2 * buffer * kTokens), k = q.from(kTokens);
        q.template fetch<kTokens, kThreads>([&](int i) { return span.source(p.q, step * kTokens + i); });
        k.template fetch<kTokens, kThreads>([&](int i) { return span.source(p.k, step * kTokens + i); });
      },
      [&](int, int buffer) {
        VK_UNROLLED (int token = 0; token < kTokens; token += 16) {
          const Tile<kDim> q = stages.from(2 * buffer * kTokens + token);
          uint32_t transposed[M][4];
          VK_UNROLLED (int m = 0; m < M; ++m) q.template read<true, true>(transposed[m], top + m);
          add_products<T>(sums, transposed, q.from(kTokens), left);
        }
      });
  float* const corner = p.logits + (int64_t{block_index()} * kDim + 16 * top + fragment_row()) * kDim +
                        16 * left + fragment_column();
  VK_UNROLLED (int r = 0; r < 2 * M; ++r) {
    VK_UNROLLED (int n = 0; n < 2 * M; ++n) {
      store_floats<2>(corner + 8 * r * kDim + 8 * n,
                      {sums[r / 2][n][r % 2 * 2], sums[r / 2][n][r % 2 * 2 + 1]});
    }
  }
}

VK_KERNEL(kPlainThreads, 2) plain_logits_kernel(const Params p) {
  int index = block_index();
  const int left = 32 * p.tiles.take(index), top = 32 * p.tiles.take(index);
  const Span span(p, index, kSplitTokens);
  const auto channels = [&](const Tensor& x, int first) {
    return [&, first](int i, int token) {
      return Element{first + i < p.dim ? span.find(x, token) : nullptr, first + i};
    };
  };
  float sums[2][2] = {};
  shared_memory<Panels<2, 2>>()->add<false>(sums, span.count, p.q.dtype, channels(p.q, top), p.k.dtype,
                                            channels(p.k, left));
  for_each_result(sums, [&](int i, int j, float sum) {
    if (top + i < p.dim && left + j < p.dim)
      store(p.logits + (int64_t{index} * p.dim + top + i) * p.dim + left + j, sum);
  });
}

// A block for each row of weights, and a thread for each column. Where the row is short, several groups of
// threads share the splits. Given `products`, it writes the three matrices of the gradient.
VK_KERNEL(kPlainThreads, 4) softmax_kernel(const Params p) {
  const int64_t matrix = p.dim * p.dim, group = block_index() / p.dim, image = p.groups.quotient(group);
  const int row = block_index() % p.dim, width = 32 * p.tiles.value(), teams = kPlainThreads / width;
  const int team = thread_index() / width, column = thread_index() % width;
  const int64_t first = (image * (p.splits - 1) * p.groups.value() + group) * matrix + row * p.dim + column;
  float* const shares = shared_memory<float>();
  const bool real = team == 0 && column < p.dim;
  const auto sum_splits = [&](const float* parts) {
    float sum = 0;
    if (team < teams && column < p.dim) {
#pragma unroll 8
      for (int split = team; split < p.splits; split += teams)
        sum += load(parts + first + split * matrix * p.groups.value());
    }
    store(shares + thread_index(), sum);
    sync_block();
    for (int other = 1; real && other < teams; ++other) sum += load(shares + other * width + column);
    return sum;
  };
  const float sum = sum_splits(p.logits), logit = real ? sum * p.scale : -kInfinity;
  float weight = expf(logit - block_reduce<Max, kPlainThreads>(logit, shares));
  weight /= block_reduce<Sum, kPlainThreads>(weight, shares);
  const auto write = [&](int which, int i, int j, float value) {
    float* const all = static_cast<float*>(p.weights) + int64_t{block_count()} * p.dim * which;
    if (real) store_float(all, p.weight_dtype, group * matrix + i * p.dim + j, value);
  };
  if (!p.products) return write(0, row, column, weight);
  sync_block();
  const float product = sum_splits(p.products);
  const float slope =
      weight * p.scale * (product - block_reduce<Sum, kPlainThreads>(real ? weight * product : 0, shares));
  write(0, row, column, slope), write(1, column, row, slope), write(2, column, row, weight);
}

template <class T, int kDim>
VK_KERNEL(kThreads, 3) apply_kernel(const Params p) {
  constexpr int kTokens = kAppliedValues / kDim, M = kTokens / 64;
  const Span span(p, block_index(), kTokens);
  const Tile<kDim> weights{shared_memory<Chunk>()}, v = weights.from(kDim);
  const T* const stored = static_cast<const T*>(p.weights) + span.first_weight(p);
  v.template fetch<kTokens, kThreads>([&](int i) { return span.source(p.v, i); });
  weights.template fetch<kDim, kThreads>([&](int i) { return Source{stored + i * kDim, true}; });
  commit_copies();
  wait_copies<0>();
  sync_block();
  const int mine = 16 * M * warp_index();
  float out[M][kDim / 8][4] = {};
  add_row_products<T>(out, v.from(mine), weights);
  v.from(mine).template drain<T>(out, span.count - mine, [&](int i) { return span.find(p.out, mine + i); });
}

VK_KERNEL(kPlainThreads, 2) plain_apply_kernel(const Params p) {
  int index = block_index();
  const int left = 32 * p.tiles.take(index);
  const Span span(p, index, 64);
  const float* const weights = static_cast<const float*>(p.weights) + span.first_weight(p);
  float sums[4][2] = {};
  shared_memory<Panels<4, 2>>()->add(
      sums, p.dim, p.v.dtype,
      [&](int token, int j) { return Element{token < span.count ? span.find(p.v, token) : nullptr, j}; },
      DType::float32,
      [&](int i, int j) { return Element{left + i < p.dim ? weights : nullptr, (left + i) * p.dim + j}; });
  for_each_result(sums, [&](int token, int i, float sum) {
    if (token < span.count && left + i < p.dim)
      store_float(span.find(p.out, token), p.out.dtype, left + i, sum);
  });
}

// The passes of one call, whose tensors all have the shape of the first.
class Passes {
 public:
  template <class... Others>
  Passes(Context& context, Scale scale, const Tensor& q, const Others&... others)
      : context_(context),
        dtype_(q.dtype),
        tokens_(q.shape[1]),
        matrices_(q.shape[0] * q.shape[2]),
        tuned_(is_tuned_for(context, q, q, q) && all_aligned(8, others...)),
        p_{{},
           {},
           {},
           {},
           nullptr,
           nullptr,
           nullptr,
           tuned_ ? q.dtype : DType::float32,
           scale_or_default(scale, tokens_),
           static_cast<int>(q.shape[3]),
           static_cast<int>(ceil_div(tokens_, kSplitTokens)),
           Divisor(q.shape[2]),
           Divisor(1),
           Divisor(ceil_div(q.shape[3], 32))} {}

  // The floats of a matrix for every group, and of one for every split.
  int64_t whole() const { return matrices_ * p_.dim * p_.dim; }
  int64_t split() const { return whole() * p_.splits; }

  void multiply(float* products, const Tensor& left, const Tensor& right) {
    p_.logits = products, p_.q = in_bytes(left), p_.k = in_bytes(right);
    const int tiles = p_.tiles.value();
    if (!tuned_)
      return pass(plain_logits_kernel, kSplitTokens, tiles * tiles, kPlainThreads, sizeof(Panels<2, 2>));
    dispatch_tuned(dtype_, p_.dim, [&](auto type, auto size) {
      using T = decltype(type);
      pass(logits_kernel<T, decltype(size)::value>, kSplitTokens, 1, kThreads,
           2 * kStages * kStageValues * sizeof(T));
    });
  }

  void softmax(float* weights, float* logits, const float* products = nullptr) {
    p_.weights = weights, p_.logits = logits, p_.products = products;
    launch(context_, softmax_kernel, matrices_ * p_.dim, kPlainThreads, kPlainThreads * sizeof(float), p_);
  }

  void apply(const Tensor& out, const Tensor& x, float* weights) {
    p_.out = in_bytes(out), p_.v = in_bytes(x), p_.weights = weights;
    if (!tuned_) return pass(plain_apply_kernel, 64, p_.tiles.value(), kPlainThreads, sizeof(Panels<4, 2>));
    dispatch_tuned(dtype_, p_.dim, [&](auto type, auto size) {
      using T = decltype(type);
      constexpr int kDim = decltype(size)::value;
      pass(apply_kernel<T, kDim>, kAppliedValues / kDim, 1, kThreads,
           (kAppliedValues + kDim * kDim) * sizeof(T));
    });
  }

 private:
  // Runs a kernel with `each` blocks for every span of tokens and group.
  void pass(void (*kernel)(Params), int span_tokens, int each, int threads, int shared_bytes) {
    p_.spans = Divisor(ceil_div(tokens_, span_tokens));
    launch(context_, kernel, matrices_ * ceil_div(tokens_, span_tokens) * each, threads, shared_bytes, p_);
  }

  Context& context_;
  DType dtype_;
  int64_t tokens_, matrices_;
  bool tuned_;
  Params p_;
};

void channel_attention(Context& context, Tensor out, Tensor q, Tensor k, Tensor v, Scale scale) {
  Passes passes(context, scale, q, k, v);
  float* const weights = context.workspace<float>(passes.whole() + passes.split());
  if (!weights) return;
  float* const logits = weights + passes.whole();
  passes.multiply(logits, q, k);
  passes.softmax(weights, logits);
  passes.apply(out, v, weights);
}

// With A the softmax and S the gradient of QᵀK: dV = dO A, dK = Q S and dQ = K Sᵀ.
void channel_attention_backward(Context& context, Tensor dqkv, Tensor grad, Tensor q, Tensor k, Tensor v,
                                Scale scale) {
  Passes passes(context, scale, q, k, v, grad);
  float* const weights = context.workspace<float>(3 * passes.whole() + 2 * passes.split());
  if (!weights) return;
  float *const logits = weights + 3 * passes.whole(), *const products = logits + passes.split();
  passes.multiply(logits, q, k);
  passes.multiply(products, grad, v);
  passes.softmax(weights, logits, products);
  passes.apply(dqkv.part(2, 0, 3), k, weights);
  passes.apply(dqkv.part(2, 1, 3), q, weights + passes.whole());
  passes.apply(dqkv.part(2, 2, 3), grad, weights + 2 * passes.whole());
}

const Export exported("channel_attention", channel_attention);
const Export exported_backward("channel_attention_backward", channel_attention_backward);

}  // namespace
}  // namespace vk::cuda
