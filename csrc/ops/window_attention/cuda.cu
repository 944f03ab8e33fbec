#include "cuda/attention.h"
#include "ops/window_attention/cuda_window.h"

namespace vk::cuda {
namespace {

constexpr int kDavitTokens = 144;

struct Params {
  Tensor out, q, k, v, pad_key, pad_value;  // in bytes
  Heads heads;
  WindowGrid grid;
};

// A run of one head's queries in one window. The padding's tokens follow the window's own.
struct Window : WindowPlace {
  VK_DEVICE Window(const Params& p, int most_rows) : WindowPlace(p.grid), p(p) {
    first_query = run * most_rows;
    rows = min(most_rows, tokens - first_query);
    end = p.pad_key.ndim ? p.grid.window * p.grid.window : tokens;
  }

  VK_DEVICE const void* query(int row) const { return find(p.q, first_query + row); }
  VK_DEVICE void* output(int row) const { return find(p.out, first_query + row); }
  VK_DEVICE const void* key(int i) const { return i < tokens ? find(p.k, i) : row_at(p.pad_key, head); }
  VK_DEVICE const void* value(int i) const { return i < tokens ? find(p.v, i) : row_at(p.pad_value, head); }
  VK_DEVICE int next(int first, int) const { return first; }
  VK_DEVICE bool sees_all(int first, int count) const { return first + count <= end; }
  VK_DEVICE uint64_t visible(int, int first, uint64_t) const { return keys_between(0, end, first); }
  VK_DEVICE float finish(int, Softmax row, bool) const { return row.reciprocal(); }

  static constexpr bool kScattered = true;
  static constexpr int begin = 0;
  const Params& p;
  int first_query, rows, end;
};

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) window_kernel(const Params p) {
  const Window window(p, Core::kRows);
  if (window.rows > 0) Core::attend(window, p.heads);
}

void window_attention(Context& context, Tensor out, Tensor q, Tensor k, Tensor v, int64_t window, Scale scale,
                      Tensor pad_key, Tensor pad_value) {
  const int64_t dim = q.shape[4];
  const auto run = [&](auto core) {
    using Core = decltype(core);
    const WindowGrid grid(q, window, Core::kRows, 0);
    launch(context, window_kernel<Core>, grid.blocks, Core::kThreads, Core::kSharedBytes,
           {in_bytes(out), in_bytes(q), in_bytes(k), in_bytes(v), in_bytes(pad_key), in_bytes(pad_value),
            heads_of(q, v, out, scale_or_default(scale, dim)), grid});
  };
  if (!suits_tensor_cores(context, q, k, v, pad_key, pad_value)) return run(PlainCore<4>{});
  if (dim != 32 || window * window <= 64 || window * window > kDavitTokens)
    return dispatch_core<Window>(context, q, k, v, run);
  // DaViT's windows fit one block whole, so each token is read once.
  dispatch_narrow(q.dtype,
                  [&](auto type) { run(TensorCore<decltype(type), 32, kDavitTokens / 16, 1, 48, 3>{}); });
}

const Export exported("window_attention", window_attention);

}  // namespace
}  // namespace vk::cuda
