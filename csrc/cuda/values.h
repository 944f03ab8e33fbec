// Reading and writing numbers of any dtype, as floats.
#pragma once

#include <cmath>

#include "core/activation.h"
#include "cuda/hardware.h"

namespace vk::cuda {

constexpr float kInfinity = INFINITY, kNan = NAN, kLowest = -3.402823466e38f;
constexpr float kLog2E = 1.44269504089f, kLn2 = 0.69314718056f;

// These keep 32-bit integers narrow. Floats take fmaxf.
template <class A, class B>
VK_ANYWHERE constexpr auto min(A a, B b) {
  return a < b ? a : b;
}

template <class A, class B>
VK_ANYWHERE constexpr auto max(A a, B b) {
  return a > b ? a : b;
}

template <class T, int N>
struct Pack {
  T values[N];

  VK_DEVICE T& operator[](int i) { return values[i]; }
  VK_DEVICE T operator[](int i) const { return values[i]; }
};

using Chunk = Pack<uint32_t, 4>;  // the widest access

VK_DEVICE float widen(float x) { return x; }
VK_DEVICE float widen(BFloat16 x) { return float_of(uint32_t{x.bits} << 16); }

template <class T>
VK_DEVICE T narrow(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    return {static_cast<uint16_t>(round_pair<T>(x, 0))};
  }
}

template <int N, class T>
VK_DEVICE Pack<T, N> load_pack(const T* from) {
  return load(reinterpret_cast<const Pack<T, N>*>(from));
}

// N values as they were loaded, or zeros unless `wanted`. A thread waits for a load at its first use, and
// even splitting a word is a use, so a kernel makes several of these before it reads any.
template <class T, int N>
class Loaded {
 public:
  Loaded() = default;
  VK_DEVICE Loaded(const T* from, bool wanted = true)
      : stored_(wanted ? load(reinterpret_cast<const Stored*>(from)) : Stored{}) {}

  VK_DEVICE float operator[](int i) const {
    if constexpr (kPaired) {
      return widen(T{static_cast<uint16_t>(stored_[i / 2] >> 16 * (i % 2))});
    } else {
      return widen(stored_[i]);
    }
  }

 private:
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  using Stored = std::conditional_t<kPaired, Pack<uint32_t, (N + 1) / 2>, Pack<T, N>>;

  Stored stored_;
};

template <int N, class T>
VK_DEVICE void store_floats(T* to, const Pack<float, N>& wide) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    Pack<uint32_t, N / 2> pairs;
    VK_UNROLLED (int i = 0; i < N / 2; ++i) pairs[i] = round_pair<T>(wide[2 * i], wide[2 * i + 1]);
    store(reinterpret_cast<Pack<uint32_t, N / 2>*>(to), pairs);
  } else {
    Pack<T, N> stored;
    VK_UNROLLED (int i = 0; i < N; ++i) stored[i] = narrow<T>(wide[i]);
    store(reinterpret_cast<Pack<T, N>*>(to), stored);
  }
}

// For kernels that are compiled once for all dtypes.
VK_DEVICE float widen(uint32_t bits, DType dtype) {
  if (dtype == DType::float16) return widen(Half{static_cast<uint16_t>(bits)});
  return float_of(dtype == DType::float32 ? bits : bits << 16);
}

VK_DEVICE float load_float(const void* row, DType dtype, int64_t i) {
  if (dtype == DType::float32) return load(static_cast<const float*>(row) + i);
  return widen(load(static_cast<const uint16_t*>(row) + i), dtype);
}

VK_DEVICE void store_float(void* row, DType dtype, int64_t i, float x) {
  if (dtype == DType::float32) return store(static_cast<float*>(row) + i, x);
  store(static_cast<uint16_t*>(row) + i,
        dtype == DType::float16 ? narrow<Half>(x).bits : narrow<BFloat16>(x).bits);
}

// A row of a tensor whose strides are in bytes. Indices without a sign shorten the 64-bit multiplications.
template <class... Index>
VK_DEVICE char* row_at(const Tensor& x, Index... index) {
  return x.at<char>(static_cast<uint32_t>(index)...);
}

template <class... Index>
VK_DEVICE int64_t load_integer(const Tensor& x, Index... index) {
  return x.dtype == DType::int32 ? load(x.at<int32_t>(index...)) : load(x.at<int64_t>(index...));
}

VK_DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

VK_DEVICE float activate(float x, Activation activation) {
  if (activation == Activation::silu) return x * sigmoid(x);
  if (activation == Activation::gelu) return 0.5f * x * (1 + erff(x * 0.70710678119f));
  return activation == Activation::relu && x < 0 ? 0 : x;
}

// An integer that sorts as the float does, with both zeros alike. It is never 0, except for a NaN.
VK_DEVICE uint32_t rank_of(float x) {
  const uint32_t bits = bits_of(x == 0 ? 0 : x);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

VK_DEVICE float ranked_value(uint32_t rank) { return float_of(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

}  // namespace vk::cuda
