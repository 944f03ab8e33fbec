// A row of outputs takes its maxima down the columns first, and then across.
#include "cpu/parallel.h"
#include "ops/max_pool/params.h"

namespace vk::VK_ISA {
namespace {

// Over `count` rows of n that are `stride` apart. A NaN wins.
template <class To, class From>
VK_INLINE void write_maxima(To* to, const From* from, int64_t stride, int64_t count, int64_t n) {
  for_vectors(n, [=](int64_t i, auto left) {
    Vec best = load(from + i, left);
    Ints unordered = {};
    for (int64_t row = 1; row < count; ++row) {
      const Vec value = load(from + row * stride + i, left);
      best = maximum(value, best), unordered |= value != value;
    }
    store(to + i, (Vec)((Ints)best | unordered), left);
  });
}

}  // namespace

void max_pool(const MaxPoolParams& p) {
  const int64_t height = p.out.shape[1], channels = p.x.shape[3], line = p.x.shape[2] * channels;
  const cpu::Buffer lines(line, p.threads);
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_for(p.threads, p.out.shape[0] * height, grain_for(line),
                 [&](int64_t begin, int64_t end, int thread) {
                   float* const maxima = lines.part(thread);
                   for (int64_t row = begin; row < end; ++row) {
                     const int64_t image = row / height, y = row % height;
                     const auto [top, bottom] = p.window(1, y);
                     for (int64_t x = 0; x < p.x.shape[2]; ++x)
                       write_maxima(maxima + x * channels, p.x.at<T>(image, top, x), p.x.strides[1],
                                    bottom - top, channels);
                     for (int64_t x = 0; x < p.out.shape[2]; ++x) {
                       const auto [left, right] = p.window(2, x);
                       write_maxima(p.out.at<T>(image, y, x), maxima + left * channels, channels,
                                    right - left, channels);
                     }
                   }
                 });
  });
}

}  // namespace vk::VK_ISA
