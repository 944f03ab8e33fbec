// The basis, for both the CPU and the GPU.
#pragma once

#include "core/tensor.h"

namespace vk {

constexpr int kFilters = 128, kFilterSide = 5, kFilterTaps = kFilterSide * kFilterSide, kFilterReach = 2;

// How many taps lie inside the map, along an axis.
VK_ANYWHERE int taps_inside(int64_t place, int64_t side) {
  return min(place, kFilterReach) + 1 + min(side - 1 - place, kFilterReach);
}

}  // namespace vk
