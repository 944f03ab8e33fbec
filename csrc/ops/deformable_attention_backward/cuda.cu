// Many queries add to one key's gradient. They add 64-bit integers, whose sum is the same in any order.
#include "ops/deformable_attention/cuda_corners.h"

namespace vk::cuda {
namespace {

constexpr int kSumThreads = 256;
constexpr uint32_t kInfiniteBits = 0x7f800000;

// Each head of each image has its own unit, a power of two at which no sum can overflow.
struct FixedPoint {
  int64_t* sums;    // as the values, and contiguous
  uint32_t* peaks;  // [batch, heads]: the bits of the most that one query can add to a sum
  int64_t count, head_count;
  int spare_bits;  // above a peak's

  // The power of two that turns a term into an integer, or NaN unless all terms are finite.
  VK_DEVICE float scale(int64_t head) const {
    const uint32_t peak = load(peaks + head);
    const int exponent = spare_bits - (static_cast<int>(peak >> 23) - 126);
    return peak >= kInfiniteBits ? kNan : float_of((min(exponent, 126) + 127) << 23);
  }
};

struct Params {
  Tensor dvalue, dlocations, dweights, grad;  // in bytes
  Sampler sampler;
  FixedPoint fixed;
};

VK_DEVICE uint32_t size_bits(float x) { return bits_of(x) & 0x7fffffff; }  // a NaN's are the largest

VK_KERNEL(kSumThreads, 1) clear_kernel(const FixedPoint fixed) {
  const int64_t i = int64_t{block_index()} * kSumThreads + thread_index();
  if (i < fixed.count) store(fixed.sums + i, 0);
  if (i < fixed.head_count) store(fixed.peaks + i, 0);
}

// The gradients of the locations and weights, from each corner's product with that of the output.
template <class T, int N>
VK_KERNEL(kSampleThreads, 4) samples_kernel(const Params p) {
  const Sampler& s = p.sampler;
  const SampleGroup group(s);
  const T* const grad = reinterpret_cast<const T*>(row_at(p.grad, group.image, group.query, group.head));
  float mass = 0;
  uint32_t largest = 0;
  for (int first = 0; first < s.samples; first += s.lanes()) {
    const Corners at = group.corners(first + group.lane);
    float dots[4];
    VK_UNROLLED (int c = 0; c < 4; ++c) dots[c] = group.spoiled ? kNan : 0;
    for (int start = 0; start < s.dim; start += N * s.lanes()) {
      const int channel = start + N * group.lane;
      const Loaded<T, N> factors(grad + channel, channel < s.dim);
      group.exchange(at, s.samples - first, [&](int owner, Pack<int, 4> keys, Pack<float, 4>) {
        Loaded<T, N> rows[4];
        VK_UNROLLED (int c = 0; c < 4; ++c) rows[c] = group.values<T, N>(keys[c], channel);
        VK_UNROLLED (int c = 0; c < 4; ++c) {
          float dot = 0;
          VK_UNROLLED (int n = 0; n < N; ++n) dot = fmaf(factors[n], rows[c][n], dot);
          dot = warp_reduce<Sum>(dot, s.lanes());
          if (owner == group.lane) dots[c] += dot;
        }
      });
      VK_UNROLLED (int n = 0; n < N; ++n) largest = max(largest, size_bits(factors[n]));
    }
    mass += fabsf(at.weight);
    if (const int sample = first + group.lane; group.real && sample < s.samples) {
      float dweight = 0;
      VK_UNROLLED (int c = 0; c < 4; ++c) dweight = fmaf(at.share(c), dots[c], dweight);
      const float dx = fmaf(at.down, dots[3] - dots[2], (1 - at.down) * (dots[1] - dots[0]));
      const float dy = fmaf(at.right, dots[3] - dots[1], (1 - at.right) * (dots[2] - dots[0]));
      char* const pairs = row_at(p.dlocations, group.image, group.query, group.head);
      store_float(pairs, p.dlocations.dtype, 2 * sample, at.weight * at.width * dx);
      store_float(pairs, p.dlocations.dtype, 2 * sample + 1, at.weight * at.height * dy);
      store_float(row_at(p.dweights, group.image, group.query, group.head), p.dweights.dtype, sample,
                  dweight);
    }
  }
  const float bound = float_of(warp_reduce<Max>(largest, s.lanes())) * warp_reduce<Sum>(mass, s.lanes());
  uint32_t* const peak = p.fixed.peaks + group.image * s.heads.value() + group.head;
  // A stale peak is only lower, and looking first spares nearly all the atomics.
  if (const uint32_t bits = size_bits(group.spoiled ? kNan : bound); !group.lane && bits > load(peak))
    atomic_max(peak, bits);
}

// A lane takes one channel at a time, so that a warp's additions are neighbours.
VK_KERNEL(kSampleThreads, 4) scatter_kernel(const Params p) {
  const Sampler& s = p.sampler;
  const SampleGroup group(s);
  const float scale = p.fixed.scale(group.image * s.heads.value() + group.head);
  const int64_t stride = s.value.shape[2] * s.dim;
  int64_t* const sums = p.fixed.sums + group.image * s.value.shape[1] * stride + int64_t{group.head} * s.dim;
  const char* const grad = row_at(p.grad, group.image, group.query, group.head);
  for (int first = 0; first < s.samples; first += s.lanes()) {
    const Corners at = group.corners(first + group.lane);
    for (int start = 0; start < s.dim; start += s.lanes()) {
      const int channel = start + group.lane;
      const bool adds = group.real && channel < s.dim && scale == scale;
      const float factor = adds ? load_float(grad, p.grad.dtype, channel) : 0;
      group.exchange(at, s.samples - first, [&](int, Pack<int, 4> keys, Pack<float, 4> weights) {
        VK_UNROLLED (int c = 0; c < 4; ++c) {
          if (adds && keys[c] >= 0)
            atomic_add(sums + keys[c] * stride + channel, llrintf(factor * weights[c] * scale));
        }
      });
    }
  }
}

// A block for each key of each image.
VK_KERNEL(kSumThreads, 1) round_kernel(const Params p) {
  const int dim = p.sampler.dim, heads = p.sampler.heads.value();
  const int64_t width = int64_t{heads} * dim, first = block_index() * width;
  const int image = block_index() / static_cast<unsigned>(p.dvalue.shape[1]);
  for (int64_t i = thread_index(); i < width; i += kSumThreads) {
    const float sum = static_cast<float>(load(p.fixed.sums + first + i));
    store_float(p.dvalue.data, p.dvalue.dtype, first + i,
                sum / p.fixed.scale(int64_t{image} * heads + i / dim));
  }
}

void deformable_attention_backward(Context& context, Tensor dvalue, Tensor dlocations, Tensor dweights,
                                   Tensor grad, Tensor value, Tensor shapes, Tensor locations,
                                   Tensor weights) {
  const int64_t rows = value.shape[0] * value.shape[1], heads = value.shape[0] * value.shape[2];
  FixedPoint fixed{nullptr, nullptr, rows * value.shape[2] * value.shape[3], heads, 62};
  for (int64_t most = 1; most < grad.shape[1]; most *= 2) --fixed.spare_bits;
  if (!(fixed.sums = context.workspace<int64_t>(fixed.count + heads))) return;
  fixed.peaks = reinterpret_cast<uint32_t*>(fixed.sums + fixed.count);
  const auto params = [&](int width) {
    return Params{dvalue,
                  in_bytes(dlocations),
                  in_bytes(dweights),
                  in_bytes(grad),
                  {value, shapes, locations, weights, width},
                  fixed};
  };
  const auto run = [&](void (*kernel)(Params), const Params& p) {
    launch(context, kernel, p.sampler.blocks(), kSampleThreads, sizeof(SampleGroup::Shared), p);
  };
  launch(context, clear_kernel, ceil_div(fixed.count, kSumThreads), kSumThreads, 0, fixed);
  dispatch_vectors(value.dtype, all_aligned(4, value, grad),
                   [&](auto type, auto width) { run(samples_kernel<decltype(type), width>, params(width)); });
  run(scatter_kernel, params(1));
  launch(context, round_kernel, rows, kSumThreads, 0, params(1));
}

const Export exported("deformable_attention_backward", deformable_attention_backward);

}  // namespace
}  // namespace vk::cuda
