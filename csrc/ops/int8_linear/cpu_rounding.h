// From a row of activations to 8 bits, as reference/int8.py defines it.
#pragma once

#include "cpu/bytes.h"

namespace vk::VK_ISA {

constexpr int kLargestBlock = 256;

struct Signs {
  float of[kLargestBlock] = {};
  constexpr Signs() {
    for (uint32_t i = 0; i < kLargestBlock; ++i) of[i] = i * i * 2654435761u >> 31 ? -1 : 1;
  }
};

template <int Size>
struct Partner {
  static constexpr int from(int i) { return i ^ Size; }
};

// The butterflies of a Hadamard transform that lie inside one vector.
template <int Size = 1>
VK_INLINE Vec butterflies(Vec x) {
  Vec sign;
  VK_UNROLL
  for (int i = 0; i < kLanes; ++i) sign[i] = i & Size ? -1 : 1;
  x = fma(x, sign, shuffle<Partner<Size>>(x, x));
  if constexpr (2 * Size < kLanes) return butterflies<2 * Size>(x);
  return x;
}

// Leaves out the factor of 1 / sqrt(Block).
template <int Block, class T>
VK_INLINE void rotate(float* to, const T* row, int64_t n) {
  static constexpr Signs kSigns;
  constexpr int kVectors = Block / kLanes;
  for (int64_t first = 0; first < n; first += Block) {
    Vec x[kVectors];
    VK_UNROLL
    for (int v = 0; v < kVectors; ++v)
      x[v] = butterflies(load(row + first + v * kLanes) * load(kSigns.of + v * kLanes));
    VK_UNROLL
    for (int size = 1; size < kVectors; size *= 2) {
      VK_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (v & size) continue;
        const Vec a = x[v], b = x[v + size];
        x[v] = a + b, x[v + size] = a - b;
      }
    }
    VK_UNROLL
    for (int v = 0; v < kVectors; ++v) store(to + first + v * kLanes, x[v]);
  }
}

// The greatest size in a row of whole vectors, or NaN if any value is not finite.
VK_INLINE float peak_of(const float* row, int64_t n) {
  Ints top{};  // sizes are ordered as their bits are, with NaN last
  for (int64_t i = 0; i < n; i += kLanes) {
    const Ints size = load_raw<Ints>(row + i) & 0x7fffffff;
    top = size > top ? size : top;
  }
  const float peak = across_lanes((Vec)top, [](Vec a, Vec b) { return (Ints)a > (Ints)b ? a : b; })[0];
  return peak + peak * 0;
}

// Writes each value's level from -127 to 127, plus `offset`, and returns the step. `spare` holds a row.
template <class Level, class T>
__attribute__((noinline)) float round_row(Level* to, float* spare, const T* row, int64_t n, int offset) {
  float factor = 1;
  if (n % 256 == 0) {
    rotate<256>(spare, row, n), factor = 1.0f / 16;
  } else if (n % 64 == 0) {
    rotate<64>(spare, row, n), factor = 1.0f / 8;
  } else if (n % 16 == 0) {
    rotate<16>(spare, row, n), factor = 1.0f / 4;
  } else {
    load_row(spare, row, n);
  }
  const float peak = peak_of(spare, n), levels = peak * factor < 1e-30f ? 0 : 127 / peak;
  for (int64_t i = 0; i < n; i += kLanes) store_low(to + i, round_to_ints(load(spare + i) * levels) + offset);
  return peak * factor / 127;
}

}  // namespace vk::VK_ISA
