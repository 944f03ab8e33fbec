#include "core/binding.h"
#include "ops/int8_linear/params.h"

namespace vk {

static void int8_linear(int threads, Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor bias,
                        Tensor residual, const std::string& name, bool round_inputs) {
  if (round_inputs && !cpu::level()) fail("round_inputs needs AVX2");
  cpu::int8_linear({{threads, out, x, weight, bias, activation_named(name), scale, residual}, round_inputs});
}

static const Binding int8_linear_binding("int8_linear", int8_linear);

}  // namespace vk
