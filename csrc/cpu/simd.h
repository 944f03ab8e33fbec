// The SIMD vocabulary. Each build puts it, and every kernel above it, in its own namespace vk::VK_ISA.
// Kernels use no standard-library templates, whose code would be shared between the builds.
#pragma once

#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/tensor.h"

#define VK_UNROLL _Pragma("GCC unroll 32")

namespace vk::VK_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// Arithmetic, comparisons, ?: and [] work lane by lane, and a cast between equal sizes keeps the bits.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLowest = -__FLT_MAX__;

// A compile-time integer that a generic lambda can take.
template <int N>
struct Count {
  constexpr operator int() const { return N; }
};

// Calls body(Count<n>{}) for a run-time n in 1..Most.
template <int Most, class Body>
VK_INLINE void with_count(int64_t n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_count<Most - 1>(n, body);
  }
  body(Count<Most>{});
}

VK_INLINE Vec splat(float x) { return x - Vec{}; }

// Gives b where either is NaN.
VK_INLINE Vec maximum(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// Likewise.
VK_INLINE Vec minimum(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_min_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_min_ps(a, b);
#elif defined(__x86_64__)
  return _mm_min_ps(a, b);
#else
  return a < b ? a : b;
#endif
}

VK_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

VK_INLINE bool any_greater(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(a > b));
#else
  const Ints greater = a > b;
  return greater[0] | greater[1] | greater[2] | greater[3];
#endif
}

// ---- Loads and stores, which convert to and from float32 and need no alignment

VK_INLINE Bits widen(Shorts x) {
#if defined(__AVX512F__)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

VK_INLINE Vec decode(Vec x, float) { return x; }
VK_INLINE Vec encode(Vec x, float) { return x; }

VK_INLINE Vec to_floats(Ints x) { return __builtin_convertvector(x, Vec); }

Bytes encode(Vec, int8_t);  // never called: it only names what `load` reads

VK_INLINE Vec decode(Bytes x, int8_t) {
#if defined(__AVX512F__)
  return to_floats((Ints)_mm512_cvtepi8_epi32((__m128i)x));
#elif defined(__AVX2__)
  return to_floats((Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)x)));
#else
  return to_floats(__builtin_convertvector(x, Ints));
#endif
}

VK_INLINE Vec decode(Shorts x, BFloat16) { return (Vec)(widen(x) << 16); }

VK_INLINE Shorts encode(Vec x, BFloat16) {
#if defined(__AVX512BF16__)
  return (Shorts)_mm512_cvtneps_pbh(x);
#else
  const Bits bits = (Bits)x, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, Shorts);
#endif
}

VK_INLINE Vec decode(Shorts x, Half) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)x);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)x);
#else
  constexpr int kRebias = (127 - 15) << 23;
  const Bits bits = widen(x);
  const Ints size = (Ints)bits & 0x7fff;
  const Ints normal = (size << 13) + kRebias + ((size >= 0x7c00) & kRebias);
  const Ints subnormal = (Ints)(__builtin_convertvector(size, Vec) * 0x1p-24f);
  return (Vec)((Bits)(size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
#endif
}

VK_INLINE Shorts encode(Vec x, Half) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const Ints size = (Ints)x & 0x7fffffff;
  const Ints normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Floats from 0.5 up are as far apart as subnormal halves, so the addition does the rounding.
  const Ints subnormal = (Ints)((Vec)size + 0.5f) - (Ints)splat(0.5f);
  const Ints special = 0x7c00 + ((size > 0x7f800000) & 0x200);
  const Ints half = size >= (127 + 16) << 23 ? special : size < (127 - 14) << 23 ? subnormal : normal;
  return __builtin_convertvector((Bits)half | ((Bits)x >> 16 & 0x8000), Shorts);
#endif
}

template <class Raw>
VK_INLINE Raw load_raw(const void* from) {
  Raw raw;
  memcpy(&raw, from, sizeof raw);
  return raw;
}

