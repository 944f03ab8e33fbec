#include "core/binding.h"
#include "ops/local_attention/params.h"

namespace vk {

static void local_logits(int threads, Tensor out, Tensor q, Tensor k, Tensor v, int64_t side, int64_t count) {
  cpu::local_attention({threads, out, q, k, v, side, count, scale_or_default({}, q.shape[3])});
}

static void local_attention(int threads, Tensor out, Tensor q, Tensor k, Tensor v, int64_t side) {
  local_logits(threads, out, q, k, v, side, v.shape[3]);
}

static const Binding local_attention_binding("local_attention", local_attention),
    local_logits_binding("local_logits", local_logits);

}  // namespace vk
