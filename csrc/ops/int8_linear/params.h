#pragma once

#include "ops/few_row_linear/params.h"

namespace vk {

struct Int8LinearParams {
  FewRowLinearParams linear;  // with an int8 weight and its scale
  bool round_inputs;          // only from AVX2 on
};

VK_CPU_KERNEL(int8_linear, Int8LinearParams)

}  // namespace vk
