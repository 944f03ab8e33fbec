// SiLU of a group norm whose moments are known.
#pragma once

#include "cpu/math.h"
#include "ops/pixel_linear/group_norm.h"

namespace vk::VK_ISA {

template <class T>
class NormedSilu {
 public:
  explicit NormedSilu(const GroupNorm& norm) {
    for (int i = 0; norm.moments.data && i < kMapChannels; i += kLanes) {
      const float variance = *norm.moments.at<float>(1, i / kGroupChannels);
      means_[i / kLanes] = splat(*norm.moments.at<float>(0, i / kGroupChannels));
      scales_[i / kLanes] = load(norm.gain.at<T>(i)) / __builtin_sqrtf(variance + norm.eps);
      biases_[i / kLanes] = load(norm.bias.at<T>(i));
    }
  }

  // Of a pixel's channels from i on.
  VK_INLINE Vec operator()(Vec x, int i) const {
    x = fma(x - means_[i / kLanes], scales_[i / kLanes], biases_[i / kLanes]);
    const Vec small = exp2((Vec)((Bits)x | 0x80000000) * kLog2E);
    return (x < 0.0f ? x * small : x) / (1.0f + small);
  }

 private:
  Vec means_[kMapChannels / kLanes], scales_[kMapChannels / kLanes], biases_[kMapChannels / kLanes];
};

}  // namespace vk::VK_ISA
