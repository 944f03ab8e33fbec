#include "core/binding.h"
#include "ops/decode_boxes/params.h"

namespace vk {

static void decode_boxes(int threads, Tensor boxes, Tensor bins, int64_t stride) {
  cpu::decode_boxes({threads, boxes, bins, static_cast<float>(stride)});
}

static const Binding decode_boxes_binding("decode_boxes", decode_boxes);

}  // namespace vk
