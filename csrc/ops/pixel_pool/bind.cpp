#include "core/binding.h"
#include "ops/pixel_pool/params.h"

namespace vk {

static void pixel_pool(int threads, Tensor out, Tensor residual_out, Tensor x, Tensor moments, Tensor gain,
                       Tensor bias, float eps, Tensor residual, int64_t factor) {
  cpu::pixel_pool({threads, out, residual_out, x, residual, {moments, gain, bias, eps}, factor});
}

static const Binding pixel_pool_binding("pixel_pool", pixel_pool);

}  // namespace vk
