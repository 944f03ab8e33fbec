// Functions of a vector.
#pragma once

#include <type_traits>

#include "core/activation.h"
#include "cpu/simd.h"

namespace vk::VK_ISA {

constexpr float kLog2E = 1.44269504088896341f, kLn2 = 0.693147180559945309f;

// Rounds down; x must fit an int32.
VK_INLINE Vec floor(Vec x) {
#if defined(__AVX512F__)
  return _mm512_floor_ps(x);
#elif defined(__AVX2__)
  return _mm256_floor_ps(x);
#else
  const Vec cut = __builtin_convertvector(__builtin_convertvector(x, Ints), Vec);
  return cut > x ? cut - 1.0f : cut;
#endif
}

// 2^x for x <= 128: exactly 1 at 0, 0 at -inf and inf at 128; NaN stays. The polynomials are minimax fits on
// [0, 1), with a relative error of 9e-8, or 9e-5 when Coarse, which is for results that are rounded to
// bfloat16.
template <bool Coarse = false>
VK_INLINE Vec exp2(Vec x) {
#if defined(__AVX512F__)
  const Vec f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  x = maximum(splat(-127.0f), x);
  const Vec whole = floor(x), f = x - whole;
#endif
  Vec p;
  if constexpr (Coarse) {
    p = fma(fma(splat(0.0770670464f), f, splat(0.227644985f)), f, splat(0.695116788f));
  } else {
    p = fma(fma(splat(0.00186713083f), f, splat(0.00901702851f)), f, splat(0.0557999146f));
    p = fma(fma(p, f, splat(0.24016445f)), f, splat(0.693151312f));
  }
  p = fma(p, f, splat(1.0f));
#if defined(__AVX512F__)
  return _mm512_scalef_ps(p, x);
#else
  return p * (Vec)((Bits)(whole + (0x1p23f + 127)) << 23);  // the sum's low bits are the biased exponent
#endif
}

// The erf form, by Abramowitz and Stegun's 7.1.26 (absolute error 1.5e-7 in erf).
VK_INLINE Vec gelu(Vec x) {
  const Vec size = (Vec)((Bits)x & 0x7fffffff);
  const Vec t = 1.0f / fma(size, splat(0.3275911f * 0.70710678f), splat(1.0f));
  Vec p = fma(fma(splat(1.061405429f), t, splat(-1.453152027f)), t, splat(1.421413741f));
  p = fma(fma(p, t, splat(-0.284496736f)), t, splat(0.254829592f));
  const Vec tail = 0.5f * t * p * exp2(x * x * (-0.5f * kLog2E));
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

VK_INLINE Vec sigmoid_divisor(Vec x) { return 1.0f + exp2(minimum(splat(128.0f), x * -kLog2E)); }
VK_INLINE Vec sigmoid(Vec x) { return 1.0f / sigmoid_divisor(x); }

// x / (1 + 2^power), to a relative error of 2e-4.
VK_INLINE Vec coarse_gate(Vec x, Vec power) {
  const Vec divisor = 1.0f + exp2<true>(minimum(splat(128.0f), power));
#if defined(__AVX512F__)
  return x * _mm512_rcp14_ps(divisor);
#else
  return x / divisor;
#endif
}

// For a result that will be stored as T. bfloat16 keeps three digits, so it takes shorter ways; its GELU is a
// minimax fit with an absolute error of 3e-5.
template <class T = float>
VK_INLINE Vec activate(Vec x, Activation activation) {
  constexpr bool kCoarse = std::is_same_v<T, BFloat16>;
  if (activation == Activation::silu) return kCoarse ? coarse_gate(x, x * -kLog2E) : x / sigmoid_divisor(x);
  if (activation != Activation::gelu) return activation == Activation::relu ? maximum(Vec{}, x) : x;
  if constexpr (!kCoarse) return gelu(x);
  const Vec square = minimum(splat(50.0f), x * x);
  return coarse_gate(
      x, x * fma(fma(splat(0.0010142631f), square, splat(-0.10677572f)), square, splat(-2.3011213f)));
}

}  // namespace vk::VK_ISA
