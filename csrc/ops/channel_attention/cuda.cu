// Three passes: QᵀK over each split of the tokens, the softmax of the splits' sum, and its product with V.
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
  Tensor out, q, k, v;  // in bytes
  float* logits;        // [batch, splits, groups, dim, dim]
  void* weights;        // [batch, groups, dim, dim]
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
// threads share the splits.
VK_KERNEL(kPlainThreads, 4) softmax_kernel(const Params p) {
  const int64_t matrix = p.dim * p.dim, group = block_index() / p.dim, image = p.groups.quotient(group);
  const int row = block_index() % p.dim, width = 32 * p.tiles.value(), teams = kPlainThreads / width;
  const int team = thread_index() / width, column = thread_index() % width;
  const float* const first =
      p.logits + (image * (p.splits - 1) * p.groups.value() + group) * matrix + row * p.dim + column;
  float* const shares = shared_memory<float>();
  float logit = 0;
  if (team < teams && column < p.dim) {
#pragma unroll 8
    for (int split = team; split < p.splits; split += teams)
      logit += load(first + split * matrix * p.groups.value());
  }
  store(shares + thread_index(), logit);
  sync_block();
  const bool real = team == 0 && column < p.dim;
  for (int other = 1; real && other < teams; ++other) logit += load(shares + other * width + column);
  logit = real ? logit * p.scale : -kInfinity;
  const float weight = expf(logit - block_reduce<Max, kPlainThreads>(logit, shares));
  const float total = block_reduce<Sum, kPlainThreads>(weight, shares);
  if (real) store_float(p.weights, p.weight_dtype, group * matrix + row * p.dim + column, weight / total);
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

void channel_attention(Context& context, Tensor out, Tensor q, Tensor k, Tensor v, Scale scale) {
  const int64_t tokens = q.shape[1], matrices = q.shape[0] * q.shape[2];
  const int dim = q.shape[3], splits = ceil_div(tokens, kSplitTokens), tiles = ceil_div(dim, 32);
  float* const weights = context.workspace<float>(matrices * (1 + splits) * dim * dim);
  if (!weights) return;
  const bool tuned = is_tuned_for(context, q, k, v);
  Params p{in_bytes(out),
           in_bytes(q),
           in_bytes(k),
           in_bytes(v),
           weights + matrices * dim * dim,
           weights,
           tuned ? q.dtype : DType::float32,
           scale_or_default(scale, tokens),
           dim,
           splits,
           Divisor(q.shape[2]),
           Divisor(splits),
           Divisor(tiles)};
  // Runs a kernel with `each` blocks for every span of tokens and group.
  const auto pass = [&](auto kernel, int span_tokens, int each, int threads, int shared_bytes) {
    p.spans = Divisor(ceil_div(tokens, span_tokens));
    launch(context, kernel, matrices * ceil_div(tokens, span_tokens) * each, threads, shared_bytes, p);
  };
  const auto softmax = [&] {
    launch(context, softmax_kernel, matrices * dim, kPlainThreads, kPlainThreads * sizeof(float), p);
  };
  if (!tuned) {
    pass(plain_logits_kernel, kSplitTokens, tiles * tiles, kPlainThreads, sizeof(Panels<2, 2>));
    softmax();
    return pass(plain_apply_kernel, 64, tiles, kPlainThreads, sizeof(Panels<4, 2>));
  }
  dispatch_tuned(q.dtype, dim, [&](auto type, auto size) {
    using T = decltype(type);
    constexpr int kDim = decltype(size)::value;
    pass(logits_kernel<T, kDim>, kSplitTokens, 1, kThreads, 2 * kStages * kStageValues * sizeof(T));
    softmax();
    pass(apply_kernel<T, kDim>, kAppliedValues / kDim, 1, kThreads,
         (kAppliedValues + kDim * kDim) * sizeof(T));
  });
}

const Export exported("channel_attention", channel_attention);

}  // namespace
}  // namespace vk::cuda
