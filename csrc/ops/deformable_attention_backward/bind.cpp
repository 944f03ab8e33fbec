#include "core/binding.h"
#include "ops/deformable_attention/checked.h"
#include "ops/deformable_attention_backward/params.h"

namespace vk {

static void deformable_attention_backward(int threads, Tensor dvalue, Tensor dlocations, Tensor dweights,
                                          Tensor grad, Tensor value, Tensor shapes, Tensor locations,
                                          Tensor weights) {
  cpu::deformable_attention_backward(
      {threads, dvalue, dlocations, dweights, grad, checked_sampling(value, shapes, locations, weights)});
}

static const Binding deformable_attention_backward_binding("deformable_attention_backward",
                                                           deformable_attention_backward);

}  // namespace vk
