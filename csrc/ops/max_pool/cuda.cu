// A block takes some channels of one output. Its warps share the window's rows, since adaptive ones are
// large.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/max_pool/params.h"

namespace vk::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps, kBatch = 4;

struct Params : MaxPool {
  Divisor parts, width, height;
};

VK_DEVICE float higher(float best, float value) { return value > best || value != value ? value : best; }

template <class T, int N>
VK_KERNEL(kThreads, 2) max_pool_kernel(const Params p) {
  int image = block_index();
  const int channel = (p.parts.take(image) * 32 + lane_index()) * N;
  const int x = p.width.take(image), y = p.height.take(image);
  const bool real = channel < p.x.shape[3];
  const MaxPool::Span rows = p.window(1, y), columns = p.window(2, x);
  Pack<float, N> best;
  VK_UNROLLED (int i = 0; i < N; ++i) best[i] = -kInfinity;
  for (int64_t row = rows.begin + warp_index(); real && row < rows.end; row += kWarps) {
    for (int64_t first = columns.begin; first < columns.end; first += kBatch) {
      Loaded<T, N> found[kBatch];
      VK_UNROLLED (int n = 0; n < kBatch; ++n)
        found[n] = {p.x.at<T>(image, row, min(first + n, columns.end - 1)) + channel};
      VK_UNROLLED (int i = 0; i < kBatch * N; ++i) best[i % N] = higher(best[i % N], found[i / N][i % N]);
    }
  }
  Pack<float, N>* const parts = shared_memory<Pack<float, N>>();
  store(parts + thread_index(), best);
  sync_block();
  if (warp_index() || !real) return;
  VK_UNROLLED (int warp = 1; warp < kWarps; ++warp) {
    const Pack<float, N> other = load(parts + 32 * warp + lane_index());
    VK_UNROLLED (int i = 0; i < N; ++i) best[i] = higher(best[i], other[i]);
  }
  store_floats<N>(p.out.at<T>(image, y, x) + channel, best);
}

void max_pool(Context& context, Tensor out, Tensor x, int64_t size, int64_t stride) {
  dispatch_vectors(x.dtype, all_aligned(4, out, x), [&](auto type, auto together) {
    const int64_t parts = ceil_div(x.shape[3], 32 * together);
    launch(context, max_pool_kernel<decltype(type), together>,
           out.shape[0] * out.shape[1] * out.shape[2] * parts, kThreads, kThreads * together * sizeof(float),
           {{out, x, size, stride}, Divisor(parts), Divisor(out.shape[2]), Divisor(out.shape[1])});
  });
}

const Export exported("max_pool", max_pool);

}  // namespace
}  // namespace vk::cuda
