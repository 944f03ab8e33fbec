// Dot products of 8-bit integers. They are exact, so every way gives the same sums.
#pragma once

#include <type_traits>

#include "cpu/bits.h"
#include "cpu/runtime.h"

namespace vk::VK_ISA {

constexpr bool kHasWholeDots = kLanes > 4;
// Whether this build also serves processors without cpu::has_byte_dot().
#if defined(__AVX512BF16__)
constexpr bool kMayLackByteDot = false;
#else
constexpr bool kMayLackByteDot = kHasWholeDots;
#endif

// Arithmetic on pairs of 16-bit lanes. It is written out, or GCC would reorder the additions and spill.
#if defined(__AVX2__)
#define VK_PAIRS(multiply, add, a, b, sum) \
  Vec product;                             \
  asm(multiply " %3, %2, %1\n" add " %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b))
#else
#define VK_PAIRS(multiply, add, a, b, sum) (void)a, (void)b
#endif

// As Words, with two int16 in a word and sums that are int32. It is half as fast as VNNI.
struct ShortWords {
  static constexpr int kPack = 2;

  static VK_INLINE Vec along(const int16_t* row, int64_t n) {
    return (Vec)load_bytes(reinterpret_cast<const uint8_t*>(row), 2 * n);
  }

  static VK_INLINE Vec along(const int8_t* row, int64_t n) {
    const Shorts bytes =
        __builtin_expect(n >= 2 * kLanes, 1) ? load_raw<Shorts>(row) : load_raw<Shorts>(row, n);
#if defined(__AVX512F__)
    return (Vec)_mm512_cvtepi8_epi16((__m256i)bytes);
#elif defined(__AVX2__)
    return (Vec)_mm256_cvtepi8_epi16((__m128i)bytes);
#else
    return (Vec)widen(bytes);  // never called
#endif
  }

  static VK_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    VK_PAIRS("vpmaddwd", "vpaddd", a, b, sum);
    return sum;
  }
};

// As Words, with four bytes in a word and sums that are int32. It needs cpu::has_byte_dot().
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

// Bytes without VNNI. Each half of a word sums its products over kGroup words in 16 bits, so the positive
// weights among those eight must add up to at most 128, and the negative ones too.
struct BoundedWords : ByteWords {
  static constexpr int kGroup = 4;

  static VK_INLINE Vec multiply([[maybe_unused]] Vec unsigned_bytes, Vec signed_bytes) {
#if defined(__AVX2__)
    asm("vpmaddubsw %2, %1, %0" : "=v"(signed_bytes) : "v"(unsigned_bytes), "v"(signed_bytes));
#endif
    return signed_bytes;
  }

  static VK_INLINE Vec multiply_add_halves(Vec unsigned_bytes, Vec signed_bytes, Vec halves) {
    VK_PAIRS("vpmaddubsw", "vpaddw", unsigned_bytes, signed_bytes, halves);
    return halves;
  }

  // The sum stays in memory, as the halves fill the registers.
  static VK_INLINE void add_halves([[maybe_unused]] Vec halves, [[maybe_unused]] Vec& sum) {
#if defined(__AVX2__)
    asm("vpmaddwd %2, %1, %1\nvpaddd %0, %1, %1\nvmovaps %1, %0" : "+m"(sum), "+&v"(halves) : "v"(ones()));
#endif
  }

  static VK_INLINE Vec multiply_add(Vec unsigned_bytes, Vec signed_bytes, Vec sum) {
    return ShortWords::multiply_add(multiply(unsigned_bytes, signed_bytes), ones(), sum);
  }

  static VK_INLINE Vec ones() { return (Vec)(Bits{} + 0x00010001); }
};

#undef VK_PAIRS

template <class Dot>
constexpr bool kIsWhole = Dot::kPack == 4 || std::is_same_v<Dot, ShortWords>;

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

VK_INLINE void store_low(int16_t* to, Ints x) {
  const Shorts shorts = __builtin_convertvector(x, Shorts);
  memcpy(to, &shorts, sizeof shorts);
}

// Writes the low byte of each lane.
VK_INLINE void store_low(uint8_t* to, Ints x) {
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
