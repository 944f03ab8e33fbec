// What both ways of convolving share: the pixels in order, and the epilogue from sums to output.
#pragma once

#include "cpu/math.h"
#include "cpu/prefetch.h"
#include "ops/convolve/params.h"

namespace vk::VK_ISA {

struct Pixel {
  int64_t image, y, x;
};

// The rows of a GEMM: the places of a batch of grids, in order.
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

// Finishes Rows pixels at a time. A row that is left over repeats another's pixel, and comes after it.
template <class T, int Rows>
class Epilogue {
 public:
  explicit Epilogue(const ConvolveParams& p) : p_(p) {}

  VK_INLINE void aim(int r, const Pixel& at) {
    const int shift = p_.residual_shift;
    out_[r] = p_.out.at<T>(at.image, at.y, at.x);
    if (p_.residual.data) residual_[r] = p_.residual.at<T>(at.image, at.y >> shift, at.x >> shift);
    if (p_.shortcut.data) shortcut_[r] = p_.shortcut.at<T>(at.image, at.y, at.x);
  }

  // At so many neighbours in a line, from one row on.
  template <int Pixels = Rows>
  VK_INLINE void aim_line(int first, const Pixel& at) {
    aim(first, at);
    const auto follow = [&](auto* rows, const Tensor& x, int shift) {
      VK_UNROLL
      for (int i = 1; i < Pixels; ++i) rows[i] = rows[0] + ((i + (at.x & shift)) >> shift) * x.strides[2];
    };
    follow(out_ + first, p_.out, 0);
    if (p_.residual.data) follow(residual_ + first, p_.residual, p_.residual_shift);
    if (p_.shortcut.data) follow(shortcut_ + first, p_.shortcut, 0);
  }

  VK_INLINE void fetch(int64_t output, int64_t count) const {
    VK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      prefetch(out_[r] + output, count * sizeof(T));
      if (p_.residual.data) prefetch(residual_[r] + output, count * sizeof(T));
    }
  }

  // `sums` are [Rows][vectors], from `output` on.
  __attribute__((noinline)) void write(const Vec* sums, int64_t vectors, int64_t output) const {
    const int64_t end = min(p_.out.shape[3], output + vectors * kLanes);
    const auto all = [&](auto activation) {
      for (; output + kLanes <= end; output += kLanes)
        write_vector(sums++, vectors, output, Count<kLanes>{}, activation);
    };
    if (p_.activation == Activation::silu) all(Count<int(Activation::silu)>{});
    if (p_.activation == Activation::gelu) all(Count<int(Activation::gelu)>{});
    if (p_.activation == Activation::relu) all(Count<int(Activation::relu)>{});
    if (p_.activation == Activation::none) all(Count<int(Activation::none)>{});
    if (output < end) write_vector(sums, vectors, output, end - output, int(p_.activation));
  }

 private:
  template <class Left, class Kind>
  VK_INLINE void write_vector(const Vec* sums, int64_t stride, int64_t o, Left left, Kind activation) const {
    const Vec scale = p_.scale.data ? load(p_.scale.at<float>() + o, left) : splat(1.0f);
    const Vec bias = !p_.bias.data                     ? Vec{}
                     : p_.bias.dtype == DType::float32 ? load(p_.bias.at<float>() + o, left)
                                                       : load(p_.bias.at<T>() + o, left);
    Vec y[Rows];
    const auto add = [&](const T* const(&rows)[Rows]) {
      VK_UNROLL
      for (int r = 0; r < Rows; ++r) y[r] += load(rows[r] + o, left);
    };
    VK_UNROLL
    for (int r = 0; r < Rows; ++r) y[r] = fma(sums[r * stride], scale, bias);
    if (p_.residual.data) add(residual_);
    VK_UNROLL
    for (int r = 0; r < Rows; ++r) y[r] = activate<T>(y[r], Activation(int(activation)));
    if (p_.shortcut.data) add(shortcut_);
    VK_UNROLL
    for (int r = Rows - 1; r >= 0; --r) store(out_[r] + o, y[r], left);
  }

  const ConvolveParams& p_;
  T* out_[Rows];
  const T *residual_[Rows] = {}, *shortcut_[Rows] = {};
};

}  // namespace vk::VK_ISA
