// Which cells a pixel sees, and how pixels are tiled, for both the CPU and the GPU. The two axes are alike.
#pragma once

#include "core/tensor.h"

namespace vk {

constexpr int kTileSide = 8, kTilePixels = kTileSide * kTileSide;

struct Interval {
  int begin, end;

  VK_ANYWHERE int size() const { return end - begin; }
};

class Windows {
 public:
  // Tiles are shifted to start where the windows do. With 8 pixels to a cell, that makes a tile see one cell
  // fewer along each axis.
  VK_INLINE Windows(int64_t side, int64_t cells) : side_(side), cells_(cells) {
    int pixel = 0;
    while (pixel < side && of(pixel).begin == 0) ++pixel;
    shift_ = pixel < side ? round_up(pixel, kTileSide) - pixel : 0;
  }

  // These are the reference's steps in float32, so ties fall as they do there.
  VK_ANYWHERE Interval of(int pixel) const {
    const float centre = (pixel + 0.5f) / side_, low = centre - 0.1f, high = centre + 0.1f;
    const float first = (low < 0 ? 0 : low) * cells_, last = (high > 1 ? 1 : high) * cells_;
    return {static_cast<int>(first), static_cast<int>(last) + (static_cast<int>(last) < last)};
  }

  // What any of these pixels sees.
  VK_ANYWHERE Interval of(Interval pixels) const { return {of(pixels.begin).begin, of(pixels.end - 1).end}; }

  VK_ANYWHERE int tiles(int pixels) const { return (pixels + shift_ + kTileSide - 1) / kTileSide; }

  VK_ANYWHERE Interval tile(int index, int pixels) const {
    const int begin = index * kTileSide - shift_, end = begin + kTileSide;
    return {begin < 0 ? 0 : begin, end < pixels ? end : pixels};
  }

 private:
  float side_, cells_;
  int shift_;
};

}  // namespace vk
