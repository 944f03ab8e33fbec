#pragma once

#include <algorithm>
#include <vector>

#include "core/errors.h"
#include "core/tensor.h"

namespace vk {

// A checked copy of the slots of a KV cache that some tokens are written to.
inline std::vector<int64_t> read_slots(const Tensor& slot_mapping, const Tensor& cache) {
  const int64_t capacity = cache.shape[0] * cache.shape[1];
  std::vector<int64_t> slots(slot_mapping.shape[0]);
  for (int64_t i = 0; i < slot_mapping.shape[0]; ++i) {
    slots[i] = slot_mapping.integer(i);
    if (slots[i] < -1 || slots[i] >= capacity)
      fail("slot_mapping[", i, "] is ", slots[i], ", but the cache has ", capacity,
           " slots (-1 skips a token)");
  }
  std::vector<int64_t> sorted = slots;
  std::sort(sorted.begin(), sorted.end());
  const auto twice = std::adjacent_find(std::lower_bound(sorted.begin(), sorted.end(), 0), sorted.end());
  if (twice != sorted.end()) fail("slot_mapping names slot ", *twice, " twice; each token needs its own");
  return slots;
}

}  // namespace vk
