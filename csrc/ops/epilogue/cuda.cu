// A thread for each 16 bytes of a pixel. It reads all that it needs before it writes, so `out` may be an
// input.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "ops/epilogue/cuda_activation.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 256;

struct Params {
  Tensor out, y, scale, bias, residual, shortcut;
  Activation activation;
  int residual_shift;
  Divisor groups, width, height;
};

template <class T, int N>
VK_KERNEL(kThreads, 4) epilogue_kernel(const Params p) {
  constexpr int kFloats = N < 4 ? N : 4;
  int image = block_index() * kThreads + thread_index();
  const int channel = N * p.groups.take(image), x = p.width.take(image), y = p.height.take(image);
  if (image >= p.out.shape[0]) return;
  const auto at = [&](const Tensor& map, int shift = 0) {
    return reinterpret_cast<T*>(row_at(map, image, y >> shift, x >> shift)) + channel;
  };
  const Loaded<T, N> sums(at(p.y)), residual(at(p.residual, p.residual_shift), p.residual.ndim),
      shortcut(at(p.shortcut), p.shortcut.ndim);
  Pack<float, N> results;
  VK_UNROLLED (int first = 0; first < N; first += kFloats) {
    const Loaded<float, kFloats> scale(p.scale.at<float>() + channel + first, p.scale.ndim),
        bias(p.bias.at<float>() + channel + first, p.bias.ndim);
    VK_UNROLLED (int i = 0; i < kFloats; ++i)
      results[first + i] = fmaf(sums[first + i], p.scale.ndim ? scale[i] : 1, bias[i]) + residual[first + i];
  }
  activate(results, p.activation);
  VK_UNROLLED (int i = 0; i < N; ++i) results[i] += shortcut[i];
  store_floats<N>(at(p.out), results);
}

void epilogue(Context& context, Tensor out, Tensor y, Tensor scale, Tensor bias, Tensor residual,
              Tensor shortcut, std::string activation) {
  dispatch_float(out.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kWidest = 16 / sizeof(T);
    const bool aligned = all_aligned(kWidest, out, y, residual, shortcut) && all_aligned(4, scale, bias);
    const int64_t groups = out.shape[3] / (aligned ? kWidest : 1);
    const int64_t threads = out.shape[0] * out.shape[1] * out.shape[2] * groups;
    if (threads > INT32_MAX - kThreads) fail("the epilogue needs 2^31 threads or more; split the batch");
    launch(context, aligned ? epilogue_kernel<T, kWidest> : epilogue_kernel<T, 1>,
           ceil_div(threads, kThreads), kThreads, 0,
           {in_bytes(out), in_bytes(y), scale, bias, in_bytes(residual), in_bytes(shortcut),
            activation_named(activation), residual.ndim && residual.shape[1] != out.shape[1], Divisor(groups),
            Divisor(out.shape[2]), Divisor(out.shape[1])});
  });
}

const Export exported("epilogue", epilogue);

}  // namespace
}  // namespace vk::cuda
