// Each side of a box has a vector lane, so its softmax needs no sum across lanes.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "ops/decode_boxes/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kAnchors = kLanes / 4;

template <class T>
VK_INLINE Vec distances_from(const DecodeBoxesParams& p, int64_t image, int64_t y, int64_t x) {
  Vec logits[kSideBins / kLanes][kLanes], top = splat(kLowest), total = {}, moment = {};
  VK_UNROLL
  for (int part = 0; part < kSideBins / kLanes; ++part) {
    VK_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const T* const anchor = p.bins.at<T>(image, y, min(x + i / 4, p.bins.shape[2] - 1));
      logits[part][i] = load(anchor + i % 4 * kSideBins + part * kLanes);
    }
    transpose(logits[part]);
    for (const Vec logit : logits[part]) top = maximum(logit, top);
  }
  VK_UNROLL
  for (int bin = 0; bin < kSideBins; ++bin) {
    const Vec weight = exp2((logits[bin / kLanes][bin % kLanes] - top) * kLog2E);
    total += weight, moment = fma(weight, splat(bin), moment);
  }
  return moment / total;
}

}  // namespace

void decode_boxes(const DecodeBoxesParams& p) {
  const int64_t height = p.bins.shape[1], width = p.bins.shape[2];
  dispatch_float(p.bins.dtype, [&](auto type) {
    parallel_for(
        p.threads, p.bins.shape[0] * height, grain_for(width * 64), [&](int64_t begin, int64_t end, int) {
          for (int64_t row = begin; row < end; ++row) {
            const int64_t image = row / height, y = row % height;
            for (int64_t x = 0; x < width; x += kAnchors) {
              const Vec distances = distances_from<decltype(type)>(p, image, y, x);
              for (int i = 0; i < min(kAnchors, width - x); ++i) {
                float* const box = p.boxes.at<float>(image, y * width + x + i);
                const float centre[] = {x + i + 0.5f, y + 0.5f};
                VK_UNROLL
                for (int side = 0; side < 4; ++side)
                  box[side] = p.stride * (centre[side % 2] + (side < 2 ? -1 : 1) * distances[4 * i + side]);
              }
            }
          }
        });
  });
}

}  // namespace vk::VK_ISA
