#include "core/binding.h"
#include "ops/checksum/params.h"

namespace vk {

static void checksum(int threads, Tensor out, Tensor data) { cpu::checksum({threads, out, data}); }

static const Binding checksum_binding("checksum", checksum);

}  // namespace vk
