#include "cpu/parallel.h"
#include "ops/rotate_qkv/params.h"

namespace vk::VK_ISA {
namespace {

struct Partner {
  static constexpr int from(int i) { return i ^ 1; }
};

struct Cosines {
  static constexpr int from(int i) { return i & ~1; }
};

// From the negated turns for the first of a pair, and the turns themselves for the second.
struct SignedSines {
  static constexpr int from(int i) { return (i | 1) + i % 2 * kLanes; }
};

template <class T>
VK_INLINE void normalise_and_rotate(T* out, const T* x, const float* turns, int64_t dim, float eps) {
  Vec squares{};
  for_vectors(dim,
              [&](int64_t i, auto left) { squares = fma(load(x + i, left), load(x + i, left), squares); });
  const float scale = 1.0f / __builtin_sqrtf(sum_all(squares)[0] / dim + eps);
  for_vectors(dim, [=](int64_t i, auto left) {
    const Vec y = load(x + i, left), turn = load(turns + i, left);
    const Vec crossed = shuffle<Partner>(y, y) * shuffle<SignedSines>(-turn, turn);
    store(out + i, fma(y, shuffle<Cosines>(turn, turn), crossed) * scale, left);
  });
}

}  // namespace

void rotate_qkv(const RotateQkvParams& p) {
  dispatch_float(p.qkv.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t heads = p.q.shape[1], dim = p.q.shape[2], shared = p.v_cache.shape[2];
    const int64_t page_size = p.k_cache.shape[1], group = heads / shared;
    parallel_for(p.threads, p.q.shape[0], grain_for(2 * heads * dim), [&](int64_t begin, int64_t end, int) {
      for (int64_t token = begin; token < end; ++token) {
        const int64_t slot = p.slots[token], page = slot / page_size, place = slot % page_size;
        for (int64_t h = 0; h < heads; ++h) {
          const float* turns = p.turns.at<float>(token, min(h, p.turns.shape[1] - 1));
          normalise_and_rotate(p.q.at<T>(token, h), p.qkv.at<T>(token, h), turns, dim, p.eps);
          if (slot >= 0)
            normalise_and_rotate(p.k_cache.at<T>(page, place, h), p.qkv.at<T>(token, heads + h / group),
                                 turns, dim, p.eps);
        }
        for (int64_t h = 0; slot >= 0 && h < shared; ++h)
          memcpy(p.v_cache.at<T>(page, place, h), p.qkv.at<T>(token, heads + shared + h), dim * sizeof(T));
      }
    });
  });
}

}  // namespace vk::VK_ISA
