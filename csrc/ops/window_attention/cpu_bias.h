// A bias has a row for each query, and scores have a lane for each. Squares of it are transposed as they are
// needed, which costs little beside the matmuls and serves partial windows too.
#pragma once

#include "cpu/math.h"

namespace vk::VK_ISA {

// One head's bias or its gradient, and some queries and keys by their places, which ascend.
struct BiasTile {
  float* matrix;
  int64_t stride, area;
  const int *queries, *keys;
  int64_t query_count, key_count;

  // Adds to scores[key * kStride + query], in base 2.
  template <int kStride>
  __attribute__((noinline)) void add_to(float* scores) const {
    for (int64_t first = 0; first < query_count; first += kLanes) {
      const float* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) rows[i] = matrix + queries[min(first + i, query_count - 1)] * stride;
      for (int64_t j = 0; j < key_count;) {
        const int64_t start = keys[j];
        Vec square[kLanes];
        const auto add = [&](int64_t place) {
          float* const to = scores + j++ * kStride + first;
          store(to, fma(square[place], splat(kLog2E), load(to)));
        };
        if (j + kLanes <= key_count && keys[j + kLanes - 1] == start + kLanes - 1) {
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + start);
          transpose(square);
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) add(i);
        } else if (j + 1 == key_count) {  // the last of 7 x 7
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) scores[j * kStride + first + i] += rows[i][start] * kLog2E;
          break;
        } else {
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + start, area - start);
          transpose(square);
          while (j < key_count && keys[j] < start + kLanes) add(keys[j] - start);
        }
      }
    }
  }

  // Adds slopes(key, first query of a vector) to the matrix.
  template <class Slopes>
  void collect(Slopes slopes) const {
    for (int64_t first = 0; first < query_count; first += kLanes) {
      for (int64_t j = 0; j < key_count;) {
        const int64_t start = keys[j];
        Vec square[kLanes] = {};
        for (; j < key_count && keys[j] < start + kLanes; ++j) square[keys[j] - start] = slopes(j, first);
        transpose(square);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          if (first + i >= query_count) break;
          float* const to = matrix + queries[first + i] * stride + start;
          store(to, load(to) + square[i]);  // the gradient's rows have a vector to spare
        }
      }
    }
  }
};

}  // namespace vk::VK_ISA
