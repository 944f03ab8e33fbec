// The online softmax, in base 2.
#pragma once

#include "cuda/values.h"

namespace vk::cuda {

// What every row of a call shares.
struct Heads {
  DType dtype, out_dtype;
  int key_dim, value_dim;
  float scale;  // times log2(e)
};

// Whether a Problem has a learned bias, which it says by a member kBiased.
template <class Problem, class = void>
struct Biased : std::false_type {};

template <class Problem>
struct Biased<Problem, std::enable_if_t<Problem::kBiased>> : std::true_type {};

// Of the logits so far: their peak, and the sum of 2^(logit - peak). The peak starts finite, so that a hidden
// key's -inf gives a weight of 0 and never a NaN.
struct Softmax {
  float peak = kLowest, total = 0;

  // Returns the factor for what was summed under the old peak.
  VK_DEVICE float raise(float logit) {
    const float old = peak;
    peak = fmaxf(peak, logit);
    const float factor = fast_exp2(old - peak);
    total *= factor;
    return factor;
  }

  VK_DEVICE float add(float logit) {
    const float weight = fast_exp2(logit - peak);
    total += weight;
    return weight;
  }

  VK_DEVICE float reciprocal() const { return total == 0 ? 0 : 1 / total; }
};

// Ends a row of hybrid or paged attention, and returns the factor for its sum of values.
VK_DEVICE float finish_row(Softmax row, const Tensor& sinks, const Tensor& lse, int64_t query, int head,
                           bool writes) {
  float factor = 1;
  if (sinks.ndim) {
    const float sink = load(sinks.at<float>(head)) * kLog2E;
    factor = row.raise(sink);
    row.add(sink);
  }
  if (writes) store(lse.at<float>(query, head), (row.peak + log2f(row.total)) * kLn2);
  return factor * row.reciprocal();
}

// Bit i is set if key first + i lies in [begin, end).
VK_DEVICE uint64_t keys_between(int begin, int end, int first) {
  const auto below = [=](int key) {
    return key <= first ? 0 : key - first >= 64 ? ~uint64_t{0} : (uint64_t{1} << (key - first)) - 1;
  };
  return below(end) & ~below(begin);
}

// The keys are numbered in 32 bits, with room for a last tile to overhang.
constexpr int kMaxKeys = INT32_MAX - 1023;

}  // namespace vk::cuda
