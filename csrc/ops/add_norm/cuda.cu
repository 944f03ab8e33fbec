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
struct Terms {
  Loaded<T, N> x, residual;

  VK_DEVICE float operator[](int i) const { return x[i] + residual[i]; }
};

template <class T, int N>
VK_KERNEL(kThreads, sizeof(T) == 2 ? 4 : 3) add_norm_kernel(const Params p) {
  const int64_t row = int64_t{block_index()} * (kThreads / p.lanes) + thread_index() / p.lanes;
  const T *const x = p.x.at<T>(row), *const residual = p.residual.at<T>(row);
  const auto sum = [&](int channel, bool wanted) {
    return Terms<T, N>{{x + channel, wanted}, {residual + channel, wanted && p.residual.ndim}};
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
