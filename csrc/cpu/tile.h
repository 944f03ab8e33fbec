// Tile matmuls, the GEMM microkernels, accumulated in float32.
//
// Operands are made of 32-bit words, stored as floats. A word holds one float32, or, where the processor has
// a bfloat16 dot product, two bfloat16 that are neighbours along the summed axis.
#pragma once

#include "cpu/simd.h"

namespace vk::VK_ISA {

// The rows of a register tile that is up to kTileVectors wide.
constexpr int kTileRows = kRegisters / 4, kTileVectors = 3;

// Calls body(Count<dim>{}) for a tuned head size, and body(Count<0>{}) for any other.
template <class Body>
VK_INLINE void with_head_size(int64_t dim, Body body) {
  if (dim == 32) return body(Count<32>{});
  if (dim == 64) return body(Count<64>{});
  if (dim == 128) return body(Count<128>{});
  return body(Count<0>{});
}

template <class T>
struct Words {
  static constexpr int kPack = 1;  // elements in a word

  // A vector of words from a row that runs along the summed axis and has n elements left.
  template <class Stored>
  static VK_INLINE Vec along(const Stored* row, int64_t n) {
    return load(row, n);
  }
  // A vector of words from kPack rows that follow each other on the summed axis; `second` may be null.
  static VK_INLINE Vec across(const T* first, const T*, int64_t column, int64_t left) {
    return load(first + column, left);
  }
  static VK_INLINE Vec across(Vec first, Vec) { return first; }
  static VK_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) { return fma(a, b, sum); }
};

#if defined(__AVX512BF16__)
template <>
struct Words<BFloat16> {
  static constexpr int kPack = 2;

  static VK_INLINE Vec along(const BFloat16* row, int64_t n) {
    return __builtin_expect(n >= 2 * kLanes, 1) ? load_raw<Vec>(row) : load_raw<Vec>(row, 2 * n);
  }
  static VK_INLINE Vec across(const BFloat16* first, const BFloat16* second, int64_t column, int64_t left) {
    const Bits low = (Bits)load(first + column, left) >> 16;
    return (Vec)(second ? low | (Bits)load(second + column, left) : low);
  }
  static VK_INLINE Vec across(Vec first, Vec second) {
    const Bits index = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (Vec)_mm512_permutexvar_epi16((__m512i)(index | (index + 16) << 16),
                                         (__m512i)_mm512_cvtne2ps_pbh(second, first));
  }
  static VK_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};
#endif

template <class T>
VK_INLINE constexpr int64_t words_in(int64_t elements) {
  return ceil_div(elements, Words<T>::kPack);
}

// Copies a row that runs along the summed axis, with zeros up to a whole vector.
template <class T>
VK_INLINE void pack_along(float* to, const T* row, int64_t n) {
  if (Words<T>::kPack == 1) return load_row(to, row, n);
  for (int64_t i = 0; i < n; i += kLanes * Words<T>::kPack, to += kLanes)
    store(to, Words<T>::along(row + i, n - i));
}

// Copies `count` rows that follow each other on the summed axis, kPack of them into each row of words.
template <class T, class Row>
VK_INLINE void pack_across(float* to, int64_t stride, Row row, int64_t count, int64_t n) {
  for (int64_t r = 0; r < count; r += Words<T>::kPack, to += stride) {
    const T *first = row(r), *second = r + 1 < count ? row(r + 1) : nullptr;
    for_vectors(n, [=](int64_t i, auto left) { store(to + i, Words<T>::across(first, second, i, left)); });
  }
}

// Calls emit(r, v, sum) with the sum over i < depth of a[r * a_row + i * a_step] times vector v of
// b + i * b_step, for each of Rows rows and Vectors vectors.
template <class T, int Vectors, int Rows = kTileRows, class Emit>
VK_INLINE void tile_product(const float* a, int64_t a_row, int64_t a_step, const float* b, int64_t b_step,
                            int64_t depth, Emit emit) {
  Vec sums[Rows][Vectors] = {};
  _Pragma("GCC unroll 2") for (int64_t i = 0; i < depth; ++i, a += a_step, b += b_step) {
    Vec columns[Vectors];
    VK_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = load(b + v * kLanes);
    VK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec word = (Vec)(Bits{} + load_raw<uint32_t>(a + r * a_row));
      VK_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Words<T>::multiply_add(word, columns[v], sums[r][v]);
    }
  }
  VK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    VK_UNROLL
    for (int v = 0; v < Vectors; ++v) emit(r, v, sums[r][v]);
  }
}

}  // namespace vk::VK_ISA
