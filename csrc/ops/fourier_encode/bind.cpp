#include "core/binding.h"
#include "ops/fourier_encode/params.h"

namespace vk {

static void fourier_encode(int threads, Tensor out, Tensor coords, Tensor projection) {
  cpu::fourier_encode({threads, out, coords, projection});
}

static const Binding fourier_encode_binding("fourier_encode", fourier_encode);

}  // namespace vk
