#include "core/binding.h"
#include "ops/epilogue/params.h"

namespace vk {

static void epilogue(int threads, Tensor out, Tensor y, Tensor scale, Tensor bias, Tensor residual,
                     Tensor shortcut, const std::string& activation) {
  cpu::epilogue({threads,
                 out,
                 y,
                 {},
                 scale,
                 bias,
                 residual,
                 1,
                 0,
                 activation_named(activation),
                 shortcut,
                 residual.ndim && residual.shape[1] != out.shape[1]});
}

static const Binding epilogue_binding("epilogue", epilogue);

}  // namespace vk
