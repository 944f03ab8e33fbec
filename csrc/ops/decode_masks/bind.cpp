#include "core/binding.h"
#include "ops/binarize_masks/params.h"
#include "ops/decode_masks/chunks.h"
#include "ops/mask_logits/params.h"

namespace vk {

static void decode_masks(int threads, Tensor out, Tensor seg_tokens, Tensor features, int64_t width, int64_t,
                         double threshold, bool) {
  Tensor chunk = logits_of_a_chunk(seg_tokens, features, 48);
  const cpu::Buffer memory(chunk.shape[0] * chunk.strides[0]);
  chunk.data = memory.part();
  cpu::prefer_huge_pages(chunk);
  for_each_chunk(out, chunk, seg_tokens, [&](Tensor masks, Tensor logits, Tensor tokens) {
    cpu::mask_logits({threads, logits, tokens, features});
    cpu::binarize_masks({threads, masks, logits, width, cut_at(threshold)});
  });
}

static const Binding decode_masks_binding("decode_masks", decode_masks);

}  // namespace vk
