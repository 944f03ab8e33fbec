#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/values.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 256;

struct Params {
  Tensor out, x;
  Divisor blocks;  // of a row
};

// A thread writes N values.
template <class T, int N>
VK_KERNEL(kThreads, 4) gate_kernel(const Params p) {
  int row = block_index();
  const int64_t first = N * (int64_t{p.blocks.take(row)} * kThreads + thread_index());
  if (first >= p.out.shape[1]) return;
  const Loaded<T, N> low(p.x.at<T>(row) + 2 * first), high(p.x.at<T>(row) + 2 * first + N);
  const auto input = [&](int i) { return i < N ? low[i % N] : high[i % N]; };
  Pack<float, N> y;
  VK_UNROLLED (int i = 0; i < N; ++i) {
    const float gate = activate(input(2 * i), Activation::relu);
    y[i] = gate * gate * input(2 * i + 1);
  }
  store_floats(p.out.at<T>(row) + first, y);
}

void squared_relu_gate(Context& context, Tensor out, Tensor x) {
  dispatch_vectors(x.dtype, all_aligned(4, out, x), [&](auto type, auto count) {
    const int64_t blocks = ceil_div(out.shape[1], count * kThreads);
    launch(context, gate_kernel<decltype(type), decltype(count)::value>, x.shape[0] * blocks, kThreads, 0,
           {out, x, Divisor(blocks)});
  });
}

const Export exported("squared_relu_gate", squared_relu_gate);

}  // namespace
}  // namespace vk::cuda
