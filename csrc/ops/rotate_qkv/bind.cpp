#include "core/binding.h"
#include "core/slots.h"
#include "ops/rotate_qkv/params.h"

namespace vk {

static void rotate_qkv(int threads, Tensor q, Tensor qkv, Tensor turns, Tensor k_cache, Tensor v_cache,
                       Tensor slot_mapping, float eps) {
  cpu::rotate_qkv({threads, q, qkv, turns, k_cache, v_cache, read_slots(slot_mapping, k_cache).data(), eps});
}

static const Binding rotate_qkv_binding("rotate_qkv", rotate_qkv);

}  // namespace vk
