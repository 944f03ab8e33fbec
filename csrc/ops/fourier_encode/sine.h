#pragma once

#include "core/tensor.h"

namespace vk {

// sin(2π x) for |x| <= 1/4, of a float or a vector, by Taylor's series. The first term left out is 7e-10.
template <class V, class Fma>
VK_ANYWHERE V sine_of_turns(V x, Fma fma) {
  const V square = x * x, zero{};
  V sum = fma(zero + 3.81995258f, square, zero - 15.0946426f);
  sum = fma(sum, square, zero + 42.0586939f);
  sum = fma(sum, square, zero - 76.7058598f);
  sum = fma(sum, square, zero + 81.6052493f);
  sum = fma(sum, square, zero - 41.3417022f);
  return x * fma(sum, square, zero + 6.28318531f);
}

}  // namespace vk
