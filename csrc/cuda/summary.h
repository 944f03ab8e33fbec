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

template <class Problem>
VK_DEVICE Summary summary_of(const Problem& problem, int query) {
  return query < problem.queries ? load(problem.summary(query)) : Summary::none();
}

}  // namespace vk::cuda
