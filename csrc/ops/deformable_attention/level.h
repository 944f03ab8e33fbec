#pragma once

#include "core/tensor.h"

namespace vk {

constexpr int kMostLevels = 64;
constexpr int64_t kLongestLevelSide = 1 << 20;  // a float32 holds a pixel's place exactly

// One feature map, whose keys follow each other row by row from `start`.
struct Level {
  int32_t height, width, start;

  VK_ANYWHERE static bool allows(int64_t side) { return 1 <= side && side <= kLongestLevelSide; }
};

}  // namespace vk
