// A block for each row. The first vectors of a thread stay in registers, which is all of a row of 1024.
#include "cuda/launch.h"
#include "cuda/reduce.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128, kHeld = 2;

struct Params {
  Tensor total, out, x, residual, weight;
  float eps;
};

template <class T, int N>
struct Terms {
  Loaded<T, N> x, residual, weight;
};

template <class T, int N>
VK_KERNEL(kThreads, 4) rms_kernel(const Params p) {
  const int64_t row = block_index(), channels = p.x.shape[1], first = N * thread_index();
  const auto read = [&](int64_t c) {
    return Terms<T, N>{{p.x.at<T>(row) + c, c < channels},
                       {p.residual.at<T>(row) + c, c < channels && p.residual.ndim},
                       {p.weight.at<T>() + c, c < channels && p.weight.ndim}};
  };
  Terms<T, N> held[kHeld];
  VK_UNROLLED (int i = 0; i < kHeld; ++i) held[i] = read(first + i * N * kThreads);
  const auto for_each = [&](auto body) {
    const auto visit = [&](int64_t c, const Terms<T, N>& terms) {
      Pack<float, N> sum;
      VK_UNROLLED (int i = 0; i < N; ++i) sum[i] = terms.x[i] + terms.residual[i];
      if (c < channels) body(c, sum, terms.weight);
    };
    VK_UNROLLED (int i = 0; i < kHeld; ++i) visit(first + i * N * kThreads, held[i]);
    for (int64_t c = first + kHeld * N * kThreads; c < channels; c += N * kThreads) visit(c, read(c));
  };
  float squares = 0;
  for_each([&](int64_t c, Pack<float, N> sum, auto) {
    store_floats(p.total.at<T>(row) + c, sum);
    VK_UNROLLED (int i = 0; i < N; ++i) squares = fmaf(sum[i], sum[i], squares);
  });
  const float scale =
      1 / sqrtf(block_reduce<Sum, kThreads>(squares, shared_memory<float>()) / channels + p.eps);
  for_each([&](int64_t c, Pack<float, N> sum, auto weight) {
    VK_UNROLLED (int i = 0; i < N; ++i) sum[i] = sum[i] * scale * (p.weight.ndim ? weight[i] : 1);
    store_floats(p.out.at<T>(row) + c, sum);
  });
}

void add_rms_norm(Context& context, Tensor total, Tensor out, Tensor x, Tensor residual, Tensor weight,
                  double eps) {
  dispatch_vectors(x.dtype, all_aligned(4, x, residual, weight), [&](auto type, auto count) {
    launch(context, rms_kernel<decltype(type), decltype(count)::value>, x.shape[0], kThreads,
           kThreads / 32 * sizeof(float), {total, out, x, residual, weight, static_cast<float>(eps)});
  });
}

const Export exported("add_rms_norm", add_rms_norm);

}  // namespace
}  // namespace vk::cuda
