// The arithmetic of Pillow's and OpenCV's 8-bit resizes, as the CPU and the GPU both do it.
#pragma once

#include <cmath>
#include <string>

#include "ops/resize/layout.h"

namespace vk {

enum class Filter { opencv, bilinear, bicubic };  // Pillow's are numbered by their radius

inline Filter filter_named(const std::string& name) {
  return name == "opencv" ? Filter::opencv : name == "bilinear" ? Filter::bilinear : Filter::bicubic;
}

VK_ANYWHERE int32_t clamped(int32_t x, int32_t most) { return x < 0 ? 0 : x > most ? most : x; }

// What a uint8 canvas holds for a value. NaN gives 0.
VK_ANYWHERE uint8_t to_byte(float x) { return x > 0 ? x < 255 ? rintf(x) : 255 : 0; }

// ---- Pillow: a pass along each axis, with weights out of 2^22

constexpr int32_t kWeightBits = 22, kHalfLevel = 1 << (kWeightBits - 1);

VK_ANYWHERE int32_t level_of(int32_t sum) { return clamped(sum >> kWeightBits, 255); }

// The order of the passes changes the rounding, and Pillow's releases differ in it.
enum class Order { across_first, down_if_very_tall, down_if_it_shrinks_more };

VK_ANYWHERE bool goes_down_first(Order order, const PixelSource& from, const Place& to) {
  if (order == Order::across_first || from.height <= to.height) return false;
  if (order == Order::down_if_very_tall) return from.height > 100 * from.width;
  return from.height - to.height > 2 * (from.width - to.width);
}

// The source pixels that one output mixes.
struct Span {
  int32_t first, count;
  double centre, total;  // of the weights, before they are normalised
};

class PillowAxis {
 public:
  VK_ANYWHERE PillowAxis(Filter filter, int32_t source, int32_t target)
      : step_(static_cast<double>(static_cast<float>(source)) / target),
        radius_(static_cast<int>(filter) * (step_ < 1 ? 1 : step_)),
        squeeze_(step_ < 1 ? 1 : 1 / step_),
        source_(source),
        cubic_(filter == Filter::bicubic),
        same_(source == target) {}

  VK_ANYWHERE int32_t most_taps() const { return same_ ? 1 : min(2 * radius_ + 2, source_); }

  VK_ANYWHERE Span span(int32_t index) const {
    if (same_) return {index, 1, index + 0.5, 1};
    const double centre = (index + 0.5) * step_;
    const int32_t first = max(centre - radius_ + 0.5, 0), end = min(centre + radius_ + 0.5, source_);
    Span span{first, static_cast<int32_t>(max(end - first, 0)), centre, 0};
    for (int32_t x = first; x < end; ++x) span.total += curve(x, centre);
    return span;
  }

  // Of source pixel x.
  VK_ANYWHERE int32_t weight(const Span& span, int32_t x) const {
    const double share = curve(x, span.centre) / (span.total ? span.total : 1);
    return share * (1 << kWeightBits) + (share < 0 ? -0.5 : 0.5);
  }

 private:
  VK_ANYWHERE double curve(int32_t x, double centre) const {
    const double d = fabs((x - centre + 0.5) * squeeze_);
    if (!cubic_) return d < 1 ? 1 - d : 0;
    return d < 1 ? (1.5 * d - 2.5) * d * d + 1 : d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.5 : 0;
  }

  double step_, radius_, squeeze_;
  int32_t source_;
  bool cubic_, same_;
};

// ---- OpenCV: two pixels along each axis, with weights out of 2048

struct Taps {
  int32_t first, second, first_weight, second_weight;
};

class OpenCvAxis {
 public:
  VK_ANYWHERE OpenCvAxis(int32_t source, int32_t target, bool across)
      : step_(1 / (static_cast<double>(target) / source)), last_(source - 1), snaps_(across) {}

  VK_ANYWHERE Taps taps(int32_t index) const {
    const float place = static_cast<float>((index + 0.5) * step_ - 0.5), whole = floorf(place);
    const int32_t first = static_cast<int32_t>(whole);
    const float part = snaps_ && (first < 0 || first >= last_) ? 0 : place - whole;
    return {clamped(first, last_), clamped(first + 1, last_), static_cast<int32_t>(rintf((1 - part) * 2048)),
            static_cast<int32_t>(rintf(part * 2048))};
  }

 private:
  double step_;
  int32_t last_;
  bool snaps_;  // beyond the outer centres, the first pixel gets all the weight
};

// Of integers, or of vectors of them.
template <class Levels>
VK_ANYWHERE Levels mix_across(const Taps& taps, Levels first, Levels second) {
  return (first * taps.first_weight + second * taps.second_weight) >> 4;
}

VK_ANYWHERE int32_t mix_down(const Taps& taps, int32_t first, int32_t second) {
  return ((first * taps.first_weight >> 16) + (second * taps.second_weight >> 16) + 2) >> 2;
}

}  // namespace vk
