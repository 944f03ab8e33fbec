// Each step rounds to float32 just where the models' own code does: a last bit can change the bin.
#include "cuda/launch.h"
#include "cuda/values.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 256;

struct Params {
  float* coords;
  int64_t* tokens;
  int64_t count;
  float x_unit, y_unit;  // a bin's size under Florence-2's rule, and the side under Pix2Seq's
  float last;
  bool pix2seq;
};

template <bool kQuantizing>
VK_KERNEL(kThreads, 1) coords_kernel(const Params p) {
  const int64_t i = int64_t{block_index()} * kThreads + thread_index();
  if (i >= p.count) return;
  const float unit = i % 2 ? p.y_unit : p.x_unit;
  const auto clamped = [&](float bin) { return fminf(fmaxf(bin, 0), p.last); };  // NaN becomes 0
  if constexpr (kQuantizing) {
    const float scaled = load(p.coords + i) / unit;
    store(p.tokens + i, static_cast<int>(clamped(p.pix2seq ? scaled * p.last : scaled)));
  } else {
    const float bin = clamped(load(p.tokens + i));
    store(p.coords + i, (p.pix2seq ? bin / p.last : bin + 0.5f) * unit);
  }
}

template <bool kQuantizing>
void convert(Context& context, Tensor out, Tensor given, double width, double height, int64_t bins,
             std::string rule) {
  const bool pix2seq = rule == "pix2seq";
  const double parts = pix2seq ? 1 : bins;
  launch(context, coords_kernel<kQuantizing>, ceil_div(out.shape[0], kThreads), kThreads, 0,
         {(kQuantizing ? given : out).at<float>(0), (kQuantizing ? out : given).at<int64_t>(0), out.shape[0],
          static_cast<float>(width / parts), static_cast<float>(height / parts), static_cast<float>(bins - 1),
          pix2seq});
}

const Export quantize("quantize_coords", convert<true>), dequantize("dequantize_coords", convert<false>);

}  // namespace
}  // namespace vk::cuda
