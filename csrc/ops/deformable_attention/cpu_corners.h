// The four corners of bilinear samples, with a sample in each lane.
#pragma once

#include "cpu/math.h"
#include "ops/deformable_attention/params.h"

namespace vk::VK_ISA {

constexpr int kMostChannels = 256;

// Up to a vector of a row that has n >= 0 elements left, whatever its dtype.
VK_INLINE Vec load_any(const Tensor& x, int64_t offset, int64_t n) {
  if (x.dtype == DType::float32) return load(x.at<float>() + offset, n);
  return x.dtype == DType::bfloat16 ? load(x.at<BFloat16>() + offset, n) : load(x.at<Half>() + offset, n);
}

VK_INLINE int64_t row_offset(const Tensor& x, int64_t image, int64_t query, int64_t head) {
  return image * x.strides[0] + query * x.strides[1] + head * x.strides[2];
}

VK_INLINE Bits integers(Vec x) { return (Bits) __builtin_convertvector(x, Ints); }

template <int Parity>
struct Alternate {
  static constexpr int from(int i) { return 2 * i + Parity; }
};

// The level of each lane. Nothing lies in one without a size.
struct Maps {
  Vec height, width;
  Bits start;
};

// Corner c lies c % 2 to the right of the first, and c / 2 below it.
struct Corners {
  static constexpr uint32_t kOutside = ~0u;

  Bits keys[4];
  Vec right, down;  // from the first corner, in [0, 1); NaN for a NaN

  // `low` and `high` hold the pairs of x and y.
  VK_INLINE Corners(Vec low, Vec high, const Maps& maps) {
    const Vec left = first_pixel(shuffle<Alternate<0>>(low, high), maps.width, right);
    const Vec top = first_pixel(shuffle<Alternate<1>>(low, high), maps.height, down);
    const Bits x = integers(left), y = integers(top), width = integers(maps.width);
    const Bits height = integers(maps.height), first = maps.start + y * width + x;
    VK_UNROLL
    for (uint32_t c = 0; c < 4; ++c) {
      const Bits key = first + c % 2 + (c / 2 ? width : Bits{}), outside = Bits{} + kOutside;
      keys[c] = y + c / 2 < height ? x + c % 2 < width ? key : outside : outside;
    }
  }

  VK_INLINE Vec weight(int c) const { return (c % 2 ? right : 1.0f - right) * (c / 2 ? down : 1.0f - down); }

 private:
  // Whatever lies far outside, or is NaN, is moved to just outside.
  static VK_INLINE Vec first_pixel(Vec location, Vec side, Vec& fraction) {
    const Vec place = maximum(splat(-2.0f), minimum(side, location * side - 0.5f));
    const Vec pixel = floor(maximum(place, splat(-2.0f)));
    fraction = place - pixel;
    return pixel;
  }
};

// The corners' rows of one head's values. One outside reads zeros: a weight of 0 would let a NaN through.
template <class T>
class CornerRows {
 public:
  VK_INLINE CornerRows(const Corners& corners, const Tensor& value, int64_t image, int64_t head) {
    alignas(64) static constexpr T kZeros[kMostChannels] = {};
    const Addresses zeros = Addresses{} + reinterpret_cast<uint64_t>(kZeros);
    const uint64_t base = reinterpret_cast<uint64_t>(value.at<T>(image, 0, head));
    const uint64_t stride = value.strides[1] * sizeof(T);
    VK_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Addresses pairs = (Addresses)corners.keys[i / 2], keys = i % 2 ? pairs >> 32 : pairs & 0xffffffff;
      const Addresses found = keys == Corners::kOutside ? zeros : base + keys * stride;
      memcpy(rows_[i / 2][i % 2], &found, sizeof found);
    }
    asm("" : "+m"(rows_));  // loading an address is cheaper than extracting it from a register
  }

  VK_INLINE const T* operator()(int corner, int lane) const { return rows_[corner][lane % 2][lane / 2]; }

 private:
  using Addresses = uint64_t __attribute__((vector_size(4 * kLanes)));

  alignas(64) const T* rows_[4][2][kLanes / 2];
};

// Finds the corners of a head's samples, a vector of them at a time.
class Sampler {
 public:
  explicit Sampler(const Sampling& sampling)
      : s_(sampling),
        samples_(s_.weights.shape[3]),
        maps_(ceil_div(samples_, kLanes) * sizeof(Maps) / sizeof(float)) {
    for (int64_t i = 0; i < round_up(samples_, kLanes); ++i) {
      const Level level = i < samples_ ? s_.levels[i / (samples_ / s_.level_count)] : Level{};
      Maps& to = reinterpret_cast<Maps*>(maps_.part())[i / kLanes];
      to.height[i % kLanes] = level.height, to.width[i % kLanes] = level.width;
      to.start[i % kLanes] = level.start;
    }
  }

  // Calls body(first sample, their count, maps, corners, weights).
  template <class Body>
  VK_INLINE void for_each(int64_t image, int64_t query, int64_t head, Body body) const {
    const int64_t locations = row_offset(s_.locations, image, query, head);
    const int64_t weights = row_offset(s_.weights, image, query, head);
    const Maps* maps = reinterpret_cast<const Maps*>(maps_.part());
    for (int64_t first = 0; first < samples_; first += kLanes, ++maps) {
      const int64_t count = min(kLanes, samples_ - first), at = locations + 2 * first;
      const Vec high = 2 * count > kLanes ? load_any(s_.locations, at + kLanes, 2 * count - kLanes) : Vec{};
      body(first, count, *maps, Corners(load_any(s_.locations, at, 2 * count), high, *maps),
           load_any(s_.weights, weights + first, count));
    }
  }

 private:
  const Sampling& s_;
  const int64_t samples_;
  const cpu::Buffer maps_;
};

}  // namespace vk::VK_ISA
