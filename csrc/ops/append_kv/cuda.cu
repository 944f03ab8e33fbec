#include "cuda/copy.h"

namespace vk::cuda {
namespace {

struct Params {
  Tensor k, v, k_cache, v_cache;  // in bytes
  Tensor slots;
};

// Two blocks for each token: one for its keys, and one for its values.
template <class Unit>
VK_KERNEL(kCopyThreads, 1) append_kernel(const Params p) {
  const int64_t token = block_index() / 2, slot = load_integer(p.slots, token),
                page_size = p.k_cache.shape[1];
  if (slot < 0 || slot >= p.k_cache.shape[0] * page_size) return;
  const auto append = [&](const Tensor& cache, const Tensor& x) {
    copy_heads<Unit>(cache, cache.at<char>(slot / page_size, slot % page_size), x.at<char>(token),
                     x.strides[1]);
  };
  block_index() % 2 ? append(p.v_cache, p.v) : append(p.k_cache, p.k);
}

void append_kv(Context& context, Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, Tensor slots) {
  const Params p{in_bytes(k), in_bytes(v), in_bytes(k_cache), in_bytes(v_cache), slots};
  dispatch_unit(
      [&](auto unit) { launch(context, append_kernel<decltype(unit)>, 2 * k.shape[0], kCopyThreads, 0, p); },
      k, v, k_cache, v_cache);
}

const Export exported("append_kv", append_kv);

}  // namespace
}  // namespace vk::cuda
