#pragma once

#include "cuda/values.h"

namespace vk::cuda {

// The last range is the one that key_mask applies to. A query with a bad range has two empty ones at -1.
struct Ranges {
  int begin, end, last_begin, last_end;

  VK_DEVICE bool is_bad() const { return begin < 0; }
  VK_DEVICE int low() const {
    return min(begin < end ? begin : INT32_MAX, last_begin < last_end ? last_begin : INT32_MAX);
  }
  VK_DEVICE int high() const { return max(begin < end ? end : 0, last_begin < last_end ? last_end : 0); }
};

VK_DEVICE Ranges read_ranges(const Tensor& key_ranges, int64_t keys, int query) {
  const bool two = key_ranges.shape[1] == 2;
  const int64_t begin = two ? load_integer(key_ranges, query, 0, 0) : 0,
                end = two ? load_integer(key_ranges, query, 0, 1) : 0;
  const int64_t last_begin = load_integer(key_ranges, query, two, 0),
                last_end = load_integer(key_ranges, query, two, 1);
  if (min(begin, last_begin) < 0 || begin > end || last_begin > last_end || max(end, last_end) > keys ||
      max(begin, last_begin) < min(end, last_end))
    return {-1, -1, -1, -1};
  return {static_cast<int>(begin), static_cast<int>(end), static_cast<int>(last_begin),
          static_cast<int>(last_end)};
}

}  // namespace vk::cuda
