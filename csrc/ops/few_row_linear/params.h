#pragma once

#include "ops/convolve/params.h"

namespace vk {

struct FewRowLinearParams {
  int threads;
  Tensor out;     // [rows, outputs]
  Tensor x;       // [rows, inputs]
  Tensor weight;  // [outputs, inputs]
  Tensor bias;    // [outputs], optional
  Activation activation;
  Tensor scale = {};         // float32 [outputs], of the weight's rows; optional
  Tensor residual = {};      // as out, and added before the activation; optional
  Levels* levels = nullptr;  // of the rows, if they are bytes
};

VK_CPU_KERNEL(few_row_linear, FewRowLinearParams)

}  // namespace vk
