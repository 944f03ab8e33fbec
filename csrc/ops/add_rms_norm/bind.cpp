#include "core/binding.h"
#include "ops/add_rms_norm/params.h"

namespace vk {

static void add_rms_norm(int threads, Tensor total, Tensor out, Tensor x, Tensor residual, Tensor weight,
                         float eps) {
  cpu::add_rms_norm({threads, total, out, x, residual, weight, eps});
}

static const Binding add_rms_norm_binding("add_rms_norm", add_rms_norm);

}  // namespace vk
