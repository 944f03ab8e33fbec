#include "core/binding.h"
#include "ops/beams/params.h"

namespace vk {

static void banned_tokens(int, Tensor banned, Tensor paths, Tensor cursor, Tensor rules) {
  cpu::banned_tokens({banned, paths, cursor, rules});
}

static void advance_beams(int, Tensor gains, Tensor log_probs, Tensor tokens, Tensor rules, Tensor scores,
                          Tensor paths, Tensor cursor, Tensor ranked) {
  cpu::advance_beams({gains, log_probs, tokens, rules, scores, paths, cursor, ranked});
}

static const Binding banned_tokens_binding("banned_tokens", banned_tokens);
static const Binding advance_beams_binding("advance_beams", advance_beams);

}  // namespace vk
