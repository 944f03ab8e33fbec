// An angle is summed in turns. Each product drops its whole turns and gets back what its rounding lost.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/values.h"
#include "ops/fourier_encode/sine.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128;

struct Params {
  Tensor out, coords, projection;
  Divisor row_blocks;
};

struct Fma {
  VK_ANYWHERE float operator()(float a, float b, float c) const { return fmaf(a, b, c); }
};

VK_DEVICE float fraction(float turns) { return turns - rintf(turns); }

VK_KERNEL(kThreads, 1) fourier_kernel(const Params p) {
  const int64_t row = p.row_blocks.quotient(block_index()), frequencies = p.projection.shape[0];
  const int64_t i = int64_t{p.row_blocks.remainder(block_index())} * kThreads + thread_index();
  if (i >= frequencies) return;
  float rest = 0;
  for (int64_t axis = 0; axis < p.coords.shape[1]; ++axis) {
    const float x = load(p.coords.at<float>(row) + axis);
    const float rate = load_float(p.projection.data, p.projection.dtype, i * p.projection.strides[0] + axis);
    const float turns = x * rate;
    rest = fraction(rest + (fraction(turns) + fmaf(x, rate, -turns)));
  }
  const float size = fabsf(rest), folded = size > 0.25f ? 0.5f - size : size;
  store(p.out.at<float>(row) + i, sine_of_turns(0.25f - size, Fma{}));
  store(p.out.at<float>(row) + frequencies + i, sine_of_turns(rest < 0 ? -folded : folded, Fma{}));
}

void fourier_encode(Context& context, Tensor out, Tensor coords, Tensor projection) {
  const int64_t row_blocks = ceil_div(projection.shape[0], kThreads);
  launch(context, fourier_kernel, coords.shape[0] * row_blocks, kThreads, 0,
         {out, coords, projection, Divisor(row_blocks)});
}

const Export exported("fourier_encode", fourier_encode);

}  // namespace
}  // namespace vk::cuda
