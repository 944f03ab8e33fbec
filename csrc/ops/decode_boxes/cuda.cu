// A thread for each side of each box.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/values.h"
#include "ops/decode_boxes/params.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128;

struct Params {
  Tensor boxes, bins;
  int anchors;
  float stride;
  Divisor width, height;
};

template <class T, int N>
VK_KERNEL(kThreads, 4) decode_boxes_kernel(const Params p) {
  int image = block_index() * (kThreads / 4) + thread_index() / 4;
  if (image >= p.anchors) return;
  const int side = thread_index() % 4, x = p.width.take(image), y = p.height.take(image);
  Loaded<T, N> logits[kSideBins / N];
  VK_UNROLLED (int i = 0; i < kSideBins / N; ++i)
    logits[i] = {p.bins.at<T>(image, y, x) + side * kSideBins + i * N};
  float top = kLowest, total = 0, moment = 0;
  VK_UNROLLED (int bin = 0; bin < kSideBins; ++bin) top = fmaxf(top, logits[bin / N][bin % N]);
  VK_UNROLLED (int bin = 0; bin < kSideBins; ++bin) {
    const float weight = fast_exp2((logits[bin / N][bin % N] - top) * kLog2E);
    total += weight, moment = fmaf(weight, bin, moment);
  }
  const float centre = (side % 2 ? y : x) + 0.5f, distance = moment / total;
  store(p.boxes.at<float>(image, y * p.width.value() + x) + side,
        p.stride * (side < 2 ? centre - distance : centre + distance));
}

void decode_boxes(Context& context, Tensor boxes, Tensor bins, int64_t stride) {
  const int anchors = boxes.shape[0] * boxes.shape[1];
  dispatch_vectors(bins.dtype, is_aligned(bins, 4), [&](auto type, auto together) {
    launch(
        context, decode_boxes_kernel<decltype(type), together>, ceil_div(anchors, kThreads / 4), kThreads, 0,
        {boxes, bins, anchors, static_cast<float>(stride), Divisor(bins.shape[2]), Divisor(bins.shape[1])});
  });
}

const Export exported("decode_boxes", decode_boxes);

}  // namespace
}  // namespace vk::cuda
