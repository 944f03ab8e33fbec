// The gradient of attention, in two kernels with no atomics.
//
// In the first, a block owns some queries. It sweeps their keys once for each query's Summary, and again for
// dQ. In the second, a block owns some keys, and sweeps the queries that see them for dK and dV. Either way
// it multiplies its own two operands (Q and dO, or K and V) by the other side's two.
//
// A Problem is what one block sees, in tiles of kGradientTile rows:
//
//   int queries, keys, first               the numbers of each, and the block's first own row
//   const void* query(i), grad(i), key(j), value(j)      past the end, any address will do
//   void* dq(i), dk(j), dv(j)
//   Summary* summary(i)
//   int next_key(query, key)               the first tile from `key` on that the tile of `query` may see
//   int next_query(query, key)             the first tile from `query` on that may see the tile of `key`
//   bool sees_all(query, key)              whether the tiles that hold these two are whole, with no bias
//   float bias(i, j)                       added to the logit, in base 2; -inf hides the key
//   float* dbias(i, j)                     if it is Biased: the first kernel adds the logit's gradient there
//   Summary finish(i, softmax, product, writes)    `product` is the sum of weights times dO·V
//   float factor(i)                        1, or NaN for a query with a bad range
//   bool ends_key_head(), ends_value_head(), next_head()    of the query heads that share the block's keys
#pragma once

#include "cuda/launch.h"
#include "cuda/plain_attention_backward.h"
#include "cuda/tensor_attention_backward.h"

namespace vk::cuda {

// Calls body with the core that suits these tensors.
template <class Body, class... Others>
void dispatch_gradient(const Context& context, Body body, const Tensor& q, const Tensor& k, const Tensor& v,
                       const Others&... others) {
  if (!is_tuned_for(context, q, k, v) || !all_aligned(8, others...)) return body(PlainGradient{});
  dispatch_tuned(q.dtype, q.shape[q.ndim - 1], [&](auto type, auto size) {
    using Core = TensorGradient<decltype(type), decltype(size)::value>;
    Core::kSharedBytes <= context.card.shared_bytes ? body(Core{}) : body(PlainGradient{});
  });
}

}  // namespace vk::cuda
