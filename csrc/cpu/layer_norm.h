#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace vk::VK_ISA {

template <class T>
class LayerNorm {
 public:
  LayerNorm(const Tensor& weight, const Tensor& bias, float eps)
      : n_(weight.shape[0]), eps_(eps), affine_(n_, 2) {
    load_row(affine_.part(0), weight.at<T>(0), n_);
    load_row(affine_.part(1), bias.at<T>(0), n_);
  }

  // The row must be readable up to a whole vector.
  VK_INLINE void apply(T* out, const float* row) const {
    const float mean = mean_of([&](int64_t i) { return load(row + i); });
    const float variance = mean_of([&](int64_t i) {
      const Vec centred = load(row + i) - mean;
      return centred * centred;
    });
    // What the centred row still averages is the rounding of the mean, which matters when that is large.
    const bool far = mean * mean > variance;
    const float drift = far ? mean_of([&](int64_t i) { return load(row + i) - mean; }) : 0;
    const float *weight = affine_.part(0), *bias = affine_.part(1);
    const Vec scale = splat(1.0f / __builtin_sqrtf(variance + eps_)), shift = -drift * scale;
    for_vectors(n_, [&](int64_t i, auto left) {
      store(out + i, fma(fma(load(row + i) - mean, scale, shift), load(weight + i), load(bias + i)), left);
    });
  }

 private:
  template <class Term>
  VK_INLINE float mean_of(Term term) const {
    Vec sums[4] = {};  // several chains hide the latency of the additions
    int64_t i = 0;
    for (; i + 4 * kLanes <= n_; i += 4 * kLanes) {
      VK_UNROLL
      for (int chain = 0; chain < 4; ++chain) sums[chain] += term(i + chain * kLanes);
    }
    for (; i < n_; i += kLanes) sums[0] += keep_first(term(i), n_ - i, 0.0f);
    return sum_all((sums[0] + sums[1]) + (sums[2] + sums[3]))[0] / n_;
  }

  const int64_t n_;
  const float eps_;
  const cpu::Buffer affine_;
};

}  // namespace vk::VK_ISA
