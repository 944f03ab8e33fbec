#include "cpu/parallel.h"
#include "ops/add_rms_norm/params.h"

namespace vk::VK_ISA {

void add_rms_norm(const AddRmsNormParams& p) {
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t n = p.x.shape[1];
    const T* const weight = p.weight.at<T>();
    parallel_for(p.threads, p.x.shape[0], grain_for(n), [&](int64_t begin, int64_t end, int) {
      for (int64_t r = begin; r < end; ++r) {
        const T *x = p.x.at<T>(r), *residual = p.residual.data ? p.residual.at<T>(r) : nullptr;
        T *total = p.total.at<T>(r), *out = p.out.at<T>(r);
        const auto sum_at = [=](int64_t i, auto left) {
          return residual ? load(x + i, left) + load(residual + i, left) : load(x + i, left);
        };
        Vec squares{};
        for_vectors(n, [&](int64_t i, auto left) {
          const Vec sum = sum_at(i, left);
          store(total + i, sum, left);
          squares = fma(sum, sum, squares);
        });
        const float scale = 1.0f / __builtin_sqrtf(sum_all(squares)[0] / n + p.eps);
        for_vectors(n, [=](int64_t i, auto left) {
          const Vec y = sum_at(i, left) * scale;
          store(out + i, weight ? y * load(weight + i, left) : y, left);
        });
      }
    });
  });
}

}  // namespace vk::VK_ISA
