// A row is a microsecond of work, so this stays on one thread.
#include "cpu/simd.h"
#include "ops/choose_boxes/params.h"

namespace vk::VK_ISA {
namespace {

// Draws the bins of one axis from the best down. With none left above -inf, it gives bin 0.
class Ranking {
 public:
  template <class T>
  Ranking(float* scratch, const T* logits, int64_t bins) : left_(scratch), bins_(bins) {
    for_vectors(
        bins, [=](int64_t i, auto n) { store(scratch + i, keep_first(load(logits + i, n), n, -kInfinity)); });
  }

  int draw() {
    Vec peak = splat(-kInfinity);
    for (int64_t i = 0; i < bins_; i += kLanes) peak = maximum(load(left_ + i), peak);
    const float best = max_all(peak)[0];
    if (best == -kInfinity) return 0;
    int bin = 0;
    while (left_[bin] != best) ++bin;
    left_[bin] = -kInfinity;
    return bin;
  }

 private:
  float* const left_;
  const int64_t bins_;
};

bool is_duplicate(const ChooseBoxesParams& p, int64_t row, float x, float y) {
  const float distance = *p.distances.at<float>(row);
  const int64_t count = distance > 0 ? min(int64_t{*p.positions.at<int32_t>(row)} + 1, p.tokens.shape[1]) : 0;
  for (int64_t i = 0; i < count; ++i) {
    if (*p.tokens.at<int32_t>(row, i) != p.centre_token) continue;
    const float* other = p.earlier.at<float>(row, i);
    if (__builtin_fabsf(other[0] - x) < distance && __builtin_fabsf(other[1] - y) < distance) return true;
  }
  return false;
}

}  // namespace

void choose_boxes(const ChooseBoxesParams& p) {
  const int bins = p.centres.shape[2], size_bins = p.sizes.shape[2];
  const cpu::Buffer scratch(round_up(max(bins, size_bins), kLanes), 2);
  dispatch_float(p.centres.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < p.boxes.shape[0]; ++row) {
      float* box = p.boxes.at<float>(row);
      for (int axis = 0; axis < 2; ++axis) {
        const int bin = Ranking(scratch.part(), p.sizes.at<T>(row, axis), size_bins).draw();
        box[2 + axis] = __builtin_exp2f(size_exponent(bin, size_bins, __builtin_log2f(size_bins)));
      }
      Ranking across(scratch.part(0), p.centres.at<T>(row, 0), bins);
      Ranking down(scratch.part(1), p.centres.at<T>(row, 1), bins);
      for (int tried = 0; tried < kCentreTries; ++tried) {
        const float x = static_cast<float>(across.draw()) / bins, y = static_cast<float>(down.draw()) / bins;
        const bool fresh = !is_duplicate(p, row, x, y);
        if (fresh || !tried) box[0] = x, box[1] = y;
        if (fresh) break;
      }
    }
  });
}

}  // namespace vk::VK_ISA
