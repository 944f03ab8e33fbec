#pragma once

#include "cpu/runtime.h"

namespace vk {

struct ChecksumParams {
  int threads;
  Tensor out;   // int64 [1]
  Tensor data;  // uint8 [bytes]
};

VK_CPU_KERNEL(checksum, ChecksumParams)

}  // namespace vk
