#include "core/binding.h"
#include "ops/text_match/params.h"

namespace vk {

static void text_match(int threads, const TextMatch& match) { cpu::text_match({match, threads}); }

using CpuTextMatch = TextMatchOps<int, text_match>;

static const Binding text_match_bindings[] = {{"max_sigmoid_attention", CpuTextMatch::max_sigmoid_attention},
                                              {"best_texts", CpuTextMatch::best_texts},
                                              {"class_scores", CpuTextMatch::class_scores},
                                              {"best_class", CpuTextMatch::best_class}};

}  // namespace vk
