#pragma once

#include "core/errors.h"
#include "ops/deformable_attention/params.h"

namespace vk {

inline Sampling checked_sampling(const Tensor& value, const Tensor& shapes, const Tensor& locations,
                                 const Tensor& weights) {
  Sampling sampling{value, locations, weights, shapes.shape[0], {}};
  int64_t keys = 0;
  for (int64_t i = 0; i < shapes.shape[0]; ++i) {
    const int64_t height = shapes.integer(i, 0), width = shapes.integer(i, 1);
    if (!Level::allows(height) || !Level::allows(width))
      fail("spatial_shapes[", i, "] is ", height, " x ", width, ", but a side must be 1 to ",
           kLongestLevelSide);
    sampling.levels[i] = {static_cast<int32_t>(height), static_cast<int32_t>(width),
                          static_cast<int32_t>(keys)};
    keys += height * width;
  }
  if (keys != value.shape[1]) fail("spatial_shapes hold ", keys, " keys, but value has ", value.shape[1]);
  return sampling;
}

}  // namespace vk
