#include "cuda/attention.h"
#include "cuda/attention_backward.h"
#include "ops/window_attention/cuda_window.h"

namespace vk::cuda {
namespace {

struct Params {
  Tensor dq, dk, dv, dpads, grad, q, k, v, pad_key, pad_value, summaries;  // in bytes
  Heads heads;
  WindowGrid grid;
};

// One head of one window. One more key stands for all the padding, with their number in its weight.
struct Window : WindowPlace {
  VK_DEVICE Window(const Params& p, int rows)
      : WindowPlace(p.grid),
        p(p),
        queries(tokens),
        keys(tokens + (p.pad_key.ndim > 0)),
        first(run * rows),
        boost(log2f(p.grid.window * p.grid.window - tokens)) {}

  VK_DEVICE const void* query(int i) const { return find(p.q, i); }
  VK_DEVICE const void* grad(int i) const { return find(p.grad, i); }
  VK_DEVICE const void* key(int j) const { return j < tokens ? find(p.k, j) : row_at(p.pad_key, head); }
  VK_DEVICE const void* value(int j) const { return j < tokens ? find(p.v, j) : row_at(p.pad_value, head); }
  VK_DEVICE void* dq(int i) const { return find(p.dq, i); }
  VK_DEVICE void* dk(int j) const { return j < tokens ? find(p.dk, j) : row_at(p.dpads, number, 0, head); }
  VK_DEVICE void* dv(int j) const { return j < tokens ? find(p.dv, j) : row_at(p.dpads, number, 1, head); }
  VK_DEVICE Summary* summary(int i) const { return reinterpret_cast<Summary*>(find(p.summaries, i)); }
  VK_DEVICE int next_key(int, int key) const { return key; }
  VK_DEVICE int next_query(int query, int) const { return query; }
  VK_DEVICE bool sees_all(int query, int key) const {
    return (max(query, key) | (kGradientTile - 1)) < tokens;
  }
  VK_DEVICE float bias(int, int j) const { return j < tokens ? 0 : boost; }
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
  int queries, keys, first;
  float boost;
};

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) window_queries_kernel(const Params p) {
  if (const Window window(p, Core::kRows); window.first < window.queries) Core::of_queries(window, p.heads);
}

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) window_keys_kernel(const Params p) {
  if (Window window(p, Core::kRows); window.first < window.keys) Core::of_keys(window, p.heads);
}

void window_attention_backward(Context& context, Tensor dqkv, Tensor dpads, Tensor grad, Tensor q, Tensor k,
                               Tensor v, int64_t window, Scale scale, Tensor pad_key, Tensor pad_value) {
  const Tensor dq = dqkv.part(3, 0, 3), dk = dqkv.part(3, 1, 3), dv = dqkv.part(3, 2, 3);
  Tensor summaries;
  int64_t count = 1;
  for (int axis = 3; axis >= 0; count *= q.shape[axis--]) summaries.strides[axis] = count * sizeof(Summary);
  if (!(summaries.data = context.workspace<Summary>(count))) return;
  const auto run = [&](auto core) {
    using Core = decltype(core);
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
                   WindowGrid(q, window, Core::kRows, pad_key.ndim > 0)};
    launch(context, window_queries_kernel<Core>, p.grid.blocks, Core::kThreads, Core::kSharedBytes, p);
    launch(context, window_keys_kernel<Core>, p.grid.blocks, Core::kThreads, Core::kSharedBytes, p);
  };
  dispatch_gradient(context, run, q, k, v, grad, pad_key, pad_value);
}

const Export exported("window_attention_backward", window_attention_backward);

}  // namespace
}  // namespace vk::cuda
