#include "cpu/math.h"
#include "cpu/parallel.h"
#include "ops/top_tokens/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kSumBlock = 1024;  // summing in blocks keeps the rounding of a long row small

bool is_banned(const Tensor& banned, int64_t row, int64_t bans, int64_t token) {
  for (int64_t i = 0; i < bans; ++i)
    if (banned.integer(row, i) == token) return true;
  return false;
}

template <class T>
void choose(const TopTokensParams& p, int64_t row) {
  const int64_t n = p.logits.shape[1], count = p.tokens.shape[1];
  const T* logits = p.logits.at<T>(row);
  const auto logits_at = [=](int64_t i) { return keep_first(load(logits + i, n - i), n - i, -kInfinity); };
  float* best = p.log_probs.at<float>(row);
  int64_t* tokens = p.tokens.at<int64_t>(row);
  for (int64_t i = 0; i < count; ++i) best[i] = -kInfinity, tokens[i] = -1;
  int64_t bans = p.banned.shape[1];
  while (bans && p.banned.integer(row, bans - 1) < 0) --bans;  // most of a search's list is padding

  // The list stays sorted. Few vectors hold anything better than its last entry.
  Vec peak = splat(kLowest);
  for (int64_t i = 0; i < n; i += kLanes) {
    const Vec x = logits_at(i);
    peak = maximum(x, peak);
    if (!any_greater(x, splat(best[count - 1]))) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(x[lane] > best[count - 1]) || is_banned(p.banned, row, bans, i + lane)) continue;
      int64_t place = count - 1;
      for (; place > 0 && best[place - 1] < x[lane]; --place)
        best[place] = best[place - 1], tokens[place] = tokens[place - 1];
      best[place] = x[lane], tokens[place] = i + lane;
    }
  }

  peak = max_all(peak);
  Vec total{};
  for (int64_t first = 0; first < n; first += kSumBlock) {
    Vec sum{};
    for (int64_t i = first; i < min(first + kSumBlock, n); i += kLanes)
      sum += exp2((logits_at(i) - peak) * kLog2E);
    total += sum;
  }
  const float log_total = __builtin_logf(sum_all(total)[0]);
  for (int64_t i = 0; i < count; ++i) best[i] = best[i] - peak[0] - log_total;
}

}  // namespace

void top_tokens(const TopTokensParams& p) {
  dispatch_float(p.logits.dtype, [&](auto type) {
    parallel_for(p.threads, p.logits.shape[0], grain_for(p.logits.shape[1]),
                 [&](int64_t begin, int64_t end, int) {
                   for (int64_t row = begin; row < end; ++row) choose<decltype(type)>(p, row);
                 });
  });
}

}  // namespace vk::VK_ISA
