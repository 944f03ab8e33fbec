// A block takes a row, and each thread a column of it: every kThreads-th token. One warp then draws the best
// tokens one by one, and after each reads only that token's column again.
#include "cuda/launch.h"
#include "cuda/reduce.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 1024;

struct Params {
  Tensor log_probs, tokens, logits, banned;
};

struct Shared {
  uint64_t leaders[kThreads];  // the best key of each column that has not been drawn
  float scratch[kThreads / 32];
};

// Orders by logit, and then by the lower token. It is 0 for a logit that can never be chosen.
VK_DEVICE uint64_t key_of(float logit, uint32_t token) {
  return logit > -kInfinity ? uint64_t{rank_of(logit)} << 32 | ~token : 0;
}

VK_DEVICE bool is_banned(const Tensor& banned, int64_t token) {
  bool found = false;
#pragma unroll 8
  for (int64_t i = lane_index(); i < banned.shape[1]; i += 32)
    found |= load_integer(banned, block_index(), i) == token;
  return ballot(found);
}

// Calls body(token, logit) down this thread's column.
template <class T, class Body>
VK_DEVICE void for_each_logit(const T* logits, uint32_t vocabulary, Body body) {
  constexpr int kAhead = 16;
  for (uint32_t first = thread_index(); first < vocabulary; first += kAhead * kThreads) {
    T found[kAhead];
    VK_UNROLLED (int i = 0; i < kAhead; ++i)
      found[i] = load(logits + min(first + i * kThreads, vocabulary - 1));
    VK_UNROLLED (int i = 0; i < kAhead; ++i) {
      const float logit = widen(found[i]);
      body(first + i * kThreads, first + i * kThreads < vocabulary ? logit : -kInfinity);
    }
  }
}

template <class T>
VK_KERNEL(kThreads, 1) top_tokens_kernel(const Params p) {
  Shared& shared = *shared_memory<Shared>();
  const T* const logits = p.logits.at<T>(block_index());
  const uint32_t vocabulary = p.logits.shape[1];
  float peak = -kInfinity;
  uint32_t best = 0;
  for_each_logit(logits, vocabulary, [&](uint32_t token, float logit) {
    if (logit > peak) peak = logit, best = token;
  });
  store(shared.leaders + thread_index(), key_of(peak, best));
  peak = fmaxf(block_reduce<Max, kThreads>(peak, shared.scratch), kLowest);
  float total = 0;
  for_each_logit(logits, vocabulary,
                 [&](uint32_t, float logit) { total += fast_exp2((logit - peak) * kLog2E); });
  const float log_total = logf(block_reduce<Sum, kThreads>(total, shared.scratch));
  if (warp_index()) return;

  for (int64_t place = 0; place < p.tokens.shape[1];) {
    uint64_t drawn = 0;
#pragma unroll 8
    for (int column = lane_index(); column < kThreads; column += 32)
      drawn = max(drawn, load(shared.leaders + column));
    drawn = warp_reduce<Max>(drawn);
    const uint32_t token = ~static_cast<uint32_t>(drawn), column = token % kThreads;
    uint64_t follower = 0;
    for (uint32_t other = column + lane_index() * kThreads; drawn && other < vocabulary;
         other += 32 * kThreads)
      if (const uint64_t key = key_of(widen(load(logits + other)), other); key < drawn)
        follower = max(follower, key);
    follower = warp_reduce<Max>(follower);
    if (lane_index() == static_cast<int>(column % 32))
      store(shared.leaders + column, follower);  // only it reads there
    if (drawn && is_banned(p.banned, token)) continue;
    if (lane_index() == 0) {
      store(p.log_probs.at<float>(block_index(), place),
            (drawn ? ranked_value(drawn >> 32) : -kInfinity) - peak - log_total);
      store(p.tokens.at<int64_t>(block_index(), place), drawn ? int64_t{token} : -1);
    }
    ++place;
  }
}

void top_tokens(Context& context, Tensor log_probs, Tensor tokens, Tensor logits, Tensor banned, int64_t) {
  if (logits.shape[1] > INT32_MAX) fail("top_tokens takes a vocabulary below 2^31 on a GPU");
  dispatch_float(logits.dtype, [&](auto type) {
    launch(context, top_tokens_kernel<decltype(type)>, logits.shape[0], kThreads, sizeof(Shared),
           {log_probs, tokens, logits, banned});
  });
}

const Export exported("top_tokens", top_tokens);

}  // namespace
}  // namespace vk::cuda
