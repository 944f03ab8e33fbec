// The two passes around cuBLAS's int8 GEMM.
#pragma once

#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/epilogue/cuda_activation.h"

namespace vk::cuda::rounded {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

struct RoundParams {
  Tensor levels, steps, x;
};

// A warp for each row, which it reads again from the cache.
template <class T, int N>
VK_KERNEL(kThreads, 4) round_kernel(const RoundParams p) {
  const int64_t row = int64_t{block_index()} * kWarps + warp_index();
  const int inputs = p.x.shape[1];
  const bool real = row < p.x.shape[0];
  if (row >= p.levels.shape[0]) return;
  float top = 0, poison = 0;
#pragma unroll 4
  for (int first = N * lane_index(); real && first < inputs; first += 32 * N) {
    const Loaded<T, N> x(p.x.at<T>(row) + first);
    VK_UNROLLED (int i = 0; i < N; ++i) top = fmaxf(top, fabsf(x[i])), poison = fmaf(x[i], 0, poison);
  }
  const float peak = warp_reduce<Sum>(poison) + warp_reduce<Max>(top);
  const float factor = peak >= 1e-30f ? 127 / peak : 0;
  if (real && lane_index() == 0) store(p.steps.at<float>(row), peak / 127);
#pragma unroll 4
  for (int first = N * lane_index(); first < inputs; first += 32 * N) {
    const Loaded<T, N> x(p.x.at<T>(row) + first, real);
    Pack<int8_t, N> levels;
    VK_UNROLLED (int i = 0; i < N; ++i)
      levels[i] = real && factor ? static_cast<int>(rintf(x[i] * factor)) : 0;
    store(reinterpret_cast<Pack<int8_t, N>*>(p.levels.at<int8_t>(row) + first), levels);
  }
}

inline void round_rows(Context& context, Tensor levels, Tensor steps, Tensor x) {
  dispatch_vectors(x.dtype, all_aligned(4, levels, x), [&](auto type, auto count) {
    launch(context, round_kernel<decltype(type), decltype(count)::value>, ceil_div(levels.shape[0], kWarps),
           kThreads, 0, {levels, steps, x});
  });
}

struct ScaleParams {
  Tensor out, sums, steps, scale, bias, residual;
  Activation activation;
  Divisor groups;
};

// A thread for each N outputs of a row.
template <class T, int N>
VK_KERNEL(kThreads, 4) scale_kernel(const ScaleParams p) {
  int row = block_index() * kThreads + thread_index();
  const int first = N * p.groups.take(row);
  if (row >= p.out.shape[0]) return;
  const Pack<int32_t, N> sums = load_pack<N>(p.sums.at<int32_t>(row) + first);
  const float step = load(p.steps.at<float>(row));
  const Loaded<float, N> scale(p.scale.at<float>() + first);
  const Loaded<T, N> bias(p.bias.at<T>() + first, p.bias.ndim),
      residual(p.residual.at<T>(row) + first, p.residual.ndim);
  Pack<float, N> y;
  VK_UNROLLED (int i = 0; i < N; ++i) y[i] = fmaf(step * sums[i], scale[i], bias[i]) + residual[i];
  activate(y, p.activation);
  store_floats<N>(p.out.at<T>(row) + first, y);
}

inline void int8_epilogue(Context& context, Tensor out, Tensor sums, Tensor steps, Tensor scale, Tensor bias,
                          Tensor residual, std::string activation) {
  dispatch_vectors(out.dtype, all_aligned(4, out, sums, scale, bias, residual), [&](auto type, auto count) {
    constexpr int N = decltype(count)::value;
    const int64_t threads = out.shape[0] * out.shape[1] / N;
    if (threads > INT32_MAX - kThreads) fail("the epilogue needs 2^31 threads or more; split the batch");
    launch(
        context, scale_kernel<decltype(type), N>, ceil_div(threads, kThreads), kThreads, 0,
        {out, sums, steps, scale, bias, residual, activation_named(activation), Divisor(out.shape[1] / N)});
  });
}

}  // namespace vk::cuda::rounded
