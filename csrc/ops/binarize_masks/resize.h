// What the CPU and the GPU must agree on.
#pragma once

#include <cmath>

#include "core/tensor.h"

namespace vk {

// The logit whose sigmoid is the threshold. However it rounds, a blend of finite values above `high` is above
// it, and a blend of values that are not above `low` is not.
struct Cut {
  float logit, low, high;
};

inline Cut cut_at(double threshold) {
  const float logit = std::log(threshold) - std::log1p(-threshold);
  const float margin = std::isinf(logit) ? 0 : std::fabs(logit) * 0x1p-20f + 0x1p-100f;
  return {logit, logit - margin, logit + margin};
}

// A pixel blends the logit at `first` with the one at Axis::second(first), which gets `weight`.
struct Tap {
  int first;
  float weight;
};

// One axis of torch's bilinear resize with half-pixel centres.
struct Axis {
  VK_INLINE Axis(int64_t from, int64_t to) : scale(double(from) / to), last(from - 1), step(from != to) {}

  // In float32, a place past 512 would be off by up to 3e-5.
  VK_ANYWHERE Tap tap(int pixel) const {
    const double place = scale * (pixel + 0.5) - 0.5;
    if (place < 0) return {0, 0};
    const int first = place < last ? static_cast<int>(place) : last;
    return {first, static_cast<float>(place - first)};
  }

  VK_ANYWHERE int second(int first) const { return first < last ? first + step : last; }

  double scale;
  int last, step;
};

}  // namespace vk
