// What both ways of convolving share. A block of the weight is transposed into the second-level cache, and
// strips of a few rows of inputs pass through the first. Nothing packed outlives the call.
#pragma once

#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/tile.h"
#include "ops/convolve/params.h"

namespace vk::VK_ISA {

constexpr int kRows = kRegisters == 32 ? 12 : 6, kVectors = 2, kPanel = kVectors * kLanes;  // a register tile
constexpr int kBlockDepth = 512, kBlockOutputs = 128;
constexpr int kStripStride = kBlockDepth + 2 * 16;  // room to overrun by a vector, and no two rows in one set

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

// Some rows and outputs of a product, and one thread's memory for them.
struct Block {
  int64_t first_row, end_row, first_output, outputs;
  float *weights, *strip, *sums;

  VK_INLINE int64_t panels() const { return ceil_div(outputs, kPanel); }

  // Lays the weights out as [panel][depth][output in the panel]. fill(to, output) writes one output's.
  template <class Fill>
  __attribute__((noinline)) void load_weights(int64_t depth, Fill fill) const {
    for (int64_t o = 0; o < round_up(outputs, kPanel); o += kLanes) {
      for (int i = 0; i < kLanes; ++i) fill(strip + i * kStripStride, first_output + min(o + i, outputs - 1));
      float* panel = weights + o / kPanel * depth * kPanel + o % kPanel;
      for (int64_t k = 0; k < depth; k += kLanes) {
        Vec tile[kLanes];
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) tile[i] = load(strip + i * kStripStride + k);
        transpose(tile);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i)
          if (k + i < depth) store(panel + (k + i) * kPanel, tile[i]);
      }
    }
  }

  // Adds the product of the strip and a panel to kRows rows of sums, or with `first` starts them.
  __attribute__((noinline)) void multiply(float* rows, int64_t panel, int64_t depth, bool first) const {
    tile_product<float, kVectors, kRows>(strip, kStripStride, 1, weights + panel * depth * kPanel, kPanel,
                                         depth, [=](int r, int v, Vec sum) {
                                           float* to = rows + r * kBlockOutputs + panel * kPanel + v * kLanes;
                                           store(to, first ? sum : sum + load(to));
                                         });
  }

  // Writes a pixel's outputs from their sums.
  template <class T>
  __attribute__((noinline)) void finish(const ConvolveParams& p, const float* row, const Pixel& at) const {
    T* out = p.out.at<T>(at.image, at.y, at.x, first_output);
    const T* residual = p.residual.data ? p.residual.at<T>(at.image, at.y >> p.residual_shift, at.x >> p.residual_shift, first_output) : nullptr;
    const T* shortcut = p.shortcut.data ? p.shortcut.at<T>(at.image, at.y, at.x, first_output) : nullptr;
    const float* scale = p.scale.data ? p.scale.at<float>(first_output) : nullptr;
    const float* bias = p.bias.data ? p.bias.at<float>(first_output) : nullptr;
    with_count<4>(static_cast<int>(p.activation) + 1, [&](auto number) {
      for_vectors(outputs, [=](int64_t i, auto left) {
        Vec y = load(row + i);
        if (scale) y *= load(scale + i, left);
        if (bias) y += load(bias + i, left);
        if (residual) y += load(residual + i, left);
        y = activate(y, static_cast<Activation>(number - 1));
        store(out + i, shortcut ? y + load(shortcut + i, left) : y, left);
      });
    });
  }
};

// Calls body(block) over a product. A block has up to most_rows rows, and sums for kRows rows plus
// sums_per_row for each of its own.
template <class Body>
void for_blocks(const ConvolveParams& p, int64_t rows, int64_t most_rows, int64_t sums_per_row, Body body) {
  const int64_t outputs = p.out.shape[3], across = ceil_div(outputs, kBlockOutputs);
  // Blocks are as tall as they can be, since each transposes the weight again, yet share out evenly.
  int64_t down = ceil_div(rows, most_rows);
  while (down * across % p.threads && down * across < 8 * p.threads && rows > 96 * down) ++down;
  const int64_t height = round_up(ceil_div(rows, down), kRows);
  const cpu::Buffer weights(kBlockDepth * kBlockOutputs, p.threads),
      strips(max(kRows, kLanes) * kStripStride, p.threads);
  const cpu::Buffer sums((kRows + sums_per_row * height) * kBlockOutputs, p.threads);
  parallel_for(p.threads, ceil_div(rows, height) * across, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t row = item / across * height, output = item % across * kBlockOutputs;
      body(Block{row, min(rows, row + height), output, min(kBlockOutputs, outputs - output),
                 weights.part(thread), strips.part(thread), sums.part(thread)});
    }
  });
}

}  // namespace vk::VK_ISA
