#include "cuda/attention.h"
#include "ops/window_attention/cuda_window.h"

namespace vk::cuda {
namespace {

constexpr int kDavitTokens = 144;

struct Params {
  Tensor out, q, k, v, pad_key, pad_value;  // in bytes
  Heads heads;
  WindowGrid grid;
  WindowBias bias;
};

// A run of one head's queries in one window.
template <class Place>
struct Run : Place {
  template <class... Arguments>
  VK_DEVICE Run(const Params& p, int most_rows, const Arguments&... arguments)
      : Place(p.grid, arguments..., block_index()),
        p(p),
        first_query(this->run * most_rows),
        rows(min(most_rows, this->tokens - first_query)),
        end(this->tokens + (p.pad_key.ndim ? this->padding() : 0)) {}

  VK_DEVICE const void* query(int row) const { return this->find(p.q, first_query + row); }
  VK_DEVICE void* output(int row) const { return this->find(p.out, first_query + row); }
  VK_DEVICE int next(int first, int) const { return first; }
  VK_DEVICE bool sees_all(int first, int count) const { return first + count <= end; }
  VK_DEVICE uint64_t visible(int, int first, uint64_t) const { return keys_between(0, end, first); }
  VK_DEVICE float finish(int, Softmax row, bool) const { return row.reciprocal(); }

  static constexpr bool kScattered = true;
  static constexpr int begin = 0;
  const Params& p;
  int first_query, rows, end;
};

// The padding's tokens follow the window's own.
struct Window : Run<WindowPlace> {
  VK_DEVICE Window(const Params& p, int most_rows) : Run(p, most_rows) {}

  VK_DEVICE const void* key(int i) const { return i < tokens ? find(p.k, i) : row_at(p.pad_key, head); }
  VK_DEVICE const void* value(int i) const { return i < tokens ? find(p.v, i) : row_at(p.pad_value, head); }
};

struct BiasedWindow : Run<BiasedPlace> {
  VK_DEVICE BiasedWindow(const Params& p, int most_rows) : Run(p, most_rows, p.bias) {}

  VK_DEVICE const void* key(int i) const { return find_key(p.k, i, p.pad_key); }
  VK_DEVICE const void* value(int i) const { return find_key(p.v, i, p.pad_value); }
  VK_DEVICE float bias(int row, int key) const {
    return pair_bias(first_query + min(row, rows - 1), min(key, end - 1));
  }
};

template <class Core, class Problem>
VK_KERNEL(Core::kThreads, Core::kBlocks) window_kernel(const Params p) {
  const Problem window(p, Core::kRows);
  if (window.rows > 0) Core::attend(window, p.heads);
}

void window_attention(Context& context, Tensor out, Tensor q, Tensor k, Tensor v, int64_t window, Scale scale,
                      Tensor pad_key, Tensor pad_value, int64_t shift, Tensor bias) {
  const int64_t dim = q.shape[4];
  const auto start = [&](auto core, void (*kernel)(Params)) {
    using Core = decltype(core);
    const WindowGrid grid(q, window, shift, Core::kRows, 0);
    launch(context, kernel, grid.blocks, Core::kThreads, Core::kSharedBytes,
           {in_bytes(out),
            in_bytes(q),
            in_bytes(k),
            in_bytes(v),
            in_bytes(pad_key),
            in_bytes(pad_value),
            heads_of(q, v, out, scale_or_default(scale, dim)),
            grid,
            {bias, grid, pad_key.ndim > 0}});
  };
  const auto run = [&](auto core) { start(core, window_kernel<decltype(core), Window>); };
  const auto run_biased = [&](auto core) { start(core, window_kernel<decltype(core), BiasedWindow>); };
  // With a bias, only Swin's heads go to the tensor cores.
  if (!suits_tensor_cores(context, q, k, v, pad_key, pad_value) || (bias.ndim && dim != 32))
    return bias.ndim ? run_biased(PlainCore<4>{}) : run(PlainCore<4>{});
  // Windows of 12 x 12 fit one block whole, so each token is read once.
  const bool whole = dim == 32 && window * window > 64 && window * window <= kDavitTokens;
  if (!whole && !bias.ndim) return dispatch_core<Window>(context, q, k, v, run);
  dispatch_narrow(q.dtype, [&](auto type) {
    using T = decltype(type);
    if (!bias.ndim) return run(TensorCore<T, 32, kDavitTokens / 16, 1, 48, 3>{});
    // A bias leaves too few registers for that, so they go in thirds.
    whole ? run_biased(TensorCore<T, 32, 3, 1, 48, 4>{}) : run_biased(TensorCore<T, 32, 4, 1, 64, 3>{});
  });
}

const Export exported("window_attention", window_attention);

}  // namespace
}  // namespace vk::cuda
