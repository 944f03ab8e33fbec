// The order of boxes and the thresholds, as the CPU and the GPU both apply them.
#pragma once

#include <cmath>
#include <cstring>

#include "core/tensor.h"

namespace vk {

// A score above an index. Rising keys are falling scores, with NaN first, both zeros alike, and ties to the
// lower index.
using Key = uint64_t;

constexpr Key kNoKey = ~Key{0};  // follows every real one

VK_ANYWHERE Key key_of(float score, uint32_t index) {
  const float unsigned_zero = score + 0.0f;
  uint32_t bits;
  memcpy(&bits, &unsigned_zero, sizeof bits);
  const uint32_t rank = score != score ? 0 : bits >> 31 ? bits : bits ^ 0x7fffffff;
  return Key{rank} << 32 | index;
}

// For keys of scores that are not NaN.
VK_ANYWHERE float score_of(Key key) {
  const uint32_t rank = key >> 32, bits = rank >> 31 ? rank : rank ^ 0x7fffffff;
  float score;
  memcpy(&score, &bits, sizeof score);
  return score;
}

VK_ANYWHERE uint32_t index_of(Key key) { return static_cast<uint32_t>(key); }

// A float is above the result just when it is above the double.
VK_INLINE float rounded_down(double threshold) {
  const float nearest = static_cast<float>(threshold);
  return nearest > threshold ? nextafterf(nearest, -INFINITY) : nearest;
}

}  // namespace vk
