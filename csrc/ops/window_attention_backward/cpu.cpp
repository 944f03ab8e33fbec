#include "cpu/attention_backward.h"
#include "cpu/parallel.h"
#include "ops/window_attention/cpu_window.h"
#include "ops/window_attention_backward/params.h"

namespace vk::VK_ISA {
namespace {

template <class T>
void differentiate(AttentionGradient<T>& block, const WindowAttentionBackwardParams& p, int64_t item) {
  constexpr int kQueries = AttentionGradient<T>::kQueries;
  const Window window(p.q, p.window, item);
  // As in the forward pass, one key stands for the padding.
  const int64_t padding = p.pad_key.data ? p.window * p.window - window.tokens : 0;
  const int64_t key_count = window.tokens + (padding > 0);
  T *rows[kQueries], *grads[kQueries], *keys[kTileKeys], *values[kTileKeys];
  const int64_t loaded = window.tokens + (p.pad_key.data != nullptr);
  for (int64_t tile = 0; tile < loaded; tile += kTileKeys) {
    const int64_t count = min(kTileKeys, loaded - tile);
    window.list(keys, p.k, tile, count, p.pad_key);
    window.list(values, p.v, tile, count, p.pad_value);
    for (int64_t j = 0; j < count; ++j)
      block.load_key(keys[j], tile + j), block.load_value(values[j], tile + j);
  }
  for (int64_t first = 0; first < window.tokens; first += kQueries) {
    const int64_t queries = min(kQueries, window.tokens - first);
    window.list(rows, p.q, first, queries);
    window.list(grads, p.grad, first, queries);
    block.load_queries(rows, grads, queries);
    for (int64_t tile = 0; tile < key_count; tile += kTileKeys) {
      const int64_t count = min(kTileKeys, key_count - tile);
      block.score(tile, count, [&](int64_t strip, float* scores) {
        float* last = scores + (count - 1) * kQueries;
        for (int64_t i = 0; tile + count > window.tokens && i < min(kStrip, queries - strip * kStrip);
             i += kLanes)
          store(last + i, load(last + i) + __builtin_log2f(padding));
      });
    }
    float lifts[kQueries] = {};
    block.weigh(-kInfinity, lifts);
    for (int64_t tile = 0; tile < key_count; tile += kTileKeys)
      block.propagate(tile, min(kTileKeys, key_count - tile));
    window.list(rows, p.dq, first, queries);
    block.store_queries(rows);
  }
  for (int64_t tile = 0; tile < window.tokens; tile += kTileKeys) {
    const int64_t count = min(kTileKeys, window.tokens - tile);
    window.list(keys, p.dk, tile, count);
    window.list(values, p.dv, tile, count);
    for (int64_t j = 0; j < count; ++j)
      block.store_key(keys[j], tile + j), block.store_value(values[j], tile + j);
  }
  if (p.pad_key.data) {
    block.store_key(p.dpads.at<T>(item / p.q.shape[3], 0, window.head), window.tokens);
    block.store_value(p.dpads.at<T>(item / p.q.shape[3], 1, window.head), window.tokens);
  }
}

}  // namespace

void window_attention_backward(const WindowAttentionBackwardParams& p) {
  dispatch_float(p.q.dtype, [&](auto type) {
    using Block = AttentionGradient<decltype(type)>;
    const int64_t dim = p.q.shape[4], keys = min(p.window, p.q.shape[1]) * min(p.window, p.q.shape[2]) + 1;
    const cpu::Buffer workspace(Block::workspace_floats(dim, dim, keys), p.threads);
    parallel_for(p.threads, Window::count(p.q, p.window), 1, [&](int64_t begin, int64_t end, int thread) {
      Block block(workspace.part(thread), dim, dim, keys, p.scale);
      for (int64_t item = begin; item < end; ++item) differentiate(block, p, item);
    });
  });
}

}  // namespace vk::VK_ISA
