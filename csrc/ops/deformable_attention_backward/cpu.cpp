#include "cpu/parallel.h"
#include "ops/deformable_attention/cpu_corners.h"
#include "ops/deformable_attention_backward/params.h"

namespace vk::VK_ISA {
namespace {

using Params = DeformableAttentionBackwardParams;

template <int Half>
struct Interleave {
  static constexpr int from(int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};

VK_INLINE void store_any(const Tensor& x, int64_t offset, Vec values, int64_t n) {
  if (x.dtype == DType::float32) return store(x.at<float>() + offset, values, n);
  x.dtype == DType::bfloat16 ? store(x.at<BFloat16>() + offset, values, n)
                             : store(x.at<Half>() + offset, values, n);
}

// The gradients of one head's locations and weights follow from each corner's product with that of its
// output.
template <class T>
void differentiate_samples(const Params& p, const Sampler& sampler, int64_t image, int64_t query,
                           int64_t head) {
  const Tensor& value = p.sampling.value;
  const T* const grad = p.grad.at<T>(image, query, head);
  const auto differentiate = [&](int64_t first, int count, const Maps& maps, const Corners& at, Vec weight) {
    const CornerRows<T> rows(at, value, image, head);
    Vec dots[4];
    for (int c = 0; c < 4; ++c) {
      Vec sums[kLanes] = {};
      const auto add = [&](int64_t d, auto left) __attribute__((always_inline)) {
        const Vec factor = load(grad + d, left);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) sums[i] = fma(factor, load(rows(c, i) + d, left), sums[i]);
      };
      int64_t d = 0;
      for (; d + kLanes <= value.shape[3]; d += kLanes) add(d, Count<kLanes>{});
      if (d < value.shape[3]) add(d, value.shape[3] - d);
      dots[c] = sum_each(sums);
    }
    const Vec upper = dots[1] - dots[0], lower = dots[3] - dots[2];
    const Vec dx = weight * maps.width * fma(at.down, lower, (1.0f - at.down) * upper);
    const Vec dy =
        weight * maps.height * fma(at.right, dots[3] - dots[1], (1.0f - at.right) * (dots[2] - dots[0]));
    Vec dweight{};
    for (int c = 0; c < 4; ++c) dweight = fma(at.weight(c), dots[c], dweight);
    store_any(p.dweights, row_offset(p.dweights, image, query, head) + first, dweight, count);
    const int64_t pairs = row_offset(p.dlocations, image, query, head) + 2 * first;
    store_any(p.dlocations, pairs, shuffle<Interleave<0>>(dx, dy), 2 * count);
    if (2 * count > kLanes)
      store_any(p.dlocations, pairs + kLanes, shuffle<Interleave<1>>(dx, dy), 2 * count - kLanes);
  };
  sampler.for_each(image, query, head, differentiate);
}

// Sums the gradient of some of one level's keys, for one head. It meets the level's samples in order, so a
// key's sum is the same however the keys are shared out.
template <class T>
class KeySums {
 public:
  KeySums(const Params& p, float* sums, int64_t image, int64_t head, int64_t begin, int64_t end)
      : p_(p),
        sums_(sums),
        image_(image),
        head_(head),
        begin_(begin),
        count_(end - begin),
        dim_(p.grad.shape[3]),
        stride_(round_up(dim_, kLanes)) {}

  void run(int64_t level) {
    const Sampling& s = p_.sampling;
    const int64_t points = s.weights.shape[3] / s.level_count;
    const Level& map = s.levels[level];
    const Maps maps{splat(map.height), splat(map.width), Bits{} + static_cast<uint32_t>(map.start)};
    memset(sums_, 0, count_ * stride_ * sizeof(float));
    int held = 0;
    for (int64_t query = 0; query < p_.grad.shape[1]; ++query) {
      const int64_t locations = row_offset(s.locations, image_, query, head_) + 2 * level * points;
      const int64_t weights = row_offset(s.weights, image_, query, head_) + level * points;
      for (int64_t first = 0; first < points; first += kLanes / 2) {
        const int count = min(kLanes / 2, points - first);
        store(locations_ + 2 * held, load_any(s.locations, locations + 2 * first, 2 * count));
        store(weights_ + held, load_any(s.weights, weights + first, count));
        for (int i = 0; i < kLanes / 2; ++i) grads_[held + i] = p_.grad.at<T>(image_, query, head_);
        if ((held += count) + kLanes > kHeld) add(maps, held), held = 0;
      }
    }
    add(maps, held);
    for (int64_t key = 0; key < count_; ++key) {
      T* const row = p_.dvalue.at<T>(image_, begin_ + key, head_);
      for_vectors(dim_, [&](int64_t d, auto left) { store(row + d, load(sums_ + key * stride_ + d), left); });
    }
  }

