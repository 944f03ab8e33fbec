#pragma once

#include "cuda/reduce.h"

namespace vk::cuda {

constexpr int kHeldVectors = 8;

// How many lanes share a row: enough to leave each about four vectors, or all 32.
inline int lanes_for(int64_t channels, int vector) {
  if (channels > 1 << 30) fail("a norm takes up to 2^30 channels on a GPU, not ", channels);
  int lanes = 8;
  while (lanes < 32 && 4 * lanes * vector < channels) lanes *= 2;
  return lanes;
}

// Each group of `lanes` writes the norm of a row. read(channel, wanted) loads N values from a channel on, as
// `Loaded` does. A group that has no row passes no channels.
template <int N, class T, class Read>
VK_DEVICE void layer_norm(T* out, int channels, int lanes, const T* weight, const T* bias, float eps,
                          Read read) {
  const int first = thread_index() % lanes * N, step = lanes * N;
  const auto widened = [](const auto& loaded) {
    Pack<float, N> x;
    VK_UNROLLED (int i = 0; i < N; ++i) x[i] = loaded[i];
    return x;
  };
  decltype(read(0, false)) loaded[kHeldVectors];
  VK_UNROLLED (int i = 0; i < kHeldVectors; ++i)
    loaded[i] = read(first + i * step, first + i * step < channels);
  Pack<float, N> held[kHeldVectors];
  Loaded<T, N> gains[kHeldVectors], shifts[kHeldVectors];
  VK_UNROLLED (int i = 0; i < kHeldVectors; ++i) held[i] = widened(loaded[i]);
  VK_UNROLLED (int i = 0; i < kHeldVectors; ++i) {
    const int channel = first + i * step;
    gains[i] = {weight + channel, channel < channels}, shifts[i] = {bias + channel, channel < channels};
  }
  const auto for_each = [&](auto body) {
    VK_UNROLLED (int i = 0; i < kHeldVectors; ++i) {
      if (first + i * step < channels) body(first + i * step, held[i], gains[i], shifts[i]);
    }
    for (int channel = first + kHeldVectors * step; channel < channels; channel += step)
      body(channel, widened(read(channel, true)), Loaded<T, N>(weight + channel),
           Loaded<T, N>(bias + channel));
  };
  const auto average = [&](auto term) {
    float sum = 0;
    for_each([&](int, Pack<float, N> x, auto, auto) {
      VK_UNROLLED (int i = 0; i < N; ++i) sum += term(x[i]);
    });
    return warp_reduce<Sum>(sum, lanes) / channels;
  };
  // Rounding leaves the first mean a little off, which matters when it is large beside the spread.
  const float mean = average([](float x) { return x; });
  const float rest = average([=](float x) { return x - mean; });
  const float scale =
      1 / sqrtf(average([=](float x) { return (x - mean - rest) * (x - mean - rest); }) + eps);
  for_each([&](int channel, Pack<float, N> x, auto gain, auto shift) {
    VK_UNROLLED (int i = 0; i < N; ++i) x[i] = fmaf((x[i] - mean - rest) * scale, gain[i], shift[i]);
    store_floats(out + channel, x);
  });
}

}  // namespace vk::cuda
