// The CUDA ops that decode_masks is made of.
#pragma once

#include "cuda/context.h"

namespace vk::cuda {

// `out` is contiguous, and float32 or of the others' dtype.
void mask_logits(Context& context, Tensor out, Tensor tokens, Tensor features);
void binarize_masks(Context& context, Tensor out, Tensor logits, int64_t width, int64_t height,
                    double threshold, int64_t packed);

}  // namespace vk::cuda
