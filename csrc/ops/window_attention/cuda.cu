#include "cuda/attention.h"
#include "cuda/divisor.h"

namespace vk::cuda {
namespace {

constexpr int kDavitTokens = 144;

struct Params {
  Tensor out, q, k, v, pad_key, pad_value;  // in bytes
  Heads heads;
  int window, height, width;
  Divisor head_count, runs, across, down;  // the axes of the grid, innermost first
  Divisor columns, last_columns;           // of a whole window, and of one at the right edge
};

// A run of one head's queries in one window. Its tokens are numbered row by row, and the padding follows.
struct Window {
  VK_DEVICE Window(const Params& p, int most_rows) : p(p), columns(p.columns) {
    image = block_index();
    head = p.head_count.take(image);
    first_query = p.runs.take(image) * most_rows;
    left = p.across.take(image) * p.window;
    top = p.down.take(image) * p.window;
    if (p.width - left < p.window) columns = p.last_columns;
    tokens = columns.value() * min(p.window, p.height - top);
    rows = min(most_rows, tokens - first_query);
    end = p.pad_key.ndim ? p.window * p.window : tokens;
  }

  VK_DEVICE char* find(const Tensor& x, int token) const {
    const int column = columns.take(token);
    return row_at(x, image, top + token, left + column, head);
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
  Divisor columns;
  int image, top, left, head, tokens, first_query, rows, end;
};

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) window_kernel(const Params p) {
  const Window window(p, Core::kRows);
  if (window.rows > 0) Core::attend(window, p.heads);
}

void window_attention(Context& context, Tensor out, Tensor q, Tensor k, Tensor v, int64_t window, Scale scale,
                      Tensor pad_key, Tensor pad_value) {
  const int64_t height = q.shape[1], width = q.shape[2], dim = q.shape[4];
  if (max(height, width) > kMaxKeys - window)
    fail("the sides of an image must be below 2^31 - 2^13 on a GPU");
  const int64_t tokens = min(window, height) * min(window, width);
  const auto run = [&](auto core) {
    using Core = decltype(core);
    const int64_t runs = ceil_div(tokens, Core::kRows), across = ceil_div(width, window),
                  down = ceil_div(height, window);
    launch(context, window_kernel<Core>, q.shape[0] * down * across * runs * q.shape[3], Core::kThreads,
           Core::kSharedBytes,
           {in_bytes(out), in_bytes(q), in_bytes(k), in_bytes(v), in_bytes(pad_key), in_bytes(pad_value),
            heads_of(q, v, out, scale_or_default(scale, dim)), static_cast<int>(window),
            static_cast<int>(height), static_cast<int>(width), Divisor(q.shape[3]), Divisor(runs),
            Divisor(across), Divisor(down), Divisor(window), Divisor(width % window)});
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
