#include "cpu/layer_norm.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/conv_norm/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kPixels = 4;  // neighbours in a row, which share loads of the taps and of their inputs
constexpr int kTaps = 9;

// Lays out, for each vector of channels, the nine taps and then the bias.
template <class T>
void gather_taps(float* to, const ConvNormParams& p) {
  const int64_t n = p.x.shape[3];
  for (int64_t c = 0; c < n; c += kLanes, to += (kTaps + 1) * kLanes) {
    for (int tap = 0; tap < kTaps; ++tap) {
      T lanes[kLanes] = {};
      for (int64_t i = 0; i < min(kLanes, n - c); ++i) lanes[i] = *p.kernel.at<T>(c + i, 0, tap / 3, tap % 3);
      store(to + tap * kLanes, load(lanes));
    }
    store(to + kTaps * kLanes, load(p.conv_bias.at<T>(c), n - c));
  }
}

template <class T>
void convolve_row(const ConvNormParams& p, const LayerNorm<T>& norm, const float* all_taps, const T* zeros,
                  float* rows, int64_t image, int64_t y) {
  const int64_t height = p.x.shape[1], width = p.x.shape[2], n = p.x.shape[3], stride = round_up(n, kLanes);
  for (int64_t left = 0; left < width; left += kPixels) {
    const int64_t count = min(kPixels, width - left);
    const T* inputs[3][kPixels + 2];
    for (int64_t row = y - 1; row <= y + 1; ++row)
      for (int64_t x = left - 1; x <= left + kPixels; ++x)
        inputs[row - y + 1][x - left + 1] =
            row < 0 || row >= height || x < 0 || x >= width ? zeros : p.x.at<T>(image, row, x);
    T *const mixed = p.mixed.at<T>(image, y, left), *const normed = p.normed.at<T>(image, y, left);
    const int64_t across = p.x.strides[2];

    const auto convolve = [&](int64_t c, auto channels) {
      const float* taps = all_taps + c * (kTaps + 1);
      // The next pixels of the one input row that is not in the cache yet, and of the outputs.
      for (int i = 0; i < kPixels && c * sizeof(T) % kCacheLine == 0; ++i) {
        prefetch(inputs[2][i + 2] + kPixels * across + c, kCacheLine);
        prefetch(mixed + (kPixels + i) * n + c, kCacheLine);
        prefetch(normed + i * n + c, kCacheLine);
      }
      Vec sums[kPixels], centres[kPixels];
      for (Vec& sum : sums) sum = load(taps + kTaps * kLanes);
      VK_UNROLL
      for (int row = 0; row < 3; ++row) {
        Vec x[kPixels + 2];
        VK_UNROLL
        for (int i = 0; i < kPixels + 2; ++i) x[i] = load(inputs[row][i] + c, channels);
        VK_UNROLL
        for (int i = 0; i < kPixels; ++i) {
          for (int dx = 0; dx < 3; ++dx)
            sums[i] = fma(x[i + dx], load(taps + (3 * row + dx) * kLanes), sums[i]);
          if (row == 1) centres[i] = x[i + 1];
        }
      }
      VK_UNROLL
      for (int i = 0; i < kPixels; ++i) {
        const Vec sum = sums[i] + centres[i];
        store(rows + i * stride + c, sum);
        if (i < count) store(mixed + i * n + c, sum, channels);
      }
    };
    int64_t c = 0;
    for (; c + kLanes <= n; c += kLanes) convolve(c, Count<kLanes>{});
    if (c < n) convolve(c, n - c);
    for (int64_t i = 0; i < count; ++i) norm.apply(normed + i * n, rows + i * stride);
  }
}

}  // namespace

void conv_norm(const ConvNormParams& p) {
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t height = p.x.shape[1], n = p.x.shape[3], stride = round_up(n, kLanes);
    const LayerNorm<T> norm(p.weight, p.bias, p.eps);
    const cpu::Buffer taps((kTaps + 1) * stride), zeros(n), rows(kPixels * stride, p.threads);
    gather_taps<T>(taps.part(), p);
    memset(zeros.part(), 0, n * sizeof(T));
    parallel_for(p.threads, p.x.shape[0] * height, grain_for(p.x.shape[2] * n),
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t row = begin; row < end; ++row)
                     convolve_row(p, norm, taps.part(), reinterpret_cast<const T*>(zeros.part()),
                                  rows.part(thread), row / height, row % height);
                 });
  });
}

}  // namespace vk::VK_ISA
