// A block attends a tile of pixels to every cell that one of them sees, for one slice of the values' columns.
#include "cuda/attention.h"
#include "cuda/divisor.h"
#include "ops/local_attention/windows.h"

namespace vk::cuda {
namespace {

constexpr int kSlice = 32;  // the core for tensor cores needs values as wide as the keys

struct Params {
  Tensor out, q, k, v;  // in bytes
  Heads heads;
  Windows windows;
  int slice_columns;
  Divisor slices, head_count, across;  // the axes of the grid, innermost first
};

// Rows past the map's edge repeat its last pixel. Each row of keys is padded to a power of two, at most 64,
// so that a mask is one row's bits repeated.
struct Neighbourhood {
  VK_DEVICE explicit Neighbourhood(const Params& p) : p(p) {
    int index = block_index();
    first_column = p.slices.take(index) * p.slice_columns;
    head = p.head_count.take(index);
    across = p.windows.tile(p.across.take(index), p.q.shape[1]);
    down = p.windows.tile(index, p.q.shape[0]);
    cells_down = p.windows.of(down), cells_across = p.windows.of(across);
    shift = 64 - leading_zeros(cells_across.size() - 1);
    end = cells_down.size() << shift;
    for (int bits = 1 << shift; bits < 64; bits *= 2) repeats |= repeats << bits;
  }

  VK_DEVICE int y_of(int row) const { return min(down.begin + row / kTileSide, down.end - 1); }
  VK_DEVICE int x_of(int row) const { return min(across.begin + row % kTileSide, across.end - 1); }
  VK_DEVICE int offset(const Tensor& x) const { return first_column * x.element_size(); }

  VK_DEVICE char* cell(const Tensor& x, int i) const {
    const int column = min(cells_across.begin + (i & ((1 << shift) - 1)), cells_across.end - 1);
    return row_at(x, cells_down.begin + (i >> shift), column, head);
  }

  VK_DEVICE const void* query(int row) const { return row_at(p.q, y_of(row), x_of(row), head); }
  VK_DEVICE void* output(int row) const { return row_at(p.out, y_of(row), x_of(row), head) + offset(p.out); }
  VK_DEVICE const void* key(int i) const { return cell(p.k, i); }
  VK_DEVICE const void* value(int i) const { return cell(p.v, i) + offset(p.v); }
  VK_DEVICE int next(int first, int) const { return first; }
  VK_DEVICE bool sees_all(int, int) const { return false; }
  VK_DEVICE float finish(int, Softmax row, bool) const { return row.reciprocal(); }

  VK_DEVICE uint64_t visible(int row, int first, uint64_t) const {
    const Interval y = p.windows.of(y_of(row)), x = p.windows.of(x_of(row));
    return keys_between((y.begin - cells_down.begin) << shift, (y.end - cells_down.begin) << shift, first) &
           keys_between(x.begin, x.end, cells_across.begin) * repeats;
  }

  VK_DEVICE Heads slice() const {
    Heads heads = p.heads;
    heads.value_dim = min(p.slice_columns, heads.value_dim - first_column);
    return heads;
  }

  static constexpr bool kScattered = false;
  static constexpr int begin = 0, rows = kTilePixels;
  const Params& p;
  Interval down, across, cells_down, cells_across;
  int first_column, head, shift, end;
  uint64_t repeats = 1;
};

template <class Core>
VK_KERNEL(Core::kThreads, Core::kBlocks) local_attention_kernel(const Params p) {
  const Neighbourhood tile(p);
  Core::attend(tile, tile.slice());
}

// Leaves a head's outputs, of type Out, in shared memory after the core's own.
template <class Core, class Out>
struct Staged : Neighbourhood {
  static constexpr int kChunkValues = sizeof(Chunk) / sizeof(Out), kRowValues = kSlice + kChunkValues;
  static constexpr int kSharedBytes = Core::kSharedBytes + kTilePixels * kRowValues * sizeof(Out);

  VK_DEVICE explicit Staged(const Params& p) : Neighbourhood(p) {}

