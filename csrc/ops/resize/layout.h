// A row of `layout`: where a source's bytes are, and its place in the canvas.
#pragma once

#include "core/tensor.h"

namespace vk {

constexpr int64_t kMostPixels = 1 << 30;  // of a source

struct PixelSource {
  int64_t offset, row_stride, pixel_stride, channel_stride, width, height;

  VK_ANYWHERE int64_t byte(int64_t x, int64_t y) const { return offset + y * row_stride + x * pixel_stride; }

  // No value, however wild, overflows here.
  VK_ANYWHERE bool lies_in(int64_t bytes) const {
    if (width < 1 || height < 1 || width > kMostPixels || height > kMostPixels) return false;
    const auto fits = [=](int64_t steps, int64_t stride) {
      return stride >= 0 && static_cast<float>(steps) * stride <= 2.0f * bytes;
    };
    return width * height <= kMostPixels && fits(1, offset) && fits(height - 1, row_stride) &&
           fits(width - 1, pixel_stride) && fits(2, channel_stride) &&
           byte(width - 1, height - 1) + 2 * channel_stride < bytes;
  }
};

struct Place {
  int64_t left, top, width, height;

  VK_ANYWHERE bool is_empty() const { return !width || !height; }

  VK_ANYWHERE bool lies_in(int64_t columns, int64_t rows) const {
    return (left | top | width | height) >= 0 && width <= columns - left && height <= rows - top;
  }
};

struct PixelLayout {
  // read(i) gives column i.
  template <class Read>
  VK_ANYWHERE explicit PixelLayout(Read read)
      : source{read(0), read(1), read(2), read(3), read(4), read(5)},
        place{read(6), read(7), read(8), read(9)} {}

  PixelSource source;
  Place place;
};

}  // namespace vk
