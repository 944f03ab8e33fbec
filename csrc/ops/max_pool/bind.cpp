#include "core/binding.h"
#include "ops/max_pool/params.h"

namespace vk {

static void max_pool(int threads, Tensor out, Tensor x, int64_t size, int64_t stride) {
  cpu::max_pool({{out, x, size, stride}, threads});
}

static const Binding max_pool_binding("max_pool", max_pool);

}  // namespace vk
