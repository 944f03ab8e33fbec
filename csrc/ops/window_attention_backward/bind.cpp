#include "core/binding.h"
#include "ops/window_attention_backward/params.h"

namespace vk {

static void window_attention_backward(int threads, Tensor dqkv, Tensor dpads, Tensor dbias, Tensor grad,
                                      Tensor q, Tensor k, Tensor v, int64_t window, Scale scale,
                                      Tensor pad_key, Tensor pad_value, int64_t shift, Tensor bias) {
  const Tensor dq = dqkv.part(3, 0, 3), dk = dqkv.part(3, 1, 3), dv = dqkv.part(3, 2, 3);
  cpu::window_attention_backward({threads, dq, dk, dv, dpads, dbias, grad, q, k, v, pad_key, pad_value, bias,
                                  window, shift, scale_or_default(scale, q.shape[4])});
}

static const Binding window_attention_backward_binding("window_attention_backward",
                                                       window_attention_backward);

}  // namespace vk
