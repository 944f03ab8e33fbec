// A thread for each pixel of the canvas.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/values.h"
#include "ops/letterbox/taps.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 256;

struct Params {
  Tensor canvas, image;  // in bytes
  int64_t left, top, width, height;
  ResizedAxis down, across;
  Divisor columns;
};

VK_KERNEL(kThreads, 4) letterbox_kernel(const Params p) {
  int y = block_index() * kThreads + thread_index();
  const int x = p.columns.take(y);
  if (y >= p.canvas.shape[0]) return;
  int levels[] = {kPaddingLevel, kPaddingLevel, kPaddingLevel};
  if (p.top <= y && y < p.top + p.height && p.left <= x && x < p.left + p.width) {
    const Taps rows = p.down.taps(y - p.top), columns = p.across.taps(x - p.left);
    VK_UNROLLED (int c = 0; c < 3; ++c) {
      const auto line = [&](int row) {
        return mix_across(columns, load(p.image.at<uint8_t>(row, columns.first) + c),
                          load(p.image.at<uint8_t>(row, columns.second) + c));
      };
      levels[c] = mix_down(rows, line(rows.first), line(rows.second));
    }
  }
  VK_UNROLLED (int c = 0; c < 3; ++c)
    store_float(p.canvas.at<char>(y, x), p.canvas.dtype, c, levels[c] / 255.0f);
}

void letterbox(Context& context, Tensor canvas, Tensor image, int64_t left, int64_t top, int64_t width,
               int64_t height) {
  launch(context, letterbox_kernel, ceil_div(canvas.shape[0] * canvas.shape[1], kThreads), kThreads, 0,
         {in_bytes(canvas), image, left, top, width, height, ResizedAxis(image.shape[0], height, false),
          ResizedAxis(image.shape[1], width, true), Divisor(canvas.shape[1])});
}

const Export exported("letterbox", letterbox);

}  // namespace
}  // namespace vk::cuda
