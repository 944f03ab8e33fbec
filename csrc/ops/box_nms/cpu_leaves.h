// One box against sixteen: boxes themselves in a leaf, or bounds on many in a branch.
#pragma once

#include "cpu/bits.h"

namespace vk::VK_ISA {

constexpr int kFan = 16;

using Corners = float __attribute__((vector_size(16)));  // x1, y1, x2, y2

VK_INLINE float area_of(Corners box) { return (box[2] - box[0]) * (box[3] - box[1]); }

// Any other box has an IoU of 0 or NaN with every box.
VK_INLINE bool is_proper(Corners box) {
  const float area = area_of(box);
  return box[2] > box[0] && area > 0 && area < kInfinity;
}

struct Leaf {
  float x1[kFan], y1[kFan], x2[kFan], y2[kFan], area[kFan];

  VK_INLINE void set(int i, Corners box) {
    x1[i] = box[0], y1[i] = box[1], x2[i] = box[2], y2[i] = box[3], area[i] = area_of(box);
  }
  VK_INLINE Corners get(int i) const { return Corners{x1[i], y1[i], x2[i], y2[i]}; }
};

// For each child: the hull of its boxes, their largest area, and their smallest.
struct Branch : Leaf {
  float least_area[kFan];
};

// A kept box. A NaN coordinate makes an area NaN, and with it the IoU, whichever side min and max take.
class Suppressor {
 public:
  VK_INLINE Suppressor(Corners box, float threshold)
      : x1_(splat(box[0])),
        y1_(splat(box[1])),
        x2_(splat(box[2])),
        y2_(splat(box[3])),
        area_(splat(area_of(box))),
        threshold_(splat(threshold)) {}

  // A bit for each box that it suppresses.
  VK_INLINE uint32_t beats(const Leaf& leaf) const {
    uint32_t bits = 0;
    VK_UNROLL
    for (int i = 0; i < kFan; i += kLanes) {
      const Vec shared = shared_area(leaf, i);
      bits |= greater_bits(shared / (area_ + load(leaf.area + i) - shared), threshold_) << i;
    }
    return bits;
  }

  // A bit for each child that may hold such a box, if all are proper. Rounding is monotonic, so the same
  // operations on bounds give a bound on the rounded IoU, and nothing is missed. A rounded union is also
  // within a few units in the last place of this box's area, or above it.
  VK_INLINE uint32_t may_beat(const Branch& branch) const {
    uint32_t bits = 0;
    VK_UNROLL
    for (int i = 0; i < kFan; i += kLanes) {
      const Vec shared = minimum(shared_area(branch, i), load(branch.area + i));
      const Vec either = maximum(area_ + load(branch.least_area + i) - shared, area_ * 0.999f);
      bits |= greater_bits(shared / either, threshold_) << i;
    }
    return bits;
  }

 private:
  VK_INLINE Vec shared_area(const Leaf& leaf, int i) const {
    const Vec width = minimum(x2_, load(leaf.x2 + i)) - maximum(x1_, load(leaf.x1 + i));
    const Vec height = minimum(y2_, load(leaf.y2 + i)) - maximum(y1_, load(leaf.y1 + i));
    return maximum(width, Vec{}) * maximum(height, Vec{});
  }

  Vec x1_, y1_, x2_, y2_, area_, threshold_;
};

// The bits of the items that node `index` holds, of `count` in all.
VK_INLINE uint32_t occupied(int64_t index, int64_t count) {
  return (1u << min(kFan, count - index * kFan)) - 1;
}

}  // namespace vk::VK_ISA
