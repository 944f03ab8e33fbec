#include "core/binding.h"
#include "ops/squared_relu_gate/params.h"

namespace vk {

static void squared_relu_gate(int threads, Tensor out, Tensor x) {
  cpu::squared_relu_gate({threads, out, x});
}

static const Binding squared_relu_gate_binding("squared_relu_gate", squared_relu_gate);

}  // namespace vk
