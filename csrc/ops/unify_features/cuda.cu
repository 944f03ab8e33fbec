// A warp for each pixel, which takes one column of the softmax at a time. A lane has four outputs, and keeps
// the patch of each in registers for as long as its channel stays the same: up to 128 columns.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/unify_features/filters.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32, kEach = kFilters / 32, kPaddedTaps = 28;
static_assert(kThreads == kFilters);

struct Params {
  Tensor out, x, basis;
  int pixels;
  Divisor width;
};

template <class T>
VK_DEVICE void load_patch(const Params& p, int y, int x, int channel, float (&patch)[kFilterTaps]) {
  const int height = p.x.shape[0], width = p.width.value();
  T found[kFilterTaps];
  VK_UNROLLED (int tap = 0; tap < kFilterTaps; ++tap) {
    const int row = y + tap / kFilterSide - kFilterReach, column = x + tap % kFilterSide - kFilterReach;
    const bool inside = 0 <= row && row < height && 0 <= column && column < width;
    found[tap] = inside ? load(p.x.at<T>(row, column) + channel) : T{};
  }
  VK_UNROLLED (int tap = 0; tap < kFilterTaps; ++tap) patch[tap] = widen(found[tap]);
}

template <class T>
VK_KERNEL(kThreads, 2) unify_features_kernel(const Params p) {
  float* const basis = shared_memory<float>();
  VK_UNROLLED (int tap = 0; tap < kPaddedTaps; ++tap) {
    const T* const from = p.basis.at<T>(thread_index(), tap / kFilterSide) + tap % kFilterSide;
    store(basis + thread_index() * kPaddedTaps + tap, tap < kFilterTaps ? widen(load(from)) : 0);
  }
  sync_block();
  int y = block_index() * kWarps + warp_index();
  if (y >= p.pixels) return;
  const int x = p.width.take(y), columns = p.x.shape[2];
  const float scale = kLog2E / (taps_inside(y, p.x.shape[0]) * taps_inside(x, p.x.shape[1]));
  float patches[kEach][kFilterTaps] = {}, sums[kEach] = {};
#pragma unroll 1
  for (int column = 0; column < columns; ++column) {
    float weights[kEach], peak = kLowest, total = 0;
    VK_UNROLLED (int n = 0; n < kEach; ++n) {
      const unsigned response = (32 * n + lane_index()) * columns + column, filter = response % kFilters;
      if (column == 0 || filter == 0) load_patch<T>(p, y, x, response / kFilters, patches[n]);
      float sum = 0;
      VK_UNROLLED (int first = 0; first < kPaddedTaps; first += 4) {
        const Pack<float, 4> taps = load_pack<4>(basis + filter * kPaddedTaps + first);
        VK_UNROLLED (int i = 0; i < 4; ++i) {
          if (first + i < kFilterTaps) sum = fmaf(patches[n][first + i], taps[i], sum);
        }
      }
      weights[n] = sum * scale, peak = fmaxf(peak, weights[n]);
    }
    peak = warp_reduce<Max>(peak);
    VK_UNROLLED (int n = 0; n < kEach; ++n) total += weights[n] = fast_exp2(weights[n] - peak);
    const float share = fast_reciprocal(warp_reduce<Sum>(total));
    VK_UNROLLED (int n = 0; n < kEach; ++n) sums[n] = fmaf(weights[n], share, sums[n]);
  }
  VK_UNROLLED (int n = 0; n < kEach; ++n) {
    store(p.out.at<T>(y, x) + 32 * n + lane_index(), narrow<T>(sums[n] / columns));
  }
}

void unify_features(Context& context, Tensor out, Tensor x, Tensor basis) {
  const int64_t pixels = x.shape[0] * x.shape[1];
  if (max(pixels, x.shape[2] * kFilters) > INT32_MAX - kThreads)
    fail("unify_features takes fewer than 2^31 pixels and 2^24 channels on a GPU");
  dispatch_float(x.dtype, [&](auto type) {
    launch(context, unify_features_kernel<decltype(type)>, ceil_div(pixels, kWarps), kThreads,
           kFilters * kPaddedTaps * sizeof(float),
           {out, x, basis, static_cast<int>(pixels), Divisor(x.shape[1])});
  });
}

const Export exported("unify_features", unify_features);

}  // namespace
}  // namespace vk::cuda
