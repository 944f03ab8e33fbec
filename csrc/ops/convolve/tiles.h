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

// Calls body(vector, its address, elements left) over a panel of x for each pixel.
template <class T, class Outputs, class Body>
VK_INLINE void for_panel(const Tensor& x, int shift, const Pixel* pixels, int64_t count, int64_t output,
                         Outputs outputs, Body body) {
  T* const first = x.at<T>() + output;
  const int64_t image = x.strides[0], down = x.strides[1], across = x.strides[2];
  for (int64_t r = 0; r < count; ++r) {
    T* const row =
        first + pixels[r].image * image + (pixels[r].y >> shift) * down + (pixels[r].x >> shift) * across;
    VK_UNROLL
    for (int v = 0; v < kVectors; ++v) body(r * kVectors + v, row + v * kLanes, max(0, outputs - v * kLanes));
  }
}

constexpr int kMostPixels = 16;

// Writes a panel of outputs for each pixel, from rows of sums that are `stride` apart. Each step is a loop of
// its own, since one long chain for each vector would leave the processor waiting.
template <class T>
__attribute__((noinline)) void finish_panel(const ConvolveParams& p, const float* sums, int64_t stride,
                                            const Pixel* pixels, int64_t count, int64_t output) {
  const auto write = [=, &p](auto outputs) {
    Vec values[kMostPixels * kVectors], divisors[kMostPixels * kVectors];
    const auto add = [&](int64_t i, const T* from, int64_t left) { values[i] += load(from, left); };
    VK_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t left = max(0, outputs - v * kLanes), first = output + v * kLanes;
      const Vec scale = p.scale.data ? load(p.scale.at<float>() + first, left) : splat(1.0f);
      const Vec bias = p.bias.data ? load(p.bias.at<float>() + first, left) : Vec{};
      for (int64_t r = 0; r < count; ++r)
        values[r * kVectors + v] = fma(load(sums + r * stride + v * kLanes), scale, bias);
    }
    if (p.residual.data) for_panel<T>(p.residual, p.residual_shift, pixels, count, output, outputs, add);
    if (p.activation == Activation::silu) {
      for (int64_t i = 0; i < count * kVectors; ++i) divisors[i] = sigmoid_divisor(values[i]);
      for (int64_t i = 0; i < count * kVectors; ++i) values[i] /= divisors[i];
    } else if (const Activation activation = p.activation; activation != Activation::none) {
      for (int64_t i = 0; i < count * kVectors; ++i) values[i] = activate(values[i], activation);
    }
    if (p.shortcut.data) for_panel<T>(p.shortcut, 0, pixels, count, output, outputs, add);
    for_panel<T>(p.out, 0, pixels, count, output, outputs,
                 [&](int64_t i, T* to, int64_t left) { store(to, values[i], left); });
  };
  p.out.shape[3] - output < kPanel ? write(p.out.shape[3] - output) : write(Count<kPanel>{});
}

}  // namespace vk::VK_ISA
