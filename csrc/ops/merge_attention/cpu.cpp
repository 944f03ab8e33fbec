#include "cpu/math.h"
#include "cpu/parallel.h"
#include "ops/merge_attention/params.h"

namespace vk::VK_ISA {

void merge_attention(const MergeAttentionParams& p) {
  dispatch_float(p.a.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t heads = p.a.shape[1], dim = p.a.shape[2];
    parallel_for(p.threads, p.a.shape[0], grain_for(heads * dim), [&](int64_t begin, int64_t end, int) {
      for (int64_t query = begin; query < end; ++query) {
        for (int64_t h = 0; h < heads; ++h) {
          const Vec first = splat(*p.a_lse.at<float>(query, h)), second = splat(*p.b_lse.at<float>(query, h));
          const Vec peak = maximum(splat(kLowest), maximum(first, second));
          const Vec of_a = exp2((first - peak) * kLog2E), of_b = exp2((second - peak) * kLog2E);
          const Vec scale = of_a + of_b == 0.0f ? Vec{} : 1.0f / (of_a + of_b);
          const T *a = p.a.at<T>(query, h), *b = p.b.at<T>(query, h);
          T* out = p.out.at<T>(query, h);
          for_vectors(dim, [=](int64_t i, auto left) {
            store(out + i, fma(load(a + i, left), of_a, load(b + i, left) * of_b) * scale, left);
          });
        }
      }
    });
  });
}

}  // namespace vk::VK_ISA
