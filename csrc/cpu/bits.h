// Between lanes, bytes and bits.
#pragma once

#include "cpu/simd.h"

namespace vk::VK_ISA {

constexpr uint32_t kEveryLane = (1u << kLanes) - 1;

// Bit i says whether a[i] > b[i].
VK_INLINE uint32_t greater_bits(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(a > b));
#elif defined(__x86_64__)
  return _mm_movemask_ps((Vec)(a > b));
#else
  const Ints bits = (a > b) & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

VK_INLINE bool any_bit(Bits x) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#elif defined(__AVX2__)
  return !_mm256_testz_si256((__m256i)x, (__m256i)x);
#else
  return x[0] | x[1] | x[2] | x[3];
#endif
}

// Of each lane.
VK_INLINE Bits count_ones(Bits x) {
  x -= x >> 1 & 0x55555555;
  x = (x & 0x33333333) + (x >> 2 & 0x33333333);
  x = (x + (x >> 4)) & 0x0f0f0f0f;
  x += x >> 8;
  return (x + (x >> 16)) & 0xff;
}

// Reads only the n >= 0 bytes that are left in a row; bytes past them are zero.
VK_INLINE Bits load_bytes(const uint8_t* from, int64_t n) {
  if (__builtin_expect(n >= 4 * kLanes, 1)) return load_raw<Bits>(from);
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_loadu_epi8((uint64_t{1} << n) - 1, from);
#else
  Bits bytes{};
  memcpy(&bytes, from, n);
  return bytes;
#endif
}

// Makes each byte that is not 0 a 1.
VK_INLINE uint64_t as_bools(uint64_t bytes) {
  constexpr uint64_t kOnes = 0x0101010101010101, kLow = 0x7f * kOnes;
  return (((bytes & kLow) + kLow) | bytes) >> 7 & kOnes;
}

// Writes bit i as byte i, for all 64.
VK_INLINE void store_bools(uint8_t* to, uint64_t bits) {
#if defined(__AVX512F__)
  _mm512_storeu_si512(to, _mm512_maskz_set1_epi8(bits, 1));
#else
  VK_UNROLL
  for (int i = 0; i < 64; i += 8) {
    const uint64_t bools = as_bools((bits >> i & 0xff) * 0x0101010101010101 & 0x8040201008040201);
    memcpy(to + i, &bools, 8);
  }
#endif
}

// Lane i is from[index[i]]. `near` promises that every index is below kLanes, and that so many can be read.
VK_INLINE Vec gather(const float* from, Ints index, [[maybe_unused]] bool near) {
#if defined(__AVX512F__)
  if (near) return _mm512_permutexvar_ps((__m512i)index, load(from));
#elif defined(__AVX2__)
  if (near) return _mm256_permutevar8x32_ps(load(from), (__m256i)index);
#endif
  Vec found{};
  VK_UNROLL
  for (int i = 0; i < kLanes; ++i) found[i] = from[index[i]];
  return found;
}

}  // namespace vk::VK_ISA
