#include "cpu/attention.h"
#include "cpu/parallel.h"
#include "ops/window_attention/cpu_window.h"
#include "ops/window_attention/params.h"

namespace vk::VK_ISA {
namespace {

template <class T>
void attend_window(AttentionBlock<T>& block, const WindowAttentionParams& p, const Window& window,
                   const Window& next) {
  // The padding's tokens are all alike, so one key stands for them, with their number in its weight.
  const int64_t padding = p.pad_key.data ? p.window * p.window - window.tokens : 0;
  const int64_t key_count = window.tokens + (padding > 0);
  const float boost = padding ? __builtin_log2f(padding) : 0;
  T *rows[kBlockQueries], *keys[kTileKeys], *values[kTileKeys], *upcoming[4 * kTileKeys];
  for (int64_t first = 0; first < window.tokens; first += kBlockQueries) {
    const int64_t queries = min(kBlockQueries, window.tokens - first);
    window.list(rows, p.q, first, queries);
    block.load_queries(rows, queries);
    for (int64_t tile = 0; tile < key_count; tile += kTileKeys) {
      const int64_t count = min(kTileKeys, key_count - tile);
      window.list(keys, p.k, tile, count, p.pad_key);
      window.list(values, p.v, tile, count, p.pad_value);
      block.load_keys(keys, values, count);
      if (first == 0 && tile == 0) {
        const int64_t ahead = min(next.tokens, kTileKeys);
        T** end = window.list(upcoming, p.out, 0, min(queries, kTileKeys));
        end = next.list(next.list(next.list(end, p.q, 0, ahead), p.k, 0, ahead), p.v, 0, ahead);
        block.lookahead.aim(upcoming, end - upcoming, p.q.shape[4], block.products());
      }
      for (int64_t strip = 0; strip < block.strips(); ++strip) {
        if (tile + count <= window.tokens) {
          block.attend(strip);
        } else {
          block.attend(strip, count, [=](float* scores) {
            float* last = scores + (count - 1) * kStrip;
            for (int64_t i = 0; i < min(kStrip, queries - strip * kStrip); i += kLanes)
              store(last + i, load(last + i) + boost);
          });
        }
      }
    }
    window.list(rows, p.out, first, queries);
    block.store_outputs(rows);
  }
}

}  // namespace

void window_attention(const WindowAttentionParams& p) {
  dispatch_float(p.q.dtype, [&](auto type) {
    using Block = AttentionBlock<decltype(type)>;
    const int64_t dim = p.q.shape[4], items = Window::count(p.q, p.window);
    const cpu::Buffer workspace(Block::workspace_floats(dim, dim), p.threads);
    parallel_for(p.threads, items, 1, [&](int64_t begin, int64_t end, int thread) {
      Block block(workspace.part(thread), dim, dim, p.scale);
      for (int64_t item = begin; item < end; ++item)
        attend_window(block, p, Window(p.q, p.window, item), Window(p.q, p.window, min(item + 1, end - 1)));
    });
  });
}

}  // namespace vk::VK_ISA
