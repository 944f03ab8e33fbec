#pragma once

#include "cpu/runtime.h"

namespace vk {

struct UnifyFeaturesParams {
  int threads;
  Tensor out;    // [height, width, filters]
  Tensor x;      // [height, width, channels]
  Tensor basis;  // [filters, 5, 5]
};

VK_CPU_KERNEL(unify_features, UnifyFeaturesParams)

}  // namespace vk
