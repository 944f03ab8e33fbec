// A thread walks down eight columns of a mask. It resizes a row of logits across only on reaching it, and
// blends nothing while both of its rows are on one side of the threshold.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/binarize_masks/resize.h"
#include "ops/decode_masks/steps.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128, kColumns = 8 * 32, kWarpRows = 32, kRows = kThreads / 32 * kWarpRows;

struct Params {
  Tensor out, logits;
  int width, height;
  Axis across, down;
  Cut cut;
  Divisor tiles_across, tiles_down;
};

// Taps take float64, which most cards are slow at, so a block finds each once.
struct Shared {
  Tap columns[8][32], rows[kRows];
};

// Eight columns of a row of logits, resized across.
struct Line {
  float values[8];
  bool some, all;  // above the low and the high side of the cut
};

VK_DEVICE float blend(float first, float second, float weight) {
  return fmaf(weight, second, (1 - weight) * first);
}

template <class T>
VK_DEVICE Line resize_across(const Params& p, const T* row, const Tap (&taps)[8]) {
  Loaded<T, 1> first[8], second[8];
  VK_UNROLLED (int i = 0; i < 8; ++i)
    first[i] = {row + taps[i].first}, second[i] = {row + p.across.second(taps[i].first)};
  Line line{{}, false, true};
  VK_UNROLLED (int i = 0; i < 8; ++i) {
    const float x = line.values[i] = blend(first[i][0], second[i][0], taps[i].weight);
    line.some |= x > p.cut.low;
    line.all &= x > p.cut.high && x < kInfinity;  // a weight of 0 makes infinity NaN
  }
  return line;
}

// Writes the first `count` of eight columns, of which the first is the highest bit.
VK_DEVICE void store_columns(const Params& p, uint8_t* row, int x, int count, uint32_t bits) {
  if (p.out.dtype == DType::uint8) return store(row + x / 8, bits & 0xff00 >> count);
  if (p.width % 8 == 0) {
    const auto bools = [](uint32_t four) { return four * 0x08040201 >> 3 & 0x01010101; };
    return store(reinterpret_cast<Pack<uint32_t, 2>*>(row + x), {bools(bits >> 4), bools(bits & 15)});
  }
  VK_UNROLLED (int i = 0; i < 8; ++i) {
    if (i < count) store(row + x + i, bits >> (7 - i) & 1);
  }
}

template <class T>
VK_KERNEL(kThreads, 4) binarize_kernel(const Params p) {
  Shared& shared = *shared_memory<Shared>();
  int instance = block_index();
  const int left = p.tiles_across.take(instance) * kColumns, top = p.tiles_down.take(instance) * kRows;
  const int x = left + 8 * lane_index();
  for (int i = warp_index(); i < 8; i += kThreads / 32)
    store(&shared.columns[i][lane_index()], p.across.tap(min(x + i, p.width - 1)));
  store(shared.rows + thread_index(), p.down.tap(min(top + static_cast<int>(thread_index()), p.height - 1)));
  sync_block();
  if (x >= p.width) return;
  Tap taps[8];
  VK_UNROLLED (int i = 0; i < 8; ++i) taps[i] = load(&shared.columns[i][lane_index()]);
  Line upper{}, lower{};
  int upper_row = -1, lower_row = -1;
  const int end = min(kWarpRows * (warp_index() + 1), p.height - top);
  for (int y = kWarpRows * warp_index(); y < end; ++y) {
    const Tap tap = load(shared.rows + y);
    if (tap.first != upper_row) {
      upper = tap.first == lower_row ? lower : resize_across(p, p.logits.at<T>(instance, tap.first), taps);
      upper_row = tap.first, lower_row = p.down.second(tap.first);
      lower = lower_row == upper_row ? upper : resize_across(p, p.logits.at<T>(instance, lower_row), taps);
    }
    uint32_t bits = upper.all && lower.all ? 0xff : 0;
    if (!bits && (upper.some || lower.some)) {
      VK_UNROLLED (int i = 0; i < 8; ++i)
        bits |= (blend(upper.values[i], lower.values[i], tap.weight) > p.cut.logit) << (7 - i);
    }
    store_columns(p, p.out.at<uint8_t>(instance, top + y), x, min(8, p.width - x), bits);
  }
}

const Export exported("binarize_masks", binarize_masks);

}  // namespace

void binarize_masks(Context& context, Tensor out, Tensor logits, int64_t width, int64_t height,
                    double threshold, int64_t) {
  const int64_t across = ceil_div(width, kColumns), down = ceil_div(height, kRows);
  dispatch_float(logits.dtype, [&](auto type) {
    launch(context, binarize_kernel<decltype(type)>, out.shape[0] * across * down, kThreads, sizeof(Shared),
           {out, logits, static_cast<int>(width), static_cast<int>(height), Axis(logits.shape[2], width),
            Axis(logits.shape[1], height), cut_at(threshold), Divisor(across), Divisor(down)});
  });
}

}  // namespace vk::cuda
