#pragma once

#include "core/activation.h"
#include "cpu/runtime.h"

namespace vk {

struct ConvolveParams {
  int threads;
  Tensor out;          // [batch, height, width, outputs]
  Tensor x;            // [batch, height, width, inputs]
  Tensor weight;       // [outputs, height, width, inputs], with any strides
  Tensor scale, bias;  // float32 [outputs], optional
  Tensor residual;     // as out, and it may be out; optional
  int64_t stride, padding;
  Activation activation;
  Tensor shortcut = {};    // as out, and added after the activation; optional
  int residual_shift = 0;  // 1 if the residual has half the height and width
};

VK_CPU_KERNEL(convolve, ConvolveParams)

}  // namespace vk
