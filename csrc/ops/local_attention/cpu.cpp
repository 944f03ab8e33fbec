// A tile of pixels attends to every cell that one of them sees, and only the cells at the rim need a mask.
#include "cpu/attention.h"
#include "cpu/parallel.h"
#include "ops/local_attention/params.h"
#include "ops/local_attention/windows.h"

namespace vk::VK_ISA {
namespace {

// A tile along one axis.
struct Axis {
  Axis(const Windows& windows, int index, int length)
      : pixels(windows.tile(index, length)),
        cells(windows.of(pixels)),
        common{windows.of(pixels.end - 1).begin, windows.of(pixels.begin).end} {}

  VK_INLINE bool all_see(int cell) const { return common.begin <= cell && cell < common.end; }

  VK_INLINE Ints sees(int cell, int query) const {
    return (load_raw<Ints>(begins + query) <= cell) & (cell < load_raw<Ints>(ends + query));
  }

  const Interval pixels, cells, common;
  int32_t begins[kTilePixels] = {}, ends[kTilePixels] = {};  // of each query's window
};

// Pixels and cells are both numbered row by row.
struct Tile {
  Tile(const LocalAttentionParams& p, const Windows& windows, int row, int column)
      : down(windows, row, p.q.shape[0]),
        across(windows, column, p.q.shape[1]),
        queries(down.pixels.size() * across.pixels.size()),
        keys(down.cells.size() * across.cells.size()) {
    for (int i = 0, y = down.pixels.begin; y < down.pixels.end; ++y) {
      for (int x = across.pixels.begin; x < across.pixels.end; ++x, ++i) {
        const Interval rows = windows.of(y), columns = windows.of(x);
        down.begins[i] = rows.begin, down.ends[i] = rows.end;
        across.begins[i] = columns.begin, across.ends[i] = columns.end;
      }
    }
  }

  // Calls body(i, y, x) for `count` places of a rectangle, from `first` on.
  template <class Body>
  static VK_INLINE void walk(Interval rows, Interval columns, int first, int count, Body body) {
    int y = rows.begin + first / columns.size(), x = columns.begin + first % columns.size();
    for (int i = 0; i < count; ++i) {
      body(i, y, x);
      if (++x == columns.end) x = columns.begin, ++y;
    }
  }

  template <class Body>
  VK_INLINE void for_pixels(Body body) const {
    walk(down.pixels, across.pixels, 0, queries, body);
  }

  template <class Body>
  VK_INLINE void for_cells(int first, int count, Body body) const {
    walk(down.cells, across.cells, first, count, body);
  }

  Axis down, across;
  const int queries, keys;
};

template <class T>
void attend(AttentionBlock<T>& block, const LocalAttentionParams& p, const Tile& tile, int64_t head) {
  T *rows[kTilePixels], *keys[kTileKeys], *values[kTileKeys];
  tile.for_pixels([&](int i, int y, int x) { rows[i] = p.q.at<T>(y, x, head); });
  block.load_queries(rows, tile.queries);
  for (int first = 0; first < tile.keys; first += kTileKeys) {
    const int count = min(kTileKeys, tile.keys - first);
    tile.for_cells(first, count, [&](int i, int y, int x) {
      keys[i] = p.k.at<T>(y, x, head), values[i] = p.v.at<T>(y, x, head);
    });
    block.load_keys(keys, values, count);
    for (int strip = 0; strip < block.strips(); ++strip) {
      const int begin = strip * kStrip, end = min(begin + kStrip, tile.queries);
      block.attend(strip, count, [&](float* scores) {
        tile.for_cells(first, count, [&](int i, int y, int x) {
          if (tile.down.all_see(y) && tile.across.all_see(x)) return;
          for (int query = begin; query < end; query += kLanes) {
            float* const at = scores + i * kStrip + query - begin;
            store(at, tile.down.sees(y, query) & tile.across.sees(x, query) ? load(at) : splat(-kInfinity));
          }
        });
      });
    }
  }
}

// Asks for a head's queries a tile before they are needed.
template <class T>
void prefetch_next(const LocalAttentionParams& p, const Tile& tile, int64_t head) {
  tile.for_pixels([&](int, int y, int x) {
    if (x + kTileSide < p.q.shape[1]) prefetch(p.q.at<T>(y, x + kTileSide, head), p.q.shape[3] * sizeof(T));
  });
}

template <class T>
void write_heads(AttentionBlock<T>& block, const LocalAttentionParams& p, const Tile& tile) {
  T* rows[kTilePixels];
  for (int64_t head = 0; head < p.q.shape[2]; ++head) {
    prefetch_next<T>(p, tile, head);
    attend(block, p, tile, head);
    tile.for_pixels([&](int i, int y, int x) { rows[i] = p.out.at<T>(y, x, head); });
    block.store_outputs(rows);
  }
}

// `sums` and `shares` each have a row of `stride` for every query.
template <class T>
void write_sum(AttentionBlock<T>& block, const LocalAttentionParams& p, const Tile& tile, float* sums,
               T* shares, int64_t stride) {
  T* rows[kTilePixels];
  for (int i = 0; i < tile.queries; ++i) rows[i] = shares + i * stride;
  for (int64_t head = 0; head < p.q.shape[2]; ++head) {
    prefetch_next<T>(p, tile, head);
    attend(block, p, tile, head);
    block.store_outputs(rows);
    for (int64_t i = 0; i < tile.queries * stride; i += kLanes)
      store(sums + i, head ? load(sums + i) + load(shares + i) : load(shares + i));
  }
  for (int64_t n = 0; n < p.value_dim; ++n) {
    float* const plane = p.out.at<float>(n);
    tile.for_pixels([&](int i, int y, int x) { plane[y * p.out.strides[1] + x] = sums[i * stride + n]; });
  }
}

}  // namespace

void local_attention(const LocalAttentionParams& p) {
  const Windows windows(p.side, p.k.shape[0]);
  const int64_t across = windows.tiles(p.q.shape[1]), items = windows.tiles(p.q.shape[0]) * across;
  const int64_t dim = p.q.shape[3], stride = round_up(p.value_dim, kLanes), floats = kTilePixels * stride;
  dispatch_float(p.q.dtype, [&](auto type) {
    using T = decltype(type);
    const cpu::Buffer workspace(AttentionBlock<T>::workspace_floats(dim, p.value_dim), p.threads);
    const cpu::Buffer outputs(2 * floats, p.threads);
    parallel_for(p.threads, items, 1, [&](int64_t begin, int64_t end, int thread) {
      AttentionBlock<T> block(workspace.part(thread), dim, p.value_dim, p.scale);
      float *const sums = outputs.part(thread), *const shares = sums + floats;
      memset(shares, 0, floats * sizeof(float));
      for (int64_t item = begin; item < end; ++item) {
        const Tile tile(p, windows, item / across, item % across);
        p.out.ndim == 4 ? write_heads(block, p, tile)
                        : write_sum(block, p, tile, sums, reinterpret_cast<T*>(shares), stride);
      }
    });
  });
}

}  // namespace vk::VK_ISA
