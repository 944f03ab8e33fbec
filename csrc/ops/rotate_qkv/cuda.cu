// A group of lanes takes one head of one token: its query, its key and, if it leads its group, their value.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128, kSteps = 2;  // of four values for each lane, which cover a head of 256

struct Params {
  Tensor q, qkv, turns, k_cache, v_cache, slots;
  float eps;
  int lanes;
  Divisor heads, group, page_size;
};

template <class T>
VK_KERNEL(kThreads, 4) rotate_kernel(const Params p) {
  int token = block_index() * (kThreads / p.lanes) + thread_index() / p.lanes;
  const int head = p.heads.take(token), shared = p.group.quotient(head), first = thread_index() % p.lanes * 4;
  const bool real = token < p.q.shape[0];
  const int dim = real ? p.q.shape[2] : 0, heads = p.heads.value();
  const int64_t slot = real ? load_integer(p.slots, token) : -1;
  Loaded<T, 4> q[kSteps], k[kSteps], v[kSteps];
  Loaded<float, 4> turns[kSteps];
  const bool leads = p.group.remainder(head) == 0;
  VK_UNROLLED (int s = 0; s < kSteps; ++s) {
    const int d = first + 4 * s * p.lanes;
    q[s] = {p.qkv.at<T>(token, head) + d, d < dim};
    k[s] = {p.qkv.at<T>(token, heads + shared) + d, d < dim};
    v[s] = {p.qkv.at<T>(token, heads + p.v_cache.shape[2] + shared) + d, d < dim && leads};
    turns[s] = {p.turns.at<float>(token, min(head, p.turns.shape[1] - 1)) + d, d < dim};
  }
  const auto rotate = [&](const Loaded<T, 4>(&x)[kSteps], T* out, bool wanted) {
    float squares = 0;
    VK_UNROLLED (int i = 0; i < 4 * kSteps; ++i) squares = fmaf(x[i / 4][i % 4], x[i / 4][i % 4], squares);
    const float scale = 1 / sqrtf(warp_reduce<Sum>(squares, p.lanes) / p.q.shape[2] + p.eps);
    VK_UNROLLED (int s = 0; s < kSteps; ++s) {
      Pack<float, 4> y;
      VK_UNROLLED (int i = 0; i < 4; ++i) {
        const float crossed = x[s][i ^ 1] * turns[s][i | 1];
        y[i] = fmaf(x[s][i], turns[s][i & 2], i % 2 ? crossed : -crossed) * scale;
      }
      if (const int d = first + 4 * s * p.lanes; wanted && d < dim) store_floats(out + d, y);
    }
  };
  const bool cached = 0 <= slot && slot < p.k_cache.shape[0] * p.k_cache.shape[1];
  int page = cached ? slot : 0;
  const int place = p.page_size.take(page);
  rotate(q, p.q.at<T>(token, head), true);
  rotate(k, p.k_cache.at<T>(page, place, head), cached);
  VK_UNROLLED (int s = 0; s < kSteps; ++s) {
    if (const int d = first + 4 * s * p.lanes; cached && leads && d < dim)
      store_floats<4>(p.v_cache.at<T>(page, place, shared) + d, {v[s][0], v[s][1], v[s][2], v[s][3]});
  }
}

void rotate_qkv(Context& context, Tensor q, Tensor qkv, Tensor turns, Tensor k_cache, Tensor v_cache,
                Tensor slots, double eps) {
  const int64_t heads = q.shape[1], items = q.shape[0] * heads;
  if (!all_aligned(4, qkv, turns, k_cache, v_cache))
    fail("rotate_qkv on a GPU needs rows that start at multiples of four values");
  if (max(items + kThreads, k_cache.shape[0] * k_cache.shape[1]) > INT32_MAX)
    fail("rotate_qkv on a GPU takes fewer than 2^31 heads of tokens, and slots");
  const int lanes = q.shape[2] <= 128 ? 16 : 32;
  dispatch_float(q.dtype, [&](auto type) {
    launch(context, rotate_kernel<decltype(type)>, ceil_div(items, kThreads / lanes), kThreads, 0,
           {q, qkv, turns, k_cache, v_cache, slots, static_cast<float>(eps), lanes, Divisor(heads),
            Divisor(heads / v_cache.shape[2]), Divisor(k_cache.shape[1])});
  });
}

const Export exported("rotate_qkv", rotate_qkv);

}  // namespace
}  // namespace vk::cuda
