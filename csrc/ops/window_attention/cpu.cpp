#include "cpu/attention.h"
#include "cpu/parallel.h"
#include "ops/window_attention/cpu_bias.h"
#include "ops/window_attention/cpu_window.h"
#include "ops/window_attention/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kSwinDim = 32;

// One query with its keys in the lanes. The last of a 7 x 7 window would otherwise take a vector of its own.
template <class T>
__attribute__((noinline)) void attend_alone(T* out, const T* query, T* const* keys, T* const* values,
                                            const BiasTile& bias, float scale) {
  constexpr int kVectors = kSwinDim / kLanes, kChains = 8 / kVectors;
  const int64_t count = bias.key_count;
  const float* const row = bias.matrix + *bias.queries * bias.stride;
  float weights[kTileKeys] = {};
  for (int64_t j = 0; j < count; ++j) weights[j] = row[bias.keys[j]];
  Vec q[kVectors];
  for (int v = 0; v < kVectors; ++v) q[v] = load(query + v * kLanes);
  for (int64_t j = 0; j < count; j += kLanes) {
    Vec dots[kLanes] = {};
    VK_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const T* const key = keys[min(j + i, count - 1)];
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) dots[i] = fma(q[v], load(key + v * kLanes), dots[i]);
    }
    store(weights + j, fma(load(weights + j), splat(kLog2E), sum_each(dots) * (scale * kLog2E)));
  }
  const Vec total = exponentiate(weights, count).total;
  Vec sums[kChains][kVectors] = {};
  for (int64_t j = 0; j < count; j += kChains) {
    VK_UNROLL
    for (int i = 0; i < kChains; ++i) {
      const T* const value = values[min(j + i, count - 1)];
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[i][v] = fma(splat(weights[j + i]), load(value + v * kLanes), sums[i][v]);
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    for (int i = 1; i < kChains; ++i) sums[0][v] += sums[i][v];
    store(out + v * kLanes, total == 0.0f ? Vec{} : sums[0][v] / total);
  }
}

template <class T>
void attend_window(AttentionBlock<T>& block, const WindowAttentionParams& p, const Window& window,
                   const Window& next) {
  const float boost = window.padding ? __builtin_log2f(window.padding) : 0;
  const bool straggles = p.bias.data && p.q.shape[4] == kSwinDim && window.keys <= kTileKeys &&
                         window.tokens > kLanes && window.tokens % kLanes == 1;
  const int64_t tokens = window.tokens - straggles;
  T *rows[kBlockQueries], *keys[kTileKeys], *values[kTileKeys], *upcoming[4 * kTileKeys];
  int query_places[kBlockQueries], key_places[kTileKeys];
  const auto bias = [&](int64_t query, int64_t queries, int64_t count) {
    return BiasTile{p.bias.at<float>(window.head),
                    p.bias.strides[1],
                    p.bias.shape[2],
                    query_places + query,
                    key_places,
                    queries,
                    count};
  };
  for (int64_t first = 0; first < tokens; first += kBlockQueries) {
    const int64_t queries = min(kBlockQueries, tokens - first);
    window.list(rows, p.q, first, queries + straggles);
    block.load_queries(rows, queries);
    if (p.bias.data) window.list_places(query_places, window.across.real, first, queries + straggles);
    for (int64_t tile = 0; tile < window.keys; tile += kTileKeys) {
      const int64_t count = min(kTileKeys, window.keys - tile);
      window.list_keys(keys, p.k, tile, count, p.pad_key);
      window.list_keys(values, p.v, tile, count, p.pad_value);
      block.load_keys(keys, values, count);
      if (p.bias.data) window.list_places(key_places, window.key_width, tile, count);
      if (first == 0 && tile == 0) {
        const int64_t ahead = min(next.tokens, kTileKeys);
        T** end = window.list(upcoming, p.out, 0, min(window.tokens, kTileKeys));
        end = next.list(next.list(next.list(end, p.q, 0, ahead), p.k, 0, ahead), p.v, 0, ahead);
        block.lookahead.aim(upcoming, end - upcoming, p.q.shape[4], block.products());
      }
      for (int64_t strip = 0; strip < block.strips(); ++strip) {
        const int64_t lanes = min(kStrip, queries - strip * kStrip);
        if (!p.bias.data && tile + count <= window.tokens) {
          block.attend(strip);
        } else {
          block.attend(strip, count, [&](float* scores) {
            if (p.bias.data) return bias(strip * kStrip, lanes, count).template add_to<kStrip>(scores);
            float* last = scores + (count - 1) * kStrip;
            for (int64_t i = 0; i < lanes; i += kLanes) store(last + i, load(last + i) + boost);
          });
        }
      }
    }
    const T* const straggler = straggles ? rows[queries] : nullptr;
    window.list(rows, p.out, first, queries + straggles);
    block.store_outputs(rows);
    if (straggles)
      attend_alone(rows[queries], straggler, keys, values, bias(queries, 1, window.keys), p.scale);
  }
}

}  // namespace

void window_attention(const WindowAttentionParams& p) {
  dispatch_float(p.q.dtype, [&](auto type) {
    using Block = AttentionBlock<decltype(type)>;
    const WindowGrid grid(p);
    const int64_t dim = p.q.shape[4];
    const cpu::Buffer workspace(Block::workspace_floats(dim, dim), p.threads);
    parallel_for(p.threads, grid.windows * grid.heads, 1, [&](int64_t begin, int64_t end, int thread) {
      Block block(workspace.part(thread), dim, dim, p.scale);
      for (int64_t item = begin; item < end; ++item)
        attend_window(block, p, Window(grid, item), Window(grid, min(item + 1, end - 1)));
    });
  });
}

}  // namespace vk::VK_ISA
