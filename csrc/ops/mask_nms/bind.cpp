#include "core/binding.h"
#include "ops/mask_nms/params.h"

namespace vk {

static void mask_nms(int threads, Tensor kept, Tensor masks, Tensor order, double threshold) {
  std::vector<int64_t> checked(order.shape[0]);
  for (int64_t i = 0; i < order.shape[0]; ++i) {
    checked[i] = order.integer(i);
    if (checked[i] < 0 || checked[i] >= masks.shape[0])
      fail("order[", i, "] is ", checked[i], ", but there are ", masks.shape[0], " masks");
  }
  cpu::mask_nms({threads, kept.at<bool>(0), masks, checked.data(), threshold});
}

static const Binding mask_nms_binding("mask_nms", mask_nms);

}  // namespace vk
