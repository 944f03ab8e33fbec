#include "core/binding.h"
#include "ops/binarize_masks/params.h"

namespace vk {

static void binarize_masks(int threads, Tensor out, Tensor logits, int64_t width, int64_t, double threshold,
                           bool) {
  cpu::binarize_masks({threads, out, logits, width, cut_at(threshold)});
}

static const Binding binarize_masks_binding("binarize_masks", binarize_masks);

}  // namespace vk
