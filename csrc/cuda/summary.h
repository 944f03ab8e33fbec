// What the gradient of attention keeps of each query, and what it makes of each pair of a query and a key.
#pragma once

#include "cuda/softmax.h"

namespace vk::cuda {

constexpr int kGradientTile = 64;

struct alignas(8) Summary {
  float lse;    // in base 2, or +inf for a query that has no weights
  float shift;  // the gradient of the log-sum-exp, less the mean of dO·V

  VK_DEVICE static Summary of(Softmax row, float product, float lift) {
    return {row.total == 0 ? kInfinity : row.peak + log2f(row.total), lift - product * row.reciprocal()};
  }

  VK_DEVICE static Summary none() { return {kInfinity, 0}; }

  // Turns a logit into its weight, and dO·V into the logit's gradient.
  VK_DEVICE void differentiate(float& logit, float& product) const {
    logit = fast_exp2(logit - lse);
    product = logit * (product + shift);
  }
};

template <class Problem>
VK_DEVICE float pair_bias(const Problem& problem, int query, int key) {
  return query < problem.queries && key < problem.keys ? problem.bias(query, key) : -kInfinity;
}

struct Slope {
  int query, key;
  float value;
};

// Adds a thread's N gradients of logits, slope(i), to that of a learned bias. All loads come first.
template <int N, class Problem, class Slopes>
VK_DEVICE void add_to_bias([[maybe_unused]] const Problem& problem, [[maybe_unused]] Slopes slope) {
  if constexpr (Biased<Problem>::value) {
    const auto is_real = [&](Slope at) { return at.query < problem.queries && at.key < problem.keys; };
    float sums[N];
    VK_UNROLLED (int i = 0; i < N; ++i) {
      const Slope at = slope(i);
      sums[i] = is_real(at) ? load(problem.dbias(at.query, at.key)) : 0;
    }
    VK_UNROLLED (int i = 0; i < N; ++i) {
      if (const Slope at = slope(i); is_real(at)) store(problem.dbias(at.query, at.key), sums[i] + at.value);
    }
  }
}

template <class Problem>
VK_DEVICE Summary summary_of(const Problem& problem, int query) {
  return query < problem.queries ? load(problem.summary(query)) : Summary::none();
}

}  // namespace vk::cuda
