#include "cuda/attention.h"
#include "cuda/attention_backward.h"
#include "ops/window_attention/cuda_window.h"

namespace vk::cuda {
namespace {

constexpr int kSumThreads = 128;

// Each group of windows sums a share of the bias's gradient, [heads, window², window²].
struct Shares {
  float *data, *total;
  int groups, windows;
  int64_t floats;
};

struct Params {
  Tensor dq, dk, dv, dpads, grad, q, k, v, pad_key, pad_value, summaries;  // in bytes
  Heads heads;
  WindowGrid grid;
  WindowBias bias;
  Shares shares;
};

// One head of one window.
template <class Place>
struct Head : Place {
  template <class... Arguments>
  VK_DEVICE Head(const Params& p, int rows, const Arguments&... arguments)
      : Place(p.grid, arguments...), p(p), queries(this->tokens), first(this->run * rows) {}

  VK_DEVICE const void* query(int i) const { return this->find(p.q, i); }
  VK_DEVICE const void* grad(int i) const { return this->find(p.grad, i); }
  VK_DEVICE void* dq(int i) const { return this->find(p.dq, i); }
  VK_DEVICE Summary* summary(int i) const { return reinterpret_cast<Summary*>(this->find(p.summaries, i)); }
  VK_DEVICE int next_key(int, int key) const { return key; }
  VK_DEVICE int next_query(int query, int) const { return query; }
  VK_DEVICE float factor(int) const { return 1; }
  VK_DEVICE bool ends_key_head() const { return true; }
  VK_DEVICE bool ends_value_head() const { return true; }
  VK_DEVICE bool next_head() const { return false; }

  VK_DEVICE Summary finish(int i, Softmax row, float product, bool writes) const {
    const Summary found = Summary::of(row, product, 0);
    if (writes) store(summary(i), found);
    return found;
  }

  const Params& p;
  int queries, first;
};

// One more key stands for all the padding, with their number in its weight.
struct Window : Head<WindowPlace> {
  VK_DEVICE Window(const Params& p, int rows, int block)
      : Head(p, rows, block), keys(tokens + (p.pad_key.ndim > 0)), boost(log2f(padding())) {}

  VK_DEVICE const void* key(int j) const { return j < tokens ? find(p.k, j) : row_at(p.pad_key, head); }
  VK_DEVICE const void* value(int j) const { return j < tokens ? find(p.v, j) : row_at(p.pad_value, head); }
  VK_DEVICE void* dk(int j) const { return j < tokens ? find(p.dk, j) : row_at(p.dpads, number, 0, head); }
  VK_DEVICE void* dv(int j) const { return j < tokens ? find(p.dv, j) : row_at(p.dpads, number, 1, head); }
  VK_DEVICE bool sees_all(int query, int key) const {
    return (max(query, key) | (kGradientTile - 1)) < tokens;
  }
  VK_DEVICE float bias(int, int j) const { return j < tokens ? 0 : boost; }

  int keys;
  float boost;
};

struct BiasedWindow : Head<BiasedPlace> {
  VK_DEVICE BiasedWindow(const Params& p, int rows, int block, float* share = nullptr)
      : Head(p, rows, p.bias, block), share(share) {}

  VK_DEVICE const void* key(int j) const { return find_key(p.k, j, p.pad_key); }
  VK_DEVICE const void* value(int j) const { return find_key(p.v, j, p.pad_value); }
  VK_DEVICE void* dk(int j) const { return target(p.dk, j, 0); }
  VK_DEVICE void* dv(int j) const { return target(p.dv, j, 1); }
  VK_DEVICE bool sees_all(int, int) const { return false; }
  VK_DEVICE float bias(int i, int j) const { return pair_bias(i, j); }
  VK_DEVICE float* dbias(int i, int j) const {
    return share + (place(i, columns) * size * size + place(j, key_columns));
  }

  VK_DEVICE void* target(const Tensor& gradient, int j, int side) const {
    return find_key(gradient, j, [&](int y, int x) {
      return p.dpads.at<char>(padded_token(p.grid.rows, p.grid.columns, image, y, x), side, head);
    });
  }

