#include "ops/deformable_attention/cuda_corners.h"

namespace vk::cuda {
namespace {

struct Params {
  Tensor out;
  Sampler sampler;
};

template <class T, int N>
VK_KERNEL(kSampleThreads, 4) deformable_kernel(const Params p) {
  const Sampler& s = p.sampler;
  const SampleGroup group(s);
  for (int start = 0; start < s.dim; start += N * s.lanes()) {
    const int channel = start + N * group.lane;
    Pack<float, N> sums;
    VK_UNROLLED (int n = 0; n < N; ++n) sums[n] = group.spoiled ? kNan : 0;
    for (int first = 0; first < s.samples; first += s.lanes()) {
      const auto add = [&](int, Pack<int, 4> keys, Pack<float, 4> weights) {
        Loaded<T, N> rows[4];
        VK_UNROLLED (int c = 0; c < 4; ++c) rows[c] = group.values<T, N>(keys[c], channel);
        VK_UNROLLED (int n = 0; n < N; ++n) {
          float sample = weights[0] * rows[0][n];
          VK_UNROLLED (int c = 1; c < 4; ++c) sample = fmaf(weights[c], rows[c][n], sample);
          sums[n] += sample;
        }
      };
      group.exchange(group.corners(first + group.lane), s.samples - first, add);
    }
    if (group.real && channel < s.dim)
      store_floats(p.out.at<T>(group.image, group.query, group.head) + channel, sums);
  }
}

void deformable_attention(Context& context, Tensor out, Tensor value, Tensor shapes, Tensor locations,
                          Tensor weights) {
  dispatch_vectors(value.dtype, all_aligned(4, value, out), [&](auto type, auto width) {
    const Params p{out, {value, shapes, locations, weights, width}};
    launch(context, deformable_kernel<decltype(type), width>, p.sampler.blocks(), kSampleThreads,
           sizeof(SampleGroup::Shared), p);
  });
}

const Export exported("deformable_attention", deformable_attention);

}  // namespace
}  // namespace vk::cuda
