// A stable radix sort of keys by their high halves. The low halves ride along.
#pragma once

#include "cpu/simd.h"
#include "ops/box_nms/rules.h"

namespace vk::VK_ISA {

constexpr int kMostBits = 11;  // of one pass

inline void sort_few_keys(Key* keys, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    const Key key = keys[i];
    int64_t place = i;
    for (; place && keys[place - 1] >> 32 > key >> 32; --place) keys[place] = keys[place - 1];
    keys[place] = key;
  }
}

// `spare` has room for as many keys.
inline void sort_keys(Key* keys, Key* spare, int64_t count) {
  if (count <= 48) return sort_few_keys(keys, count);
  Key differing = 0;
  for (int64_t i = 0; i < count; ++i) differing |= keys[i] ^ keys[0];
  if (!(differing >> 32)) return;
  // Only the bits that differ are sorted, so class ids and 16-bit scores take fewer passes.
  const int lowest = 32 + __builtin_ctzll(differing >> 32), bits = 64 - __builtin_clzll(differing) - lowest;
  const int passes = ceil_div(bits, count < 2000 ? 8 : kMostBits), width = ceil_div(bits, passes);
  const uint32_t mask = (1 << width) - 1;
  uint32_t starts[4][1 << kMostBits];
  for (int pass = 0; pass < passes; ++pass) memset(starts[pass], 0, sizeof(uint32_t) << width);
  with_count<4>(passes, [&](auto kPasses) {
    for (int64_t i = 0; i < count; ++i) {
      const Key digits = keys[i] >> lowest;
      for (int pass = 0; pass < kPasses; ++pass) ++starts[pass][digits >> pass * width & mask];
    }
    Key *from = keys, *to = spare;
    for (int pass = 0; pass < kPasses; ++pass) {
      uint32_t* const next = starts[pass];
      for (uint32_t digit = 0, total = 0; digit <= mask; ++digit) {
        const uint32_t size = next[digit];
        next[digit] = total, total += size;
      }
      const int shift = lowest + pass * width;
      const uint32_t digit_mask = mask;
      for (int64_t i = 0, end = count; i < end; ++i) {
        const Key key = from[i];
        to[next[key >> shift & digit_mask]++] = key;
      }
      Key* const sorted = to;
      to = from, from = sorted;
    }
    if (from != keys) memcpy(keys, from, count * sizeof(Key));
  });
}

}  // namespace vk::VK_ISA