  float* share;
};

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) window_queries_kernel(const Params p) {
  if (const Window window(p, Core::kRows, block_index()); window.first < window.queries)
    Core::of_queries(window, p.heads);
}

// A block takes one head of a group of windows in turn, so no other adds to its share.
template <class Core>
VK_KERNEL(Core::kThreads, min(Core::kBlocks, 2)) biased_queries_kernel(const Params p) {
  const int area = p.grid.rows.size * p.grid.rows.size, runs = p.grid.runs.value();
  float* const share = p.shares.data + int64_t{block_index()} * area * area;
  for (int i = thread_index(); i < area * area; i += Core::kThreads) store(share + i, 0);
  int group = block_index();
  const int head = p.grid.heads.take(group);
  for (unsigned number = group; number < static_cast<unsigned>(p.shares.windows); number += p.shares.groups) {
#pragma unroll 1
    for (int run = 0; run < runs; ++run) {
      const BiasedWindow window(p, Core::kRows, (number * runs + run) * p.grid.heads.value() + head, share);
      if (window.first >= window.queries) break;
      sync_block();
      Core::of_queries(window, p.heads);
    }
  }
}

template <class Core, class Problem>
VK_KERNEL(Core::kThreads, Core::kBlocks) window_keys_kernel(const Params p) {
  if (Problem window(p, Core::kRows, block_index()); window.first < window.keys)
    Core::of_keys(window, p.heads);
}

VK_KERNEL(kSumThreads, 1) add_shares_kernel(const Shares shares) {
  const int64_t i = int64_t{block_index()} * kSumThreads + thread_index();
  if (i >= shares.floats) return;
  float sum = 0;
#pragma unroll 8
  for (int group = 0; group < shares.groups; ++group) sum += load(shares.data + group * shares.floats + i);
  store(shares.total + i, sum);
}

// Groups of two windows or more: enough to fill a large GPU, within 64 MiB unless one share is more.
Shares plan_shares(const Tensor& dbias, int64_t windows) {
  constexpr int64_t kBlocks = 1024, kMostFloats = 1 << 24;
  const int64_t heads = dbias.shape[0], floats = heads * dbias.shape[1] * dbias.shape[2];
  const int64_t groups =
      min(min(ceil_div(windows, 2), ceil_div(kBlocks, heads)), max(int64_t{1}, kMostFloats / floats));
  return {nullptr, dbias.at<float>(), static_cast<int>(groups), static_cast<int>(windows), floats};
}

void window_attention_backward(Context& context, Tensor dqkv, Tensor dpads, Tensor dbias, Tensor grad,
                               Tensor q, Tensor k, Tensor v, int64_t window, Scale scale, Tensor pad_key,
                               Tensor pad_value, int64_t shift, Tensor bias) {
  const Tensor dq = dqkv.part(3, 0, 3), dk = dqkv.part(3, 1, 3), dv = dqkv.part(3, 2, 3);
  Tensor summaries;
  int64_t count = 1;
  for (int axis = 3; axis >= 0; count *= q.shape[axis--]) summaries.strides[axis] = count * sizeof(Summary);
  const bool padded = pad_key.ndim > 0;
  const int extra =
      padded && bias.ndim ? window * window - min(window, q.shape[1]) * min(window, q.shape[2]) : padded;
  const auto run = [&](auto core, void (*of_queries)(Params), void (*of_keys)(Params)) {
    using Core = decltype(core);
    const WindowGrid grid(q, window, shift, Core::kRows, extra);
    if (grid.blocks > INT32_MAX) fail("the call has more windows than a GPU takes; split the batch");
    Shares shares =
        bias.ndim ? plan_shares(dbias, q.shape[0] * grid.rows.count * grid.columns.count) : Shares{};
    if (!(summaries.data = context.workspace<float>(2 * count + shares.groups * shares.floats))) return;
    shares.data = static_cast<float*>(summaries.data) + 2 * count;
    const Params p{in_bytes(dq),
                   in_bytes(dk),
                   in_bytes(dv),
                   in_bytes(dpads),
                   in_bytes(grad),
                   in_bytes(q),
                   in_bytes(k),
                   in_bytes(v),
                   in_bytes(pad_key),
                   in_bytes(pad_value),
                   summaries,
                   heads_of(q, v, dq, scale_or_default(scale, q.shape[4])),
                   grid,
                   {bias, grid, padded},
                   shares};
    launch(context, of_queries, bias.ndim ? shares.groups * q.shape[3] : grid.blocks, Core::kThreads,
           Core::kSharedBytes, p);
    launch(context, of_keys, grid.blocks, Core::kThreads, Core::kSharedBytes, p);
    launch(context, add_shares_kernel, ceil_div(shares.floats, kSumThreads), kSumThreads, 0, shares);
  };
  const auto run_plain = [&](auto core) {
    run(core, window_queries_kernel<decltype(core)>, window_keys_kernel<decltype(core), Window>);
  };
  const auto run_biased = [&](auto core) {
    run(core, biased_queries_kernel<decltype(core)>, window_keys_kernel<decltype(core), BiasedWindow>);
  };
  if (!bias.ndim) return dispatch_gradient(context, run_plain, q, k, v, grad, pad_key, pad_value);
  // As in the forward pass, only Swin's heads go to the tensor cores.
  if (q.shape[4] != 32 || !suits_tensor_cores(context, q, k, v, grad, pad_key, pad_value))
    return run_biased(PlainGradient{});
  dispatch_narrow(q.dtype, [&](auto type) { run_biased(TensorGradient<decltype(type), 32>{}); });
}

const Export exported("window_attention_backward", window_attention_backward);

}  // namespace
}  // namespace vk::cuda
