// SiLU of a group norm whose moments are known.
#pragma once

#include "cuda/launch.h"
#include "cuda/values.h"
#include "ops/pixel_linear/group_norm.h"

namespace vk::cuda {

// For the four channels from `first` on.
template <class T>
class NormedSilu {
 public:
  NormedSilu() = default;
  VK_DEVICE NormedSilu(const GroupNorm& norm, int first)
      : mean_(load(norm.moments.at<float>(0, first / kGroupChannels))) {
    const float scale = 1 / sqrtf(load(norm.moments.at<float>(1, first / kGroupChannels)) + norm.eps);
    VK_UNROLLED (int i = 0; i < 4; ++i) {
      scales_[i] = widen(load(norm.gain.at<T>(first + i))) * scale;
      biases_[i] = widen(load(norm.bias.at<T>(first + i)));
    }
  }

  VK_DEVICE float operator()(float x, int i) const {
    x = fmaf(x - mean_, scales_[i], biases_[i]);
    return x * fast_reciprocal(1 + fast_exp2(x * -kLog2E));
  }

 private:
  float mean_, scales_[4], biases_[4];
};

template <class... Maps>
void expect_aligned_maps(const Maps&... maps) {
  if (!all_aligned(4, maps...)) fail("on a GPU, each pixel of a map must start at a multiple of 4 elements");
}

}  // namespace vk::cuda
