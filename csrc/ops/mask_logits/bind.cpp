#include "core/binding.h"
#include "ops/mask_logits/params.h"

namespace vk {

static void mask_logits(int threads, Tensor out, Tensor tokens, Tensor features) {
  cpu::mask_logits({threads, out, tokens, features});
}

static const Binding mask_logits_binding("mask_logits", mask_logits);

}  // namespace vk
