#include "cuda/copy.h"

namespace vk::cuda {
namespace {

struct Params {
  Tensor k_cache, v_cache;  // in bytes
  Tensor sources, targets;
};

// Two blocks for each token of each copy: one for its keys, and one for its values.
template <class Unit>
VK_KERNEL(kCopyThreads, 1) copy_kernel(const Params p) {
  const unsigned token = block_index() / 2, page_size = p.k_cache.shape[1];
  const int64_t source = load_integer(p.sources, token / page_size),
                target = load_integer(p.targets, token / page_size);
  if (source == target || min(source, target) < 0 || max(source, target) >= p.k_cache.shape[0]) return;
  const auto copy = [&](const Tensor& cache) {
    copy_heads<Unit>(cache, cache.at<char>(target, token % page_size),
                     cache.at<char>(source, token % page_size), cache.strides[2]);
  };
  block_index() % 2 ? copy(p.v_cache) : copy(p.k_cache);
}

void copy_pages(Context& context, Tensor k_cache, Tensor v_cache, Tensor sources, Tensor targets) {
  const Params p{in_bytes(k_cache), in_bytes(v_cache), sources, targets};
  const int64_t blocks = 2 * sources.shape[0] * k_cache.shape[1];
  dispatch_unit([&](auto unit) { launch(context, copy_kernel<decltype(unit)>, blocks, kCopyThreads, 0, p); },
                k_cache, v_cache);
}

const Export exported("copy_pages", copy_pages);

}  // namespace
}  // namespace vk::cuda
