#pragma once

#include "ops/convolve/params.h"

namespace vk {

// x holds the sums. There is no weight.
VK_CPU_KERNEL(epilogue, ConvolveParams)

}  // namespace vk
