// From a map of activations to 8 bits, as reference/fused.py defines it.
#pragma once

#include "cpu/bytes.h"
#include "cpu/parallel.h"
#include "ops/convolve/epilogue.h"

namespace vk::VK_ISA {

// The lowest and the highest of some values and zero, found without widening them. As unsigned numbers the
// negative ones come last, and as signed numbers the positive ones. Each side ends in its infinity and NaN.
template <class T>
class Range {
 public:
  VK_INLINE void add(const T* row, int64_t n) {
    for (int64_t i = 0; i < n; i += kCount) {
      const Vec x =
          i + kCount <= n ? load_raw<Vec>(row + i) : (Vec)load_bytes(bytes(row + i), (n - i) * sizeof(T));
      low_ = (Lows)x > low_ ? (Lows)x : low_, high_ = (Highs)x > high_ ? (Highs)x : high_;
    }
  }

  VK_INLINE void add(const Range& other) {
    low_ = other.low_ > low_ ? other.low_ : low_, high_ = other.high_ > high_ ? other.high_ : high_;
  }

  // The zero point is rounded up, so 254 steps never pass 255.
  VK_INLINE Levels levels() const {
    Unsigned low = Unsigned{1} << (8 * sizeof(T) - 1);
    Signed high = 0;
    for (int i = 0; i < kCount; ++i)
      low = low_[i] > low ? low_[i] : low, high = high_[i] > high ? high_[i] : high;
    const float depth = -value_of(low), step = value_of(high) / 254 + depth / 254;
    const bool usable = step >= kLeastStep && step < kInfinity;
    return {step + step * 0, usable ? static_cast<int32_t>(__builtin_ceilf(depth * (1 / step))) : 0};
  }

  static constexpr float kLeastStep = 1e-30f;

 private:
  using Signed = std::conditional_t<sizeof(T) == 2, int16_t, int32_t>;
  using Unsigned = std::make_unsigned_t<Signed>;
  typedef Signed Highs __attribute__((vector_size(sizeof(Vec))));
  typedef Unsigned Lows __attribute__((vector_size(sizeof(Vec))));
  static constexpr int kCount = sizeof(Vec) / sizeof(T);

  static VK_INLINE const uint8_t* bytes(const T* x) { return reinterpret_cast<const uint8_t*>(x); }
  static VK_INLINE float value_of(Unsigned bits) { return load(reinterpret_cast<const T*>(&bits), 1)[0]; }

  Lows low_{};
  Highs high_{};
};

// x in bytes, inside its padding. A 1x1 layer has levels for each line, and any other for each image.
template <class T>
class RoundedMap {
 public:
  explicit RoundedMap(const ConvolveParams& p)
      : p_(p),
        pointwise_(p.weight.shape[1] * p.weight.shape[2] == 1),
        x_(pointwise_ ? skipping(p.x, p.stride) : p.x),
        height_(x_.shape[1] + 2 * p.padding),
        width_(x_.shape[2] + 2 * p.padding),
        stride_(round_up(width_ * x_.shape[3] + kLanes, kCacheLine)),
        bytes_(x_.shape[0] * height_ * stride_ / sizeof(float)),
        levels_(x_.shape[0] * (pointwise_ ? height_ : 1) * sizeof(Levels) / sizeof(float)) {
    if (!pointwise_) measure_images();
    for_lines([&](int64_t image, int64_t y, int) {
      Levels& own = levels()[pointwise_ ? image * height_ + y : image];
      if (pointwise_) own = range_of(image, y).levels();
      round_line(image, y, own);
    });
  }

  // The same convolution, of the bytes.
  ConvolveParams params() const {
    ConvolveParams p = p_;
    p.x = {bytes_.part(),
           DType::uint8,
           4,
           {x_.shape[0], height_, width_, x_.shape[3]},
           {height_ * stride_, stride_, x_.shape[3], 1}};
    p.stride = pointwise_ ? 1 : p.stride, p.padding = 0;
    p.levels = levels(), p.rows_of_levels = p.out.shape[2] * (pointwise_ ? 1 : p.out.shape[1]);
    return p;
  }

 private:
  static Tensor skipping(Tensor x, int64_t stride) {
    for (int axis : {1, 2}) x.shape[axis] = ceil_div(x.shape[axis], stride), x.strides[axis] *= stride;
    return x;
  }

  Levels* levels() const { return reinterpret_cast<Levels*>(levels_.part()); }

  template <class Body>
  void for_lines(Body body) const {
    parallel_for(p_.threads, x_.shape[0] * x_.shape[1], grain_for(x_.shape[2] * x_.shape[3]),
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t i = begin; i < end; ++i) body(i / x_.shape[1], i % x_.shape[1], thread);
                 });
  }

  // Calls body(first value, its place in the line, count) for each contiguous run of a line.
  template <class Body>
  VK_INLINE void for_runs(int64_t image, int64_t y, Body body) const {
    const int64_t channels = x_.shape[3], apart = x_.strides[2];
    const int64_t pixels = apart == channels ? x_.shape[2] : 1, runs = x_.shape[2] / pixels;
    const T* from = x_.at<T>(image, y);
    for (int64_t x = 0; x < runs; ++x, from += apart) body(from, x * channels, pixels * channels);
  }

  VK_INLINE Range<T> range_of(int64_t image, int64_t y) const {
    Range<T> range;
    for_runs(image, y, [&](const T* from, int64_t, int64_t count) { range.add(from, count); });
    return range;
  }

  void measure_images() const {
    const cpu::Buffer ranges(x_.shape[0] * x_.shape[1] * sizeof(Range<T>) / sizeof(float));
    Range<T>* line = reinterpret_cast<Range<T>*>(ranges.part());
    for_lines([&](int64_t image, int64_t y, int) { line[image * x_.shape[1] + y] = range_of(image, y); });
    for (int64_t image = 0; image < x_.shape[0]; ++image) {
      Range<T> range;
      for (int64_t y = 0; y < x_.shape[1]; ++y) range.add(*line++);
      levels()[image] = range.levels();
    }
  }

  // With the padding beside it, and above the first line and below the last.
  __attribute__((noinline)) void round_line(int64_t image, int64_t y, const Levels levels) const {
    const int64_t padding = p_.padding, side = padding * x_.shape[3];
    uint8_t* const line =
        reinterpret_cast<uint8_t*>(bytes_.part()) + (image * height_ + padding + y) * stride_;
    const float factor = levels.step >= Range<T>::kLeastStep ? 1 / levels.step : 0;
    for_runs(image, y, [=](const T* from, int64_t place, int64_t count) {
      for_vectors(count, [=](int64_t i, auto left) {
        store_low(line + side + place + i, round_to_ints(load(from + i, left) * factor) + levels.zero);
      });
    });
    memset(line, levels.zero, side), memset(line + side + x_.shape[2] * x_.shape[3], levels.zero, side);
    if (y == 0) memset(line - padding * stride_, levels.zero, padding * stride_);
    if (y + 1 == x_.shape[1]) memset(line + stride_, levels.zero, padding * stride_);
  }

  const ConvolveParams& p_;
  const bool pointwise_;
  const Tensor x_;
  const int64_t height_, width_, stride_;
  const cpu::Buffer bytes_, levels_;
};

}  // namespace vk::VK_ISA
