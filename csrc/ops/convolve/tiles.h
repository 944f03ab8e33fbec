// What all ways of convolving share: the pixels in order, the register tile and the epilogue.
#pragma once

#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/convolve/params.h"

namespace vk::VK_ISA {

constexpr int kRows = kRegisters == 32 ? 12 : 6, kVectors = 2, kPanel = kVectors * kLanes;  // a register tile

struct Pixel {
  int64_t image, y, x;
};

// The rows of a product: the places of a batch of grids, in order.
struct Grid {
  int64_t batch, height, width;

  VK_INLINE int64_t rows() const { return batch * height * width; }
  VK_INLINE Pixel at(int64_t row) const { return {row / width / height, row / width % height, row % width}; }

  VK_INLINE void advance(Pixel& pixel) const {
    if (++pixel.x < width) return;
    pixel.x = 0;
    if (++pixel.y == height) pixel.y = 0, ++pixel.image;
  }
};

template <int Rows>
struct Sums {
  Vec values[Rows][kVectors] = {};

  // Adds one place of the summed axis: input(row) times a row of a panel.
  template <class Input>
  VK_INLINE void add(const float* weights, Input input) {
    Vec columns[kVectors];
    VK_UNROLL
    for (int v = 0; v < kVectors; ++v) columns[v] = load(weights + v * kLanes);
    VK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec word = splat(input(r));
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) values[r][v] = fma(word, columns[v], values[r][v]);
    }
  }

  // Starts rows of kPanel, or adds to them.
  VK_INLINE void flush(float* to, bool first) const {
    VK_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      const Vec sum = values[i / kVectors][i % kVectors];
      store(to + i * kLanes, first ? sum : sum + load(to + i * kLanes));
    }
  }
};

// Lane o of tile[i] is the weight of output + o for channel + i, at one tap. Past the last output, it
// repeats.
template <class T>
VK_INLINE void transpose_weights(Vec (&tile)[kLanes], const Tensor& weight, int64_t output, int64_t y,
                                 int64_t x, int64_t channel) {
  const T* from = weight.at<T>(0, y, x, channel);
  VK_UNROLL
  for (int o = 0; o < kLanes; ++o) {
    const T* row = from + min(output + o, weight.shape[0] - 1) * weight.strides[0];
    __builtin_prefetch(row + 4 * kCacheLine / sizeof(T));
    tile[o] = load(row, weight.shape[3] - channel);
  }
  transpose(tile);
}

// Writes a panel of outputs for each pixel, from rows of sums that are `stride` apart.
template <class T>
__attribute__((noinline)) void finish_panel(const ConvolveParams& params, const float* sums, int64_t stride,
                                            const Pixel* pixels, int64_t count, int64_t output) {
  const auto write = [&](auto activation, auto outputs) {
    const ConvolveParams p = params;  // a copy, which no store can change
    Vec scale[kVectors], bias[kVectors];
    int64_t left[kVectors];
    VK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      left[v] = max(0, outputs - v * kLanes);
      scale[v] = p.scale.data ? load(p.scale.at<float>(output + v * kLanes), left[v]) : splat(1.0f);
      bias[v] = p.bias.data ? load(p.bias.at<float>(output + v * kLanes), left[v]) : Vec{};
    }
    for (int64_t r = 0; r < count; ++r) {
      const auto [image, y, x] = pixels[r];
      Vec values[kVectors];
      const auto add = [&](const T* from) {
        VK_UNROLL
        for (int v = 0; v < kVectors; ++v) values[v] += load(from + v * kLanes, left[v]);
      };
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v)
        values[v] = fma(load(sums + r * stride + v * kLanes), scale[v], bias[v]);
      if (p.residual.data) add(p.residual.at<T>(image, y >> p.residual_shift, x >> p.residual_shift, output));
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) values[v] = activate(values[v], activation);
      if (p.shortcut.data) add(p.shortcut.at<T>(image, y, x, output));
      T* out = p.out.at<T>(image, y, x, output);
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) store(out + v * kLanes, values[v], left[v]);
    }
  };
  if (params.out.shape[3] - output < kPanel) return write(params.activation, params.out.shape[3] - output);
  with_count<4>(static_cast<int>(params.activation) + 1,
                [&](auto number) { write(static_cast<Activation>(number - 1), Count<kPanel>{}); });
}

}  // namespace vk::VK_ISA
