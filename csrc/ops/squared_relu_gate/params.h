#pragma once

#include "cpu/runtime.h"

namespace vk {

struct SquaredReluGateParams {
  int threads;
  Tensor out;  // [rows, channels]
  Tensor x;    // [rows, 2 * channels]: gate, value, gate, value...
};

VK_CPU_KERNEL(squared_relu_gate, SquaredReluGateParams)

}  // namespace vk
