#pragma once

#include "cpu/runtime.h"
#include "ops/choose_boxes/rule.h"

namespace vk {

VK_CPU_KERNEL(choose_boxes, ChooseBoxesParams)

}  // namespace vk
