#include "core/binding.h"
#include "ops/convolve/params.h"

namespace vk {

static void convolve(int threads, Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor bias,
                     Tensor residual, int64_t stride, int64_t padding, const std::string& activation) {
  cpu::convolve(
      {threads, out, x, weight, scale, bias, residual, stride, padding, activation_named(activation)});
}

static void convolve_into(int threads, Tensor into, Tensor x, Tensor weight, Tensor scale, Tensor bias,
                          int64_t stride, int64_t padding, const std::string& activation) {
  if (into.shape[0] && into.shape[3])
    convolve(threads, into, x, weight, scale, bias, into, stride, padding, activation);
}

static void convolve_to(int threads, Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor bias,
                        Tensor coarse, Tensor shortcut, int64_t stride, int64_t padding,
                        const std::string& activation) {
  if (out.shape[0] && out.shape[3])
    cpu::convolve({threads, out, x, weight, scale, bias, coarse, stride, padding,
                   activation_named(activation), shortcut, 1});
}

static const Binding convolve_binding("convolve", convolve),
    convolve_into_binding("convolve_into", convolve_into), convolve_to_binding("convolve_to", convolve_to);

}  // namespace vk
