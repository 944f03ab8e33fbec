#include "core/binding.h"
#include "ops/pixel_linear/params.h"

namespace vk {

static void pixel_linear(int threads, Tensor found, Tensor into, Tensor x, Tensor weight, Tensor moments,
                         Tensor gain, Tensor bias, float eps, Tensor residual, Tensor stem, Tensor turns) {
  cpu::pixel_linear({threads, found, into, x, residual, weight, {moments, gain, bias, eps}, stem, turns});
}

static const Binding pixel_linear_binding("pixel_linear", pixel_linear);

}  // namespace vk
