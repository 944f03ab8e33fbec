// A warp for each cell, and four channels for each lane.
#include "cuda/divisor.h"
#include "cuda/reduce.h"
#include "ops/pixel_linear/cuda_activation.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32, kBatch = 4;

struct Params {
  Tensor out, residual_out, x, residual;
  GroupNorm norm;
  int cells;
  Divisor width, factor;
};

template <class T>
VK_KERNEL(kThreads, 4) pixel_pool_kernel(const Params p) {
  int y = block_index() * kWarps + warp_index();
  if (y >= p.cells) return;
  const int x = p.width.take(y), channel = 4 * lane_index(), factor = p.factor.value(),
            pixels = factor * factor;
  const NormedSilu<T> activate(p.norm, channel);
  Pack<float, 4> sums[2] = {};
  for (int first = 0; first < pixels; first += kBatch) {
    Loaded<T, 4> in[kBatch], residual[kBatch];
    VK_UNROLLED (int n = 0; n < kBatch; ++n) {
      const int row = y * factor + p.factor.quotient(first + n),
                column = x * factor + p.factor.remainder(first + n);
      in[n] = {p.x.at<T>(row, column) + channel, first + n < pixels};
      residual[n] = {p.residual.at<T>(row, column) + channel, first + n < pixels};
    }
    VK_UNROLLED (int i = 0; i < 4; ++i) {
      float part[2] = {};
      VK_UNROLLED (int n = 0; n < kBatch; ++n) {
        part[0] += first + n < pixels ? activate(in[n][i], i) : 0;
        part[1] += residual[n][i];
      }
      sums[0][i] += part[0], sums[1][i] += part[1];
    }
  }
  const float share = 1.0f / pixels;
  VK_UNROLLED (int i = 0; i < 4; ++i) sums[0][i] *= share, sums[1][i] *= share;
  store_floats<4>(p.out.at<T>(y, x) + channel, sums[0]);
  store_floats<4>(p.residual_out.at<T>(y, x) + channel, sums[1]);
}

void pixel_pool(Context& context, Tensor out, Tensor residual_out, Tensor x, Tensor moments, Tensor gain,
                Tensor bias, double eps, Tensor residual, int64_t factor) {
  if (x.shape[0] * x.shape[1] > INT32_MAX - kThreads)
    fail("pixel_pool takes fewer than 2^31 pixels on a GPU");
  expect_aligned_maps(x, residual);
  const int cells = out.shape[0] * out.shape[1];
  const GroupNorm norm{moments, gain, bias, static_cast<float>(eps)};
  dispatch_float(x.dtype, [&](auto type) {
    launch(context, pixel_pool_kernel<decltype(type)>, ceil_div(cells, kWarps), kThreads, 0,
           {out, residual_out, x, residual, norm, cells, Divisor(out.shape[1]), Divisor(factor)});
  });
}

const Export exported("pixel_pool", pixel_pool);

}  // namespace
}  // namespace vk::cuda
