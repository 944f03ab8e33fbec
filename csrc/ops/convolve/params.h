#pragma once

#include "core/activation.h"
#include "cpu/runtime.h"

namespace vk {

// A value in a byte is (byte - zero) * step.
struct Levels {
  float step;
  int32_t zero;
};

struct ConvolveParams {
  int threads;
  Tensor out;          // [batch, height, width, outputs]
  Tensor x;            // [batch, height, width, inputs]
  Tensor weight;       // [outputs, height, width, inputs], with any strides; an int8 one rounds x
  Tensor scale, bias;  // float32 [outputs], optional
  Tensor residual;     // as out, and it may be out; optional
  int64_t stride, padding;
  Activation activation;
  Tensor shortcut = {};            // as out, and added after the activation; optional
  int residual_shift = 0;          // 1 if the residual has half the height and width
  const Levels* levels = nullptr;  // if x is already in bytes
  int64_t rows_of_levels = 1;      // pixels of out that share each
};

// As torch stores a weight by default: the taps of a channel follow each other.
VK_INLINE bool is_planar(const Tensor& weight) {
  const int64_t across = weight.shape[2], taps = weight.shape[1] * across;
  return taps > 1 && weight.strides[1] == across && weight.strides[2] == 1 && weight.strides[3] == taps;
}

VK_CPU_KERNEL(convolve, ConvolveParams)

}  // namespace vk
