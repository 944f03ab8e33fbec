#pragma once

#include "cpu/runtime.h"
#include "ops/beams/rules.h"

namespace vk {

VK_CPU_KERNEL(banned_tokens, BannedTokensParams)
VK_CPU_KERNEL(advance_beams, AdvanceBeamsParams)

}  // namespace vk
