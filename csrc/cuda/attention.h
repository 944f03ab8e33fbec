// The attention core. Window, hybrid and paged attention differ only in the Problem that they hand it.
//
// A Problem is what one block attends: some rows of queries, and their keys.
//
//   static bool kScattered                 whether finding a row takes more than a multiplication
//   int rows, begin, end                   the keys are begin <= key < end
//   const void* query(row), key(key), value(key)    past the end, any address will do
//   void* output(row)
//   int next(first, count)                 the first tile from this one on that some row sees
//   bool sees_all(first, count)            whether a tile needs no mask
//   uint64_t visible(row, first, asked)    bit i for key first + i; only the bits asked for are read
//   float bias(row, key)                   if it is Biased: added to the logit, in base 2, even past the end
//   float finish(row, softmax, writes)     the factor for the row's output; one caller for each row writes
#pragma once

#include "cuda/launch.h"
#include "cuda/plain_attention.h"
#include "cuda/tensor_attention.h"

namespace vk::cuda {

// Calls body with the core that suits these tensors.
template <class Problem, class Body>
void dispatch_core(const Context& context, const Tensor& q, const Tensor& k, const Tensor& v, Body body) {
  if (!is_tuned_for(context, q, k, v)) return body(PlainCore<4>{});
  dispatch_tuned(q.dtype, q.shape[q.ndim - 1], [&](auto type, auto size) {
    // Two blocks of rows for each warp halve the reads of shared memory, which bound the widest heads. That
    // leaves no registers for finding scattered rows.
    constexpr int kDim = decltype(size)::value, M = kDim == 128 && !Problem::kScattered ? 2 : 1;
    using Core = TensorCore<decltype(type), kDim, 4, M, 64, kDim == 128 ? 2 : 3>;
    if constexpr (M > 1 && std::is_same_v<decltype(type), Half>) {
      // On sm_75 it would leave the problem no shared memory.
      if (Core::kSharedBytes >= context.card.shared_bytes) return body(TensorCore<Half, kDim, 4, 1, 64, 2>{});
    }
    body(Core{});
  });
}

inline Heads heads_of(const Tensor& q, const Tensor& v, const Tensor& out, float scale) {
  return {q.dtype, out.dtype, static_cast<int>(q.shape[q.ndim - 1]), static_cast<int>(v.shape[v.ndim - 1]),
          scale * kLog2E};
}

}  // namespace vk::cuda
