// How a box follows from its bins, which reference/falcon.py defines.
#pragma once

#include "core/tensor.h"

namespace vk {

constexpr int kCentreTries = 10;

struct ChooseBoxesParams {
  Tensor boxes;           // float32 [rows, 4]
  Tensor centres, sizes;  // [rows, 2, bins]
  Tensor tokens;          // int32 [rows, positions]
  Tensor earlier;         // float32 [rows, positions, 2]
  Tensor positions;       // int32 [rows]
  Tensor distances;       // float32 [rows]
  int64_t centre_token;
};

// The base-2 logarithm of the size in a bin. `span` is that of the number of bins.
VK_ANYWHERE float size_exponent(int bin, int bins, float span) {
  return static_cast<float>(bin) / (bins - 1) * span - span;
}

}  // namespace vk