 private:
  static constexpr int kHeld = 256;

  void add(const Maps& maps, int held) {
    const uint32_t count = count_;
    const int64_t dim = dim_, stride = stride_;
    float* const sums = sums_;
    for (int first = 0; first < held; first += kLanes) {
      const Corners corners(load(locations_ + 2 * first), load(locations_ + 2 * first + kLanes), maps);
      alignas(64) uint32_t keys[4][kLanes];
      alignas(64) float weights[4][kLanes];
      Vec owned{};
      VK_UNROLL
      for (int c = 0; c < 4; ++c) {
        const Bits own = corners.keys[c] - static_cast<uint32_t>(begin_);
        owned = own < count ? splat(1.0f) : owned;
        memcpy(keys[c], &own, sizeof own);
        store(weights[c], corners.weight(c) * load(weights_ + first));
      }
      if (!any_greater(owned, Vec{})) continue;
      for (int i = 0; i < min(kLanes, held - first); ++i) {
        const T* const row = grads_[first + i];
        for (int64_t d = 0; d < dim; d += kLanes) {
          const Vec grad = load(row + d, dim - d);
          VK_UNROLL
          for (int c = 0; c < 4; ++c) {
            if (keys[c][i] >= count) continue;
            float* const to = sums + keys[c][i] * stride + d;
            store(to, fma(splat(weights[c][i]), grad, load(to)));
          }
        }
      }
    }
  }

  const Params& p_;
  float* const sums_;
  const int64_t image_, head_, begin_, count_, dim_, stride_;
  // The samples of several queries, which fill the lanes together.
  float locations_[2 * kHeld] = {}, weights_[kHeld] = {};
  const T* grads_[kHeld];
};

}  // namespace

void deformable_attention_backward(const Params& p) {
  const Sampling& s = p.sampling;
  const Sampler sampler(s);
  const int64_t batch = p.grad.shape[0], queries = p.grad.shape[1], heads = p.grad.shape[2];
  const int64_t dim = p.grad.shape[3], maps = batch * heads * s.level_count;
  // Each part of a level reads all its locations, so there are only as many as the threads need.
  const int64_t parts = min(16, ceil_div(4 * p.threads, maps));
  int64_t largest = 0;
  for (int64_t i = 0; i < s.level_count; ++i) largest = max(largest, s.levels[i].height * s.levels[i].width);
  const cpu::Buffer sums(ceil_div(largest, parts) * round_up(dim, kLanes), p.threads);
  dispatch_float(s.value.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t grain = grain_for(heads * s.weights.shape[3] * dim);
    parallel_for(p.threads, batch * queries, grain, [&](int64_t begin, int64_t end, int) {
      for (int64_t item = begin; item < end; ++item)
        for (int64_t head = 0; head < heads; ++head)
          differentiate_samples<T>(p, sampler, item / queries, item % queries, head);
    });
    parallel_for(p.threads, maps * parts, 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t part = task % parts, level = task / parts % s.level_count;
        const int64_t head = task / parts / s.level_count, start = s.levels[level].start;
        const int64_t keys = s.levels[level].height * s.levels[level].width;
        KeySums<T>(p, sums.part(thread), head / heads, head % heads, start + keys * part / parts,
                   start + keys * (part + 1) / parts)
            .run(level);
      }
    });
  });
}

}  // namespace vk::VK_ISA
