#include "core/binding.h"
#include "ops/letterbox/params.h"

namespace vk {

static void letterbox(int threads, Tensor canvas, Tensor image, int64_t left, int64_t top, int64_t width,
                      int64_t height) {
  cpu::letterbox({threads, canvas, image, left, top, width, height});
}

static const Binding letterbox_binding("letterbox", letterbox);

}  // namespace vk
