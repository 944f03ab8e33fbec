// Dot products of 8-bit integers, on processors for which cpu::has_byte_dot().
#pragma once

#include "cpu/bits.h"
#include "cpu/runtime.h"

namespace vk::VK_ISA {

// As Words, with four bytes in a word and sums that are int32.
struct ByteWords {
  static constexpr int kPack = 4;

  template <class Byte>
  static VK_INLINE Vec along(const Byte* row, int64_t n) {
    return (Vec)load_bytes(reinterpret_cast<const uint8_t*>(row), n);
  }

  // The instruction is written out, as the build that holds it also serves processors without it.
  static VK_INLINE Vec multiply_add([[maybe_unused]] Vec unsigned_bytes, [[maybe_unused]] Vec signed_bytes,
                                    Vec sum) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#elif defined(__AVX2__) && VK_RECENT_ASSEMBLER
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
    return sum;
  }
};

constexpr bool kMayHaveByteDot = kLanes > 4;

// To the nearest, for sizes below 2^31.
VK_INLINE Ints round_to_ints(Vec x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtps_epi32(x);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(x);
#else
  return __builtin_convertvector(x + (x < 0.0f ? splat(-0.5f) : splat(0.5f)), Ints);
#endif
}

// Writes the low byte of each lane.
VK_INLINE void store_low_bytes(void* to, Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i picked = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1));
#else
  const Bytes bytes = __builtin_convertvector(x, Bytes);
#endif
  memcpy(to, &bytes, kLanes);
}

}  // namespace vk::VK_ISA
