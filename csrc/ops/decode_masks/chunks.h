// decode_masks is mask_logits and binarize_masks in turn, for a chunk of instances at a time.
#pragma once

#include "core/tensor.h"

namespace vk {

// Float32 logits for a chunk, still without their memory. Each chunk reads the features again, so it is large
// enough for arithmetic to hide that, and where it can be, a multiple of the `tile` of instances.
inline Tensor logits_of_a_chunk(const Tensor& tokens, const Tensor& features, int64_t tile) {
  constexpr int64_t kMostLogits = 1 << 25, kMostInstances = 192;
  const int64_t height = features.shape[0], width = features.shape[1];
  const int64_t most = max(1, min(kMostLogits / (height * width), kMostInstances));
  const int64_t count = min(tokens.shape[0], most > tile ? most / tile * tile : most);
  return {nullptr, DType::float32, 3, {count, height, width}, {height * width, width, 1}};
}

// Calls body(masks, logits, tokens) with each chunk's part of them.
template <class Body>
void for_each_chunk(const Tensor& masks, const Tensor& logits, const Tensor& tokens, Body body) {
  for (int64_t first = 0; first < tokens.shape[0]; first += logits.shape[0]) {
    const auto part = [&](Tensor x, int64_t start) {
      x.data = static_cast<char*>(x.data) + start * x.strides[0] * x.element_size();
      x.shape[0] = min(logits.shape[0], tokens.shape[0] - first);
      return x;
    };
    body(part(masks, first), part(logits, 0), part(tokens, first));
  }
}

}  // namespace vk
