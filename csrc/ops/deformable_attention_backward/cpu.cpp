#include "cpu/parallel.h"
#include "cpu/prefetch.h"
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

// One of 2^bits equal runs of each level's keys.
struct Band {
  uint32_t index, bits;

  template <class Keys>
  VK_INLINE Keys length(Keys area) const {
    return (area + ((1u << bits) - 1)) >> bits;
  }
};

int64_t sum_stride(const Params& p) { return round_up(p.grad.shape[3], 2 * kLanes); }

// Adds what one query gives to the keys of a band, in sums[key][channel].
template <class T>
VK_INLINE void add_query(float* sums, const Params& p, const Sampler& sampler, int64_t image, int64_t query,
                         int64_t head, Band band) {
  const T* const grad = p.grad.at<T>(image, query, head);
  const int64_t dim = p.grad.shape[3], stride = sum_stride(p);
  const auto add = [&](int64_t, int, const Maps& maps, const Corners& corners, Vec weight) {
    const Bits length = band.length(integers(maps.height) * integers(maps.width));
    const Bits begin = maps.start + band.index * length;
    alignas(64) uint32_t keys[4 * kLanes], owned[4 * kLanes];
    alignas(64) float weights[4 * kLanes];
    Bits any{};
    VK_UNROLL
    for (int c = 0; c < 4; ++c) {
      const Bits own = (Bits)(corners.keys[c] - begin < length) & 1;
      any |= own;
      memcpy(keys + c * kLanes, corners.keys + c, sizeof own);
      memcpy(owned + c * kLanes, &own, sizeof own);
      store(weights + c * kLanes, corners.weight(c) * weight);
    }
    if (!any_greater(to_floats((Ints)any), Vec{})) return;
    uint8_t listed[4 * kLanes];  // a branch for each corner would often be mispredicted
    int count = 0;
    for (int i = 0; i < 4 * kLanes; ++i) listed[count] = i, count += owned[i];
    for (int64_t d = 0; d < dim; d += 2 * kLanes) {
      const Vec low = load(grad + d, dim - d);
      const Vec high = d + kLanes < dim ? load(grad + d + kLanes, dim - d - kLanes) : Vec{};
      for (int i = 0; i < count; ++i) {
        float* const to = sums + keys[listed[i]] * stride + d;
        const Vec factor = splat(weights[listed[i]]);
        store(to, fma(factor, low, load(to)));
        store(to + kLanes, fma(factor, high, load(to + kLanes)));
      }
    }
  };
  sampler.for_each(image, query, head, add);
}

// The gradient of a band of one head's values. The queries come in order, so the bands change no sum.
template <class T>
void differentiate_values(float* sums, const Params& p, const Sampler& sampler, int64_t image, int64_t head,
                          Band band) {
  constexpr int kAhead = 8;  // a head's rows lie too far apart for the hardware's prefetcher
  const Sampling& s = p.sampling;
  const int64_t queries = p.grad.shape[1], stride = sum_stride(p);
  const auto for_keys = [&](auto body) {
    for (const Level* level = s.levels; level < s.levels + s.level_count; ++level) {
      const int64_t area = level->height * level->width, length = band.length(area);
      for (int64_t i = band.index * length; i < min(area, (band.index + 1) * length); ++i)
        body(level->start + i, sums + (level->start + i) * stride);
    }
  };
  for_keys([=](int64_t, float* sum) {
    for (int64_t d = 0; d < stride; d += kLanes) store(sum + d, Vec{});
  });
  for (int64_t query = 0; query < queries; ++query) {
    const auto fetch = [&](const Tensor& x) {
      const int64_t row = row_offset(x, image, min(query + kAhead, queries - 1), head),
                    size = x.element_size();
      prefetch(x.at<char>() + row * size, x.shape[3] * size);
    };
    fetch(s.locations), fetch(s.weights), fetch(p.grad);
    add_query<T>(sums, p, sampler, image, query, head, band);
  }
  for_keys([&](int64_t key, const float* sum) {
    T* const row = p.dvalue.at<T>(image, key, head);
    for_vectors(p.grad.shape[3], [=](int64_t d, auto left) { store(row + d, load(sum + d), left); });
  });
}

}  // namespace

void deformable_attention_backward(const Params& p) {
  const Sampling& s = p.sampling;
  const Sampler sampler(s);
  const int64_t batch = p.grad.shape[0], queries = p.grad.shape[1], heads = p.grad.shape[2];
  // Each band looks at all its head's locations, so there are only as many as the threads need.
  uint32_t bits = 0;
  while (bits < 5 && (batch * heads << bits) < 2 * p.threads) ++bits;
  const cpu::Buffer sums(s.value.shape[1] * sum_stride(p), bits ? batch * heads : p.threads);
  dispatch_float(s.value.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t grain = grain_for(heads * s.weights.shape[3] * p.grad.shape[3]);
    parallel_for(p.threads, batch * queries, grain, [&](int64_t begin, int64_t end, int) {
      for (int64_t item = begin; item < end; ++item)
        for (int64_t head = 0; head < heads; ++head)
          differentiate_samples<T>(p, sampler, item / queries, item % queries, head);
    });
    parallel_for(p.threads, batch * heads << bits, 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t map = task >> bits;
        const Band band{static_cast<uint32_t>(task - (map << bits)), bits};
        differentiate_values<T>(sums.part(bits ? map : thread), p, sampler, map / heads, map % heads, band);
      }
    });
  });
}

}  // namespace vk::VK_ISA
