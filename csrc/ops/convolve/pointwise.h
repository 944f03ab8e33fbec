// A linear layer in float32. Its rows need neither gathering nor widening, so they are read where they lie,
// and a tile's sums go from registers straight to the output.
#pragma once

#include "ops/convolve/tiles.h"

namespace vk::VK_ISA {

class PointwiseConvolution {
 public:
  // Narrower vectors gain little by it. The output holds the sums between slices, so it cannot also be the
  // residual of a deep layer.
  static bool suits(const ConvolveParams& p) {
    return kLanes == 16 && p.x.dtype == DType::float32 && p.weight.shape[1] * p.weight.shape[2] == 1 &&
           p.stride == 1 && !p.residual_shift && p.x.shape[0] * p.x.shape[1] == 1 &&
           (p.x.shape[3] <= kDepth || p.residual.data != p.out.data);
  }

  explicit PointwiseConvolution(const ConvolveParams& p)
      : p_(p),
        rows_(p.x.shape[2]),
        inputs_(p.x.shape[3]),
        outputs_(p.out.shape[3]),
        depth_(round_up(ceil_div(inputs_, ceil_div(inputs_, kDepth)), 16)) {}

  void run() const {
    const int64_t across = ceil_div(outputs_, kOutputs);
    // Each band of rows transposes the weight again, so there are only as many as even shares need.
    int64_t down = 1;
    while (down * across % p_.threads && down * across < 8 * p_.threads && rows_ > 96 * down) ++down;
    const int64_t height = round_up(ceil_div(rows_, down), kHeight);
    const cpu::Buffer weights(depth_ * kOutputs, p_.threads);
    parallel_for(p_.threads, ceil_div(rows_, height) * across, 1,
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t item = begin; item < end; ++item) {
                     const int64_t row = item / across * height;
                     for (int64_t first = 0; first < inputs_; first += depth_)
                       multiply_block(weights.part(thread), row, min(rows_, row + height),
                                      item % across * kOutputs, first);
                   }
                 });
  }

 private:
  static constexpr int kHeight = 6, kWidth = 4, kColumns = kWidth * kLanes;  // a register tile
  static constexpr int kDepth = 1024, kOutputs = 128;                        // a block of the weight
  static constexpr int kLine = kCacheLine / sizeof(float), kAhead = 8;       // lines, or rows of a panel

  void multiply_block(float* weights, int64_t first_row, int64_t end_row, int64_t output,
                      int64_t first) const {
    const int64_t depth = min(depth_, inputs_ - first), outputs = min(kOutputs, outputs_ - output);
    for (int64_t o = 0; o < round_up(outputs, kColumns); o += kLanes)
      load_weights(weights + o / kColumns * depth_ * kColumns + o % kColumns, output + o, first, depth);
    for (int64_t row = first_row; row < end_row; row += kHeight)
      for (int64_t o = 0; o < outputs; o += kColumns)
        with_count<kHeight>(end_row - row, [&](auto rows) {
          multiply_tile<rows>(weights + o * depth_, row, output + o, first, depth, o / kColumns);
        });
  }

  // Transposes a vector of outputs into a panel of [depth][kColumns].
  __attribute__((noinline)) void load_weights(float* to, int64_t output, int64_t first, int64_t depth) const {
    const float* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = p_.weight.at<float>(min(output + i, outputs_ - 1)) + first;
    for (int64_t k = 0; k < depth; k += kLanes) {
      Vec tile[kLanes];
      VK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        prefetch(rows[i] + k + kAhead * kLine, kCacheLine);
        tile[i] = load(rows[i] + k, depth - k);
      }
      transpose(tile);
      VK_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to + (k + i) * kColumns, tile[i]);
    }
  }

  // Meanwhile it fetches its outputs, and its panel's share of the next rows of inputs.
  template <int Rows>
  __attribute__((noinline)) void multiply_tile(const float* weights, int64_t row, int64_t output,
                                               int64_t first, int64_t depth, int64_t panel) const {
    constexpr int kShare = ceil_div(kHeight, kOutputs / kColumns);
    const int64_t stride = p_.x.strides[2], out_stride = p_.out.strides[2];
    const float* x = p_.x.at<float>(0, 0, row, first);
    float* const out = p_.out.at<float>(0, 0, row, output);
    const int64_t ahead = (kHeight + panel * kShare) * stride;
    Vec sums[Rows][kWidth] = {};
    const auto step = [&] {
      Vec columns[kWidth];
      VK_UNROLL
      for (int v = 0; v < kWidth; ++v) {
        columns[v] = load(weights + v * kLanes);
        __builtin_prefetch(weights + v * kLanes + kAhead * kColumns);
      }
      VK_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec word = splat(x[r * stride]);
        VK_UNROLL
        for (int v = 0; v < kWidth; ++v) sums[r][v] = fma(word, columns[v], sums[r][v]);
      }
      ++x, weights += kColumns;
    };
    for (int64_t line = 0; line < depth / kLine; ++line) {
      VK_UNROLL
      for (int r = 0; r < kShare; ++r) prefetch(x + ahead + r * stride, kCacheLine);
      if (line < Rows) prefetch(out + line * out_stride, kColumns * sizeof(float));
      _Pragma("GCC unroll 4") for (int k = 0; k < kLine; ++k) step();
    }
    for (int k = 0; k < depth % kLine; ++k) step();
    Vec tile[Rows][kWidth];
    VK_UNROLL
    for (int i = 0; i < Rows * kWidth; ++i) tile[i / kWidth][i % kWidth] = sums[i / kWidth][i % kWidth];
    finish(tile, Rows, row, output, first == 0, first + depth == inputs_);
  }

  __attribute__((noinline)) void finish(const Vec (*tile)[kWidth], int rows, int64_t row, int64_t output,
                                        bool first, bool last) const {
    for (int64_t v = 0, o = output; v < kWidth && o < outputs_; ++v, o += kLanes) {
      const int64_t left = outputs_ - o;
      const Vec scale = p_.scale.data ? load(p_.scale.at<float>(o), left) : splat(1.0f);
      const Vec bias = p_.bias.data ? load(p_.bias.at<float>(o), left) : Vec{};
      for (int r = 0; r < rows; ++r) {
        float* const out = p_.out.at<float>(0, 0, row + r, o);
        Vec y = first ? tile[r][v] : tile[r][v] + load(out, left);
        if (last) {
          y = y * scale + bias;
          if (p_.residual.data) y += load(p_.residual.at<float>(0, 0, row + r, o), left);
          y = activate(y, p_.activation);
        }
        store(out, y, left);
      }
    }
  }

  const ConvolveParams& p_;
  const int64_t rows_, inputs_, outputs_, depth_;
};

}  // namespace vk::VK_ISA
