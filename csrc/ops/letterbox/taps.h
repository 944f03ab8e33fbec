// Bilinear resizing in OpenCV's fixed point, as the CPU and the GPU both do it.
#pragma once

#include <cmath>

#include "core/tensor.h"

namespace vk {

constexpr int kPaddingLevel = 114;

// Two pixels, and their weights out of 2048.
struct Taps {
  int32_t first, second, first_weight, second_weight;
};

struct ResizedAxis {
  VK_INLINE ResizedAxis(int64_t source, int64_t target, bool across)
      : step(1 / (static_cast<double>(target) / source)), last(source - 1), snaps(across) {}

  VK_ANYWHERE Taps taps(int64_t index) const {
    const float place = static_cast<float>((index + 0.5) * step - 0.5), whole = floorf(place);
    const int32_t first = static_cast<int32_t>(whole);
    const float part = snaps && (first < 0 || first >= last) ? 0 : place - whole;
    return {clamped(first), clamped(first + 1), static_cast<int32_t>(rintf((1 - part) * 2048)),
            static_cast<int32_t>(rintf(part * 2048))};
  }

  VK_ANYWHERE int32_t clamped(int32_t index) const { return index < 0 ? 0 : index > last ? last : index; }

  double step;
  int32_t last;
  bool snaps;  // beyond the outer centres, the first pixel gets all the weight
};

VK_ANYWHERE int32_t mix_across(const Taps& taps, int32_t first, int32_t second) {
  return (first * taps.first_weight + second * taps.second_weight) >> 4;
}

// Of integers, or of vectors of them.
template <class Lines>
VK_ANYWHERE Lines mix_down(const Taps& taps, Lines first, Lines second) {
  return ((first * taps.first_weight >> 16) + (second * taps.second_weight >> 16) + 2) >> 2;
}

}  // namespace vk
