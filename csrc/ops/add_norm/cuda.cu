#include "cuda/launch.h"
#include "cuda/layer_norm.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128;

struct Params {
  Tensor out, x, residual, weight, bias;
  float eps;
  int lanes;
};

template <class T, int N>
VK_KERNEL(kThreads, 4) add_norm_kernel(const Params p) {
  const int64_t row = int64_t{block_index()} * (kThreads / p.lanes) + thread_index() / p.lanes;
  const T *const x = p.x.at<T>(row), *const residual = p.residual.at<T>(row);
  const auto sum = [&](int channel) {
    Pack<float, N> values = load_floats<N>(x + channel);
    const Pack<float, N> added = p.residual.ndim ? load_floats<N>(residual + channel) : Pack<float, N>{};
    VK_UNROLLED (int i = 0; i < N; ++i) values[i] += added[i];
    return values;
  };
  layer_norm<N>(p.out.at<T>(row), row < p.x.shape[0] ? p.x.shape[1] : 0, p.lanes, p.weight.at<T>(0),
                p.bias.at<T>(0), p.eps, sum);
}

void add_norm(Context& context, Tensor out, Tensor x, Tensor residual, Tensor weight, Tensor bias,
              double eps) {
  dispatch_vectors(x.dtype, all_aligned(4, x, residual, weight, bias), [&](auto type, auto count) {
    const int lanes = lanes_for(x.shape[1], count);
    launch(context, add_norm_kernel<decltype(type), decltype(count)::value>,
           ceil_div(x.shape[0], kThreads / lanes), kThreads, 0,
           {out, x, residual, weight, bias, static_cast<float>(eps), lanes});
  });
}

const Export exported("add_norm", add_norm);

}  // namespace
}  // namespace vk::cuda
