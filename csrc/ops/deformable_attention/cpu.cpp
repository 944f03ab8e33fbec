#include "cpu/parallel.h"
#include "ops/deformable_attention/cpu_corners.h"

namespace vk::VK_ISA {
namespace {

// Adds the first `count` samples to Vectors vectors of channels, from channel d on.
template <int Vectors, class T, class Left>
VK_INLINE void add_samples(float* totals, const CornerRows<T>& rows, const float (&weights)[4][kLanes],
                           int count, int64_t d, Left left) {
  constexpr int kChains = Vectors > 2 ? 2 : 4;
  Vec sums[kChains][Vectors] = {};
  for (int pair = 0; pair < count; pair += 2) {
    VK_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int corner = i % 4, lane = (pair & (kLanes - 2)) + i / 4;
      const T* const row = rows(corner, lane) + d;
      VK_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[i % kChains][v] =
            fma(splat(weights[corner][lane]), load(row + v * kLanes, left), sums[i % kChains][v]);
    }
  }
  VK_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    Vec sum = sums[0][v] + sums[1][v];
    if constexpr (kChains == 4) sum += sums[2][v] + sums[3][v];
    store(totals + d + v * kLanes, load(totals + d + v * kLanes) + sum);
  }
}

template <class T>
VK_INLINE void attend(T* out, const Sampler& sampler, const Tensor& value, int64_t image, int64_t query,
                      int64_t head, float* totals) {
  constexpr int kVectors = kLanes == 16 ? 2 : 4;
  const int64_t dim = value.shape[3];
  sampler.for_each(image, query, head,
                   [&](int64_t, int count, const Maps&, const Corners& corners, Vec weight) {
                     const CornerRows<T> rows(corners, value, image, head);
                     alignas(64) float weights[4][kLanes];
                     VK_UNROLL
                     for (int c = 0; c < 4; ++c) store(weights[c], corners.weight(c) * weight);
                     int64_t d = 0;
                     for (; d + kVectors * kLanes <= dim; d += kVectors * kLanes)
                       add_samples<kVectors>(totals, rows, weights, count, d, Count<kLanes>{});
                     for (; d < dim; d += kLanes) add_samples<1>(totals, rows, weights, count, d, dim - d);
                   });
  for (int64_t d = 0; d < dim; d += kLanes) {
    store(out + d, load(totals + d), dim - d);
    store(totals + d, Vec{});
  }
}

}  // namespace

void deformable_attention(const DeformableAttentionParams& p) {
  const Sampler sampler(p.sampling);
  const Tensor& value = p.sampling.value;
  const int64_t queries = p.out.shape[1], heads = p.out.shape[2];
  const int64_t grain = grain_for(heads * p.sampling.weights.shape[3] * value.shape[3]);
  dispatch_float(value.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.threads, p.out.shape[0] * queries, grain, [&](int64_t begin, int64_t end, int) {
      alignas(64) float totals[kMostChannels] = {};
      for (int64_t item = begin; item < end; ++item) {
        const int64_t image = item / queries, query = item % queries;
        for (int64_t head = 0; head < heads; ++head)
          attend(p.out.at<T>(image, query, head), sampler, value, image, query, head, totals);
      }
    });
  });
}

}  // namespace vk::VK_ISA
