#pragma once

#include "cuda/values.h"

namespace vk::cuda {

// With one branch for all N. An exact division in SiLU would take as long as the trip to memory.
template <int N>
VK_DEVICE void activate(Pack<float, N>& x, Activation activation) {
  if (activation == Activation::silu) {
    VK_UNROLLED (int i = 0; i < N; ++i) x[i] *= fast_reciprocal(1 + fast_exp2(x[i] * -kLog2E));
  } else if (activation == Activation::gelu) {
    VK_UNROLLED (int i = 0; i < N; ++i) x[i] = activate(x[i], Activation::gelu);
  } else if (activation == Activation::relu) {
    VK_UNROLLED (int i = 0; i < N; ++i) x[i] = activate(x[i], Activation::relu);
  }
}

}  // namespace vk::cuda
