// One GEMM of pixels and texts serves four ops, which differ in their epilogues.
#pragma once

#include <cmath>

#include "cpu/runtime.h"

namespace vk {

// A score is sigmoid((features · text + bias) * scale / |spread| + shift). Absent tensors have no axes.
struct TextMatch {
  Tensor features;  // [batch, height, width, heads, dim]
  Tensor texts;     // [batch or 1, texts, heads, dim]
  float scale = 1;
  Tensor bias = {};    // float32 [texts]
  Tensor spread = {};  // [batch, height, width, values]
  Tensor shift = {};   // [heads]
  Tensor best = {};    // [batch, height, width, heads]: the highest score
  Tensor ids = {};     // likewise: first_id plus the first text that has it
  int64_t first_id = 0;
  Tensor scores = {};  // float32 [batch, height, width, texts], in place of those two
};

constexpr float kLeastSpread = 1e-12f;

// Adds an axis of one.
inline Tensor with_axis(Tensor x, int place) {
  if (!x.ndim) return x;
  for (int axis = x.ndim++; axis > place; --axis)
    x.shape[axis] = x.shape[axis - 1], x.strides[axis] = x.strides[axis - 1];
  x.shape[place] = 1, x.strides[place] = 0;
  return x;
}

// Each op takes the call's thread count or context, and hands it to kRun.
template <class Call, void (*kRun)(Call, const TextMatch&)>
struct TextMatchOps {
  static void max_sigmoid_attention(Call call, Tensor gate, Tensor features, Tensor guide, Tensor bias) {
    TextMatch match{features, guide, static_cast<float>(1 / std::sqrt(features.shape[4]))};
    match.shift = bias, match.best = gate;
    kRun(call, match);
  }

  static void best_texts(Call call, Tensor ids, Tensor features, Tensor guide) {
    TextMatch match{features, guide};
    match.ids = ids;
    kRun(call, match);
  }

  static void class_scores(Call call, Tensor scores, Tensor features, Tensor weight, Tensor bias,
                           Tensor spread, Tensor shift) {
    TextMatch match = of_classes(features, weight, bias, spread, shift);
    match.scores = with_axis(scores, 1);
    kRun(call, match);
  }

  static void best_class(Call call, Tensor scores, Tensor ids, Tensor features, Tensor weight, Tensor bias,
                         Tensor spread, Tensor shift, int64_t first_id) {
    TextMatch match = of_classes(features, weight, bias, spread, shift);
    match.best = as_one_head(scores), match.ids = as_one_head(ids), match.first_id = first_id;
    kRun(call, match);
  }

 private:
  static Tensor as_one_head(Tensor x) { return with_axis(with_axis(x, 2), 1); }

  static TextMatch of_classes(Tensor features, Tensor weight, Tensor bias, Tensor spread, Tensor shift) {
    return {as_one_head(features), with_axis(with_axis(weight, 1), 0), 1, bias, with_axis(spread, 1), shift};
  }
};

struct TextMatchParams : TextMatch {
  int threads;
};

VK_CPU_KERNEL(text_match, TextMatchParams)

}  // namespace vk
