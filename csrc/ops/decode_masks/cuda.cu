#include "ops/decode_masks/chunks.h"
#include "ops/decode_masks/steps.h"

namespace vk::cuda {
namespace {

void decode_masks(Context& context, Tensor out, Tensor seg_tokens, Tensor features, int64_t width,
                  int64_t height, double threshold, int64_t packed) {
  Tensor chunk = logits_of_a_chunk(seg_tokens, features, 64);
  chunk.data = context.workspace<float>(chunk.shape[0] * chunk.strides[0]);
  if (!chunk.data) return;
  for_each_chunk(out, chunk, seg_tokens, [&](Tensor masks, Tensor logits, Tensor tokens) {
    mask_logits(context, logits, tokens, features);
    binarize_masks(context, masks, logits, width, height, threshold, packed);
  });
}

const Export exported("decode_masks", decode_masks);

}  // namespace
}  // namespace vk::cuda
