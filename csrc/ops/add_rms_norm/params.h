#pragma once

#include "cpu/runtime.h"

namespace vk {

struct AddRmsNormParams {
  int threads;
  Tensor total, out, x;  // [rows, channels]
  Tensor residual;       // the same, optional
  Tensor weight;         // [channels], optional
  float eps;
};

VK_CPU_KERNEL(add_rms_norm, AddRmsNormParams)

}  // namespace vk
