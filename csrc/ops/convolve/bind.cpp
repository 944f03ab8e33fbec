#include "core/binding.h"
#include "ops/convolve/params.h"

namespace vk {

static void convolve(int threads, Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor bias,
                     Tensor residual, Tensor shortcut, int64_t stride, int64_t padding,
                     const std::string& activation) {
  if (weight.dtype == DType::int8 && !cpu::level()) fail("an int8 weight needs AVX2");
  if (out.shape[0] && out.shape[3])
    cpu::convolve({threads, out, x, weight, scale, bias, residual, stride, padding,
                   activation_named(activation), shortcut,
                   residual.ndim && residual.shape[1] != out.shape[1]});
}

static const Binding convolve_binding("convolve", convolve);

}  // namespace vk
