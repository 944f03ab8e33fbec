// What is known of a mask without reading it again.
#pragma once

#include "core/tensor.h"

namespace vk {

// Its pixels lie in rows [top, bottom), and in words [left, right) of its packed rows.
struct Box {
  int left, top, right, bottom;

  VK_ANYWHERE int width() const { return right > left ? right - left : 0; }
  VK_ANYWHERE int height() const { return bottom > top ? bottom - top : 0; }
  VK_ANYWHERE int words() const { return width() * height(); }

  VK_ANYWHERE Box within(const Box& other) const {
    return {left > other.left ? left : other.left, top > other.top ? top : other.top,
            right < other.right ? right : other.right, bottom < other.bottom ? bottom : other.bottom};
  }
};

// Whether masks of these areas, which have `shared` pixels in common, have an IoU above the threshold.
VK_ANYWHERE bool overlaps(int64_t shared, int64_t a, int64_t b, double threshold) {
  return shared > 0 && static_cast<double>(shared) / static_cast<double>(a + b - shared) > threshold;
}

// Whether they could, with all of those pixels in `room`. Most pairs are settled here.
VK_ANYWHERE bool may_overlap(int64_t room, int64_t a, int64_t b, double threshold) {
  return overlaps(min(room, min(a, b)), a, b, threshold);
}

}  // namespace vk
