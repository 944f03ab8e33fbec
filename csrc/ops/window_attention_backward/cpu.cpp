#include "cpu/attention_backward.h"
#include "cpu/parallel.h"
#include "ops/window_attention/cpu_bias.h"
#include "ops/window_attention/cpu_window.h"
#include "ops/window_attention_backward/params.h"

namespace vk::VK_ISA {
namespace {

using Params = WindowAttentionBackwardParams;

// Of the rows in a share of the bias's gradient.
int64_t share_stride(const Params& p) { return round_up(p.window * p.window + kLanes - 1, kLanes); }

template <class T>
void differentiate(AttentionGradient<T>& block, const Params& p, const WindowGrid& grid, int64_t item,
                   float* dbias) {
  constexpr int kQueries = AttentionGradient<T>::kQueries;
  const Window window(grid, item);
  T *rows[kQueries], *grads[kQueries], *keys[kTileKeys], *values[kTileKeys];
  int query_places[kQueries], key_places[kTileKeys];
  // Without a bias, a whole window too has a share of the padding's gradient, which is zero.
  const int64_t loaded = grid.biased ? window.keys : window.tokens + grid.padded, area = p.window * p.window;
  for (int64_t tile = 0; tile < loaded; tile += kTileKeys) {
    const int64_t count = min(kTileKeys, loaded - tile);
    window.list_keys(keys, p.k, tile, count, p.pad_key);
    window.list_keys(values, p.v, tile, count, p.pad_value);
    for (int64_t j = 0; j < count; ++j)
      block.load_key(keys[j], tile + j), block.load_value(values[j], tile + j);
  }
  for (int64_t first = 0; first < window.tokens; first += kQueries) {
    const int64_t queries = min(kQueries, window.tokens - first);
    window.list(rows, p.q, first, queries);
    window.list(grads, p.grad, first, queries);
    block.load_queries(rows, grads, queries);
    if (grid.biased) window.list_places(query_places, window.across.real, first, queries);
    for (int64_t tile = 0; tile < window.keys; tile += kTileKeys) {
      const int64_t count = min(kTileKeys, window.keys - tile);
      if (grid.biased) window.list_places(key_places, window.key_width, tile, count);
      block.score(tile, count, [&](int64_t strip, float* scores) {
        const int64_t lanes = min(kStrip, queries - strip * kStrip);
        if (grid.biased) {
          const BiasTile bias{p.bias.at<float>(window.head),
                              p.bias.strides[1],
                              area,
                              query_places + strip * kStrip,
                              key_places,
                              lanes,
                              count};
          return bias.add_to<kQueries>(scores);
        }
        float* last = scores + (count - 1) * kQueries;
        for (int64_t i = 0; tile + count > window.tokens && i < lanes; i += kLanes)
          store(last + i, load(last + i) + __builtin_log2f(window.padding));
      });
    }
    float lifts[kQueries] = {};
    block.weigh(-kInfinity, lifts);
    for (int64_t tile = 0; tile < window.keys; tile += kTileKeys) {
      const int64_t count = min(kTileKeys, window.keys - tile);
      if (grid.biased) {
        window.list_places(key_places, window.key_width, tile, count);
        const BiasTile share{dbias, share_stride(p), area, query_places, key_places, queries, count};
        share.collect([&](int64_t key, int64_t query) { return block.slopes(tile + key, query); });
      }
      block.propagate(tile, count);
    }
    window.list(rows, p.dq, first, queries);
    block.store_queries(rows);
  }
  const auto share_of = [&](int side) {
    return [&, side](int64_t y, int64_t x) {
      const int64_t share =
          grid.biased ? padded_token(grid.rows, grid.columns, window.image, y, x) : item / grid.heads;
      return p.dpads.at<T>(share, side, window.head);
    };
  };
  for (int64_t tile = 0; tile < loaded; tile += kTileKeys) {
    const int64_t count = min(kTileKeys, loaded - tile);
    window.list_keys(keys, p.dk, tile, count, share_of(0));
    window.list_keys(values, p.dv, tile, count, share_of(1));
    for (int64_t j = 0; j < count; ++j)
      block.store_key(keys[j], tile + j), block.store_value(values[j], tile + j);
  }
}

void add_shares(const Params& p, const cpu::Buffer& shares, int64_t groups) {
  const int64_t heads = p.q.shape[3], area = p.window * p.window;
  parallel_for(p.threads, heads * area, grain_for(groups * area), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t head = row / area, offset = row % area * share_stride(p);
      for_vectors(area, [&](int64_t i, auto left) {
        Vec sum{};
        for (int64_t group = 0; group < groups; ++group)
          sum += load(shares.part(group * heads + head) + offset + i);
        store(p.dbias.at<float>() + row * area + i, sum, left);
      });
    }
  });
}

}  // namespace

void window_attention_backward(const Params& p) {
  constexpr int64_t kTasks = 256, kFewestWindows = 4, kMostFloats = 1 << 24;
  const WindowGrid grid(p);
  const int64_t dim = p.q.shape[4], area = p.window * p.window;
  const int64_t keys = grid.biased ? area : min(p.window, p.q.shape[1]) * min(p.window, p.q.shape[2]) + 1;
  // A task sums the bias's gradient over a group of windows. The shape alone decides the groups, so the
  // number of threads does not change the rounding.
  const int64_t floats = grid.biased ? area * share_stride(p) : 0;
  const int64_t groups = grid.biased ? min(ceil_div(grid.windows, kFewestWindows),
                                           ceil_div(min(kTasks, ceil_div(kMostFloats, floats)), grid.heads))
                                     : grid.windows;
  const cpu::Buffer shares(max(floats, 1), grid.biased ? groups * grid.heads : 1);
  dispatch_float(p.q.dtype, [&](auto type) {
    using Block = AttentionGradient<decltype(type)>;
    const cpu::Buffer workspace(Block::workspace_floats(dim, dim, keys), p.threads);
    parallel_for(p.threads, groups * grid.heads, 1, [&](int64_t begin, int64_t end, int thread) {
      Block block(workspace.part(thread), dim, dim, keys, p.scale);
      for (int64_t task = begin; task < end; ++task) {
        float* const share = shares.part(grid.biased ? task : 0);
        memset(share, 0, floats * sizeof(float));
        for (int64_t item = task; item < grid.windows * grid.heads; item += groups * grid.heads)
          differentiate(block, p, grid, item, share);
      }
    });
  });
  if (grid.biased) add_shares(p, shares, groups);
}

}  // namespace vk::VK_ISA
