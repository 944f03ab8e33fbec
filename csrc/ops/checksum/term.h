// What each 64-bit word adds to a checksum. Any order of the sum gives the same result.
#pragma once

#include "core/tensor.h"

namespace vk {

constexpr uint64_t kKeyStep = 0x9E3779B97F4A7C15;

VK_ANYWHERE uint64_t checksum_term(uint64_t word, int64_t index) {
  const uint64_t keyed = word ^ (index + 1) * kKeyStep;
  return keyed + (keyed & 0xffffffff) * (keyed >> 32);
}

}  // namespace vk
