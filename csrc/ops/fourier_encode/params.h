#pragma once

#include "cpu/runtime.h"

namespace vk {

struct FourierEncodeParams {
  int threads;
  Tensor out;         // [rows, 2 * frequencies], float32
  Tensor coords;      // [rows, axes], float32
  Tensor projection;  // [frequencies, axes]
};

VK_CPU_KERNEL(fourier_encode, FourierEncodeParams)

}  // namespace vk
