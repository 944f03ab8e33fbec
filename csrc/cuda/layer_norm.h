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

// Each group of `lanes` writes the norm of a row, whose N values from a channel on are read(channel). A
// group that has no row passes no channels.
template <int N, class T, class Read>
VK_DEVICE void layer_norm(T* out, int channels, int lanes, const T* weight, const T* bias, float eps,
                          Read read) {
  const int first = thread_index() % lanes * N, step = lanes * N;
  Pack<float, N> held[kHeldVectors];
  VK_UNROLLED (int i = 0; i < kHeldVectors; ++i) {
    held[i] = first + i * step < channels ? read(first + i * step) : Pack<float, N>{};
  }
  const auto for_each = [&](auto body) {
    VK_UNROLLED (int i = 0; i < kHeldVectors; ++i) {
      if (first + i * step < channels) body(first + i * step, held[i]);
    }
    for (int channel = first + kHeldVectors * step; channel < channels; channel += step)
      body(channel, read(channel));
  };
  const auto average = [&](auto term) {
    float sum = 0;
    for_each([&](int, Pack<float, N> x) {
      VK_UNROLLED (int i = 0; i < N; ++i) sum += term(x[i]);
    });
    return warp_reduce<Sum>(sum, lanes) / channels;
  };
  // Rounding leaves the first mean a little off, which matters when it is large beside the spread.
  const float mean = average([](float x) { return x; });
  const float rest = average([=](float x) { return x - mean; });
  const float scale =
      1 / sqrtf(average([=](float x) { return (x - mean - rest) * (x - mean - rest); }) + eps);
  for_each([&](int channel, Pack<float, N> x) {
    const Pack<float, N> gain = load_floats<N>(weight + channel), shift = load_floats<N>(bias + channel);
    VK_UNROLLED (int i = 0; i < N; ++i) x[i] = fmaf((x[i] - mean - rest) * scale, gain[i], shift[i]);
    store_floats(out + channel, x);
  });
}

}  // namespace vk::cuda
