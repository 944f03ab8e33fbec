#include "core/binding.h"
#include "ops/window_attention/params.h"

namespace vk {

static void window_attention(int threads, Tensor out, Tensor q, Tensor k, Tensor v, int64_t window,
                             Scale scale, Tensor pad_key, Tensor pad_value, int64_t shift, Tensor bias) {
  cpu::window_attention(
      {threads, out, q, k, v, pad_key, pad_value, bias, window, shift, scale_or_default(scale, q.shape[4])});
}

static const Binding window_attention_binding("window_attention", window_attention);

}  // namespace vk
