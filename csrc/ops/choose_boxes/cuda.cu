// A block for each row, with a warp for each of x, y, height and width.
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/choose_boxes/rule.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128, kAhead = 8;

struct Shared {
  float centre[2];
  int scratch[kThreads / 32];
};

// The best key below `bound`, which orders by logit and then by the lower bin. It is 0 if none is left.
template <class T>
VK_DEVICE uint64_t draw(const T* logits, int bins, uint64_t bound) {
  uint64_t best = 0;
  for (int first = lane_index(); first < bins; first += 32 * kAhead) {
    T found[kAhead];
    VK_UNROLLED (int i = 0; i < kAhead; ++i) found[i] = load(logits + min(first + 32 * i, bins - 1));
    VK_UNROLLED (int i = 0; i < kAhead; ++i) {
      const uint32_t bin = min(first + 32 * i, bins - 1);
      const uint64_t key = uint64_t{rank_of(widen(found[i]))} << 32 | ~bin;
      if (widen(found[i]) > -kInfinity && key < bound) best = max(best, key);
    }
  }
  return warp_reduce<Max>(best);
}

template <class T>
VK_KERNEL(kThreads, 1) choose_kernel(const ChooseBoxesParams p) {
  Shared& shared = *shared_memory<Shared>();
  const int row = block_index(), field = warp_index();
  const bool is_centre = field < 2;
  const T* const logits = is_centre ? p.centres.at<T>(row, field) : p.sizes.at<T>(row, field - 2);
  const int bins = is_centre ? p.centres.shape[2] : p.sizes.shape[2];
  const float distance = load(p.distances.at<float>(row));
  const int64_t count = min(int64_t{load(p.positions.at<int32_t>(row))} + 1, p.tokens.shape[1]);
  uint64_t key = ~uint64_t{0};
  float chosen = 0;
  for (int tried = 0; tried < kCentreTries; ++tried) {
    if (is_centre || !tried) key = draw(logits, bins, key);
    const int bin = key ? ~static_cast<uint32_t>(key) : 0;
    const float value =
        is_centre ? static_cast<float>(bin) / bins : exp2f(size_exponent(bin, bins, log2f(bins)));
    if (!tried) chosen = value;
    if (!(distance > 0)) break;
    if (is_centre && lane_index() == 0) store(shared.centre + field, value);
    sync_block();
    const float x = load(shared.centre), y = load(shared.centre + 1);
    int duplicate = 0;
    for (int64_t i = thread_index(); i < count; i += kThreads) {
      if (load(p.tokens.at<int32_t>(row, i)) != p.centre_token) continue;
      const float* other = p.earlier.at<float>(row, i);
      duplicate |= fabsf(load(other) - x) < distance && fabsf(load(other + 1) - y) < distance;
    }
    if (block_reduce<Max, kThreads>(duplicate, shared.scratch)) continue;
    chosen = value;
    break;
  }
  if (lane_index() == 0) store(p.boxes.at<float>(row, field), chosen);
}

void choose_boxes(Context& context, Tensor boxes, Tensor centres, Tensor sizes, Tensor tokens, Tensor earlier,
                  Tensor positions, Tensor distances, int64_t centre_token) {
  dispatch_float(centres.dtype, [&](auto type) {
    launch(context, choose_kernel<decltype(type)>, boxes.shape[0], kThreads, sizeof(Shared),
           {boxes, centres, sizes, tokens, earlier, positions, distances, centre_token});
  });
}

const Export exported("choose_boxes", choose_boxes);

}  // namespace
}  // namespace vk::cuda
