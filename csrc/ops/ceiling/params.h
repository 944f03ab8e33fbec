// Not ops: loops that do nothing but multiply or read, which measure the peaks of the machine's roofline.
#pragma once

#include "cpu/runtime.h"

namespace vk {

struct CeilingParams {
  int threads;
  Tensor data;    // dense and one-dimensional
  int64_t* work;  // set to the floating-point operations done, or the bytes read
};

VK_CPU_KERNEL(multiply_only, CeilingParams)
VK_CPU_KERNEL(read_only, CeilingParams)

}  // namespace vk
