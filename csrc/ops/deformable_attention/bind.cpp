#include "core/binding.h"
#include "ops/deformable_attention/checked.h"

namespace vk {

static void deformable_attention(int threads, Tensor out, Tensor value, Tensor shapes, Tensor locations,
                                 Tensor weights) {
  cpu::deformable_attention({threads, out, checked_sampling(value, shapes, locations, weights)});
}

static const Binding deformable_attention_binding("deformable_attention", deformable_attention);

}  // namespace vk
