#pragma once

#include "cpu/runtime.h"

namespace vk {

struct LetterboxParams {
  int threads;
  Tensor canvas;  // [height, width, 3]
  Tensor image;   // uint8 [height, width, 3]
  int64_t left, top, width, height;
};

VK_CPU_KERNEL(letterbox, LetterboxParams)

}  // namespace vk
