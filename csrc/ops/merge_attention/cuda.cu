#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/values.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128;

struct Params {
  Tensor out, a, b, a_lse, b_lse;
  Divisor blocks, vectors;  // of a query, and of a head
};

// A thread writes N values.
template <class T, int N>
VK_KERNEL(kThreads, 4) merge_kernel(const Params p) {
  int query = block_index(), head = p.blocks.take(query) * kThreads + thread_index();
  const int d = N * p.vectors.take(head);
  if (head >= p.a.shape[1]) return;
  const Loaded<T, N> a(p.a.at<T>(query, head) + d), b(p.b.at<T>(query, head) + d);
  const float first = load(p.a_lse.at<float>(query, head)), second = load(p.b_lse.at<float>(query, head));
  const float peak = fmaxf(kLowest, fmaxf(first, second));
  const float of_a = fast_exp2((first - peak) * kLog2E), of_b = fast_exp2((second - peak) * kLog2E);
  const float scale = of_a + of_b == 0 ? 0 : 1 / (of_a + of_b);
  Pack<float, N> y;
  VK_UNROLLED (int i = 0; i < N; ++i) y[i] = fmaf(a[i], of_a, b[i] * of_b) * scale;
  store_floats(p.out.at<T>(query, head) + d, y);
}

void merge_attention(Context& context, Tensor out, Tensor a, Tensor a_lse, Tensor b, Tensor b_lse) {
  if (a.shape[1] * a.shape[2] > 1 << 30) fail("merge_attention on a GPU takes up to 2^30 values of a query");
  dispatch_vectors(a.dtype, all_aligned(4, a, b), [&](auto type, auto count) {
    const int64_t vectors = a.shape[2] / count, blocks = ceil_div(a.shape[1] * vectors, kThreads);
    launch(context, merge_kernel<decltype(type), decltype(count)::value>, a.shape[0] * blocks, kThreads, 0,
           {out, a, b, a_lse, b_lse, Divisor(blocks), Divisor(vectors)});
  });
}

const Export exported("merge_attention", merge_attention);

}  // namespace
}  // namespace vk::cuda
