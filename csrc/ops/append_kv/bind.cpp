#include "core/binding.h"
#include "core/slots.h"
#include "ops/append_kv/params.h"

namespace vk {

static void append_kv(int threads, Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, Tensor slot_mapping) {
  cpu::append_kv({threads, k, v, k_cache, v_cache, read_slots(slot_mapping, k_cache).data()});
}

static const Binding append_kv_binding("append_kv", append_kv);

}  // namespace vk