// The first bytes (fewer than sizeof(Raw)), then zeros.
template <class Raw>
VK_INLINE Raw load_raw(const void* from, int64_t bytes) {
  Raw raw{};
#if defined(__AVX512F__)
  const __m512i wide = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  memcpy(&raw, &wide, sizeof raw);
#else
#if defined(__AVX2__)
  if constexpr (sizeof raw == sizeof(Vec)) {  // float32, as only AVX-512 packs halves this wide
    const Ints wanted = Ints{0, 4, 8, 12, 16, 20, 24, 28} < static_cast<int32_t>(bytes);
    return (Raw)_mm256_maskload_ps(static_cast<const float*>(from), (__m256i)wanted);
  }
#endif
  memcpy(&raw, from, bytes);
#endif
  return raw;
}

template <class T>
VK_INLINE Vec load(const T* from) {
  return decode(load_raw<decltype(encode(Vec{}, T{}))>(from), T{});
}

// Reads only the n >= 0 elements that are left in a row; lanes past them are zero.
template <class T>
VK_INLINE Vec load(const T* from, int64_t n) {
  if (__builtin_expect(n >= kLanes, 1)) return load(from);
  return decode(load_raw<decltype(encode(Vec{}, T{}))>(from, n * sizeof(T)), T{});
}

template <class T>
VK_INLINE void store(T* to, Vec x) {
  const auto raw = encode(x, T{});
  memcpy(to, &raw, sizeof raw);
}

template <class T>
VK_INLINE void store(T* to, Vec x, int64_t n) {
  if (__builtin_expect(n >= kLanes, 1)) return store(to, x);
  const auto raw = encode(x, T{});
  memcpy(to, &raw, n * sizeof(T));
}

// Calls body(i, left) for each vector of a row of n, where `left` is a constant for the whole vectors.
template <class Body>
VK_INLINE void for_vectors(int64_t n, Body body) {
  int64_t i = 0;
  _Pragma("GCC unroll 2") for (; i + kLanes <= n; i += kLanes) body(i, Count<kLanes>{});
  if (i < n) body(i, n - i);
}

// Converts a row to float32, with zeros up to a whole vector.
template <class T>
VK_INLINE void load_row(float* to, const T* from, int64_t n) {
  for_vectors(n, [=](int64_t i, auto left) { store(to + i, load(from + i, left)); });
}

// ---- Moves between lanes

// Lane i of the result is lane Pick::from(i) of a and b laid end to end.
template <class Pick, int... I>
VK_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::from(I)...);
#else
  return __builtin_shuffle(a, b, Ints{Pick::from(I)...});
#endif
}

template <class Pick>
VK_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Takes the low or high Size lanes of each 2 * Size, from a and b in turn.
template <int Size, bool High>
struct Exchange {
  static constexpr int from(int i) { return (i & ~Size) + (High ? Size : 0) + (i & Size ? kLanes : 0); }
};

template <int Size = 1>
VK_INLINE void transpose(Vec (&rows)[kLanes]) {
  VK_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & Size) continue;
    const Vec a = rows[i], b = rows[i + Size];
    rows[i] = shuffle<Exchange<Size, false>>(a, b);
    rows[i + Size] = shuffle<Exchange<Size, true>>(a, b);
  }
  if constexpr (2 * Size < kLanes) transpose<2 * Size>(rows);
}

// Lane i is the sum of the lanes of rows[i], added in the same order for every i.
template <int Size = kLanes / 2>
VK_INLINE Vec sum_each(const Vec* rows) {
  if constexpr (Size == 0) {
    return rows[0];
  } else {
    const Vec a = sum_each<Size / 2>(rows), b = sum_each<Size / 2>(rows + Size);
    return shuffle<Exchange<Size, false>>(a, b) + shuffle<Exchange<Size, true>>(a, b);
  }
}

// Every lane gets the combination of all lanes.
template <int Size = kLanes / 2, class Combine>
VK_INLINE Vec across_lanes(Vec x, Combine combine) {
  x = combine(shuffle<Exchange<Size, false>>(x, x), shuffle<Exchange<Size, true>>(x, x));
  if constexpr (Size > 1) return across_lanes<Size / 2>(x, combine);
  return x;
}

VK_INLINE Vec sum_all(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return a + b; });
}

VK_INLINE Vec max_all(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return maximum(a, b); });
}

// The first n lanes of x, then filler.
VK_INLINE Vec keep_first(Vec x, int64_t n, float filler) {
  static constexpr int32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  if (__builtin_expect(n >= kLanes, 1)) return x;
  return load_raw<Ints>(kIndex) < static_cast<int32_t>(n) ? x : splat(filler);
}

}  // namespace vk::VK_ISA
