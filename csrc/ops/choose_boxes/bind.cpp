#include "core/binding.h"
#include "ops/choose_boxes/params.h"

namespace vk {

static void choose_boxes(int, Tensor boxes, Tensor centres, Tensor sizes, Tensor tokens, Tensor earlier,
                         Tensor positions, Tensor distances, int64_t centre_token) {
  cpu::choose_boxes({boxes, centres, sizes, tokens, earlier, positions, distances, centre_token});
}

static const Binding choose_boxes_binding("choose_boxes", choose_boxes);

}  // namespace vk