  VK_DEVICE Out* output(int row) const {
    return reinterpret_cast<Out*>(shared_memory<char>() + Core::kSharedBytes) + row * kRowValues;
  }
};

// The block takes the heads in turn. A thread sums some columns of one pixel.
template <class Core, class Out>
VK_KERNEL(Core::kThreads, Core::kBlocks) local_logits_kernel(const Params p) {
  constexpr int kEach = kSlice * kTilePixels / Core::kThreads, kWide = Staged<Core, Out>::kChunkValues;
  Staged<Core, Out> tile(p);
  const int row = thread_index() % kTilePixels, left = thread_index() / kTilePixels * kEach;
  Out* const mine = tile.output(row) + left;
  VK_UNROLLED (int i = 0; i < kEach; i += kWide) store(reinterpret_cast<Chunk*>(mine + i), Chunk{});
  float sums[kEach] = {};
#pragma unroll 1
  for (; tile.head < p.q.shape[2]; ++tile.head) {
    Core::attend(tile, tile.slice());
    sync_block();
    VK_UNROLLED (int first = 0; first < kEach; first += kWide) {
      const Loaded<Out, kWide> share(mine + first);
      VK_UNROLLED (int i = 0; i < kWide; ++i) sums[first + i] += share[i];
    }
  }
  if (row / kTileSide >= tile.down.size() || row % kTileSide >= tile.across.size()) return;
  VK_UNROLLED (int i = 0; i < kEach; ++i) {
    if (const int n = tile.first_column + left + i; n < p.heads.value_dim)
      store(reinterpret_cast<float*>(row_at(p.out, n, tile.y_of(row), tile.x_of(row))), sums[i]);
  }
}

template <class T>
using NarrowCore = TensorCore<T, kSlice, 4, 1, 64, 3>;
using WideCore = PlainCore<4>;
static_assert(NarrowCore<Half>::kRows == kTilePixels && WideCore::kRows == kTilePixels);

bool is_tuned(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v) {
  return q.shape[3] == kSlice && v.shape[3] % kSlice == 0 && suits_tensor_cores(context, q, k, v);
}

// The blocks and the parameters of a call, in either form.
struct Call {
  Call(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, int64_t side, int64_t columns,
       int slice_columns)
      : windows(side, k.shape[0]),
        p{in_bytes(out),
          in_bytes(q),
          in_bytes(k),
          in_bytes(v),
          heads_of(q, v, out, scale_or_default({}, q.shape[3])),
          windows,
          slice_columns,
          Divisor(ceil_div(columns, slice_columns)),
          Divisor(out.ndim == 4 ? q.shape[2] : 1),
          Divisor(windows.tiles(q.shape[1]))},
        blocks(int64_t{p.slices.value()} * p.head_count.value() * p.across.value() *
               windows.tiles(q.shape[0])) {
    p.heads.value_dim = columns;
  }

  Windows windows;
  Params p;
  int64_t blocks;
};

void local_attention(Context& context, Tensor out, Tensor q, Tensor k, Tensor v, int64_t side) {
  const auto run = [&](auto core, int slice_columns) {
    using Core = decltype(core);
    const Call call(out, q, k, v, side, v.shape[3], slice_columns);
    launch(context, local_attention_kernel<Core>, call.blocks, Core::kThreads, Core::kSharedBytes, call.p);
  };
  if (!is_tuned(context, q, k, v)) return run(WideCore{}, WideCore::kSlice * WideCore::kSlices);
  dispatch_narrow(q.dtype, [&](auto type) { run(NarrowCore<decltype(type)>{}, kSlice); });
}

void local_logits(Context& context, Tensor out, Tensor q, Tensor k, Tensor v, int64_t side, int64_t count) {
  const auto run = [&](auto core, auto type) {
    using Core = decltype(core);
    using Out = decltype(type);
    const Call call(out, q, k, v, side, count, kSlice);
    launch(context, local_logits_kernel<Core, Out>, call.blocks, Core::kThreads,
           Staged<Core, Out>::kSharedBytes, call.p);
  };
  if (!is_tuned(context, q, k, v)) return run(WideCore{}, float{});
  dispatch_narrow(q.dtype, [&](auto type) { run(NarrowCore<decltype(type)>{}, type); });
}

const Export exported("local_attention", local_attention), exported_logits("local_logits", local_logits);

}  // namespace
}  // namespace vk::cuda
