// The maps are read a whole row at a time, in address order, into one row of sums.
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/pixel_linear/cpu_activation.h"
#include "ops/pixel_pool/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kAheadBytes = 4096;  // the processor's own prefetcher stops at each small page

template <class T>
void pool_row(const PixelPoolParams& p, const NormedSilu<T>& activate, int64_t y, float* sums) {
  const int64_t width = p.out.shape[1], factor = p.factor;
  const auto fetch = [](const T* from) {
    prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + kAheadBytes), kCacheLine);
  };
  for (int64_t row = 0; row < factor; ++row) {
    for (int64_t x = 0; x < width; ++x) {
      // A cell's row is summed on its own first, which keeps the rounding small.
      Vec part[2][kMapChannels / kLanes] = {};
      for (int64_t column = x * factor; column < (x + 1) * factor; ++column) {
        const T *in = p.x.at<T>(y * factor + row, column),
                *residual = p.residual.at<T>(y * factor + row, column);
        VK_UNROLL
        for (int i = 0; i < kMapChannels; i += kLanes) {
          if (i * sizeof(T) % kCacheLine == 0) fetch(in + i), fetch(residual + i);
          part[0][i / kLanes] += activate(load(in + i), i);
          part[1][i / kLanes] += load(residual + i);
        }
      }
      T* const outs[] = {p.out.at<T>(y, x), p.residual_out.at<T>(y, x)};
      const float share = 1.0f / (factor * factor);
      VK_UNROLL
      for (int map = 0; map < 2; ++map) {
        float* const kept = sums + (2 * x + map) * kMapChannels;
        VK_UNROLL
        for (int i = 0; i < kMapChannels; i += kLanes) {
          const Vec sum = row ? load(kept + i) + part[map][i / kLanes] : part[map][i / kLanes];
          row + 1 < factor ? store(kept + i, sum) : store(outs[map] + i, sum * share);
        }
      }
    }
  }
}

}  // namespace

void pixel_pool(const PixelPoolParams& p) {
  const cpu::Buffer sums(2 * p.out.shape[1] * kMapChannels, p.threads);
  dispatch_float(p.x.dtype, [&](auto type) {
    const NormedSilu<decltype(type)> activate(p.norm);
    parallel_for(p.threads, p.out.shape[0], 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t y = begin; y < end; ++y) pool_row(p, activate, y, sums.part(thread));
    });
  });
}

}  // namespace vk::VK_ISA
