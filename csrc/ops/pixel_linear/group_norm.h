// The upsampler's maps and their norm, for both the CPU and the GPU.
#pragma once

#include "core/tensor.h"

namespace vk {

constexpr int kMapChannels = 128, kMapGroups = 8, kGroupChannels = kMapChannels / kMapGroups;
constexpr int kStemInputs = 3;

struct GroupNorm {
  Tensor moments;     // float32 [2, groups]: means, then variances. Without them there is no norm and no SiLU
  Tensor gain, bias;  // [channels]
  float eps;
};

// The sum of some values and of their squares. A double has the digits to subtract a large mean afterwards.
struct PowerSums {
  double values, squares;

  VK_ANYWHERE void add(const PowerSums& other) { values += other.values, squares += other.squares; }

  // Adds `count` values, given the sums of their distances from a pivot, which are small enough for a float.
  VK_ANYWHERE void add(double count, double pivot, double distances, double squared) {
    const double sum = count * pivot + distances;
    values += sum, squares += squared + pivot * (sum + distances);
  }

  VK_ANYWHERE float mean(double count) const { return values / count; }

  VK_ANYWHERE float variance(double count) const {
    const double spread = (squares - values * values / count) / count;
    return spread < 0 ? 0 : spread;
  }
};

}  // namespace vk
