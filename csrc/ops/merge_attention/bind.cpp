#include "core/binding.h"
#include "ops/merge_attention/params.h"

namespace vk {

static void merge_attention(int threads, Tensor out, Tensor a, Tensor a_lse, Tensor b, Tensor b_lse) {
  cpu::merge_attention({threads, out, a, b, a_lse, b_lse});
}

static const Binding merge_attention_binding("merge_attention", merge_attention);

}  // namespace vk
