#include "core/binding.h"
#include "ops/channel_attention/params.h"

namespace vk {

static void channel_attention(int threads, Tensor out, Tensor q, Tensor k, Tensor v, Scale scale) {
  cpu::channel_attention({threads, out, q, k, v, scale_or_default(scale, q.shape[1])});
}

static void channel_attention_backward(int threads, Tensor dqkv, Tensor grad, Tensor q, Tensor k, Tensor v,
                                       Scale scale) {
  const Tensor dq = dqkv.part(2, 0, 3), dk = dqkv.part(2, 1, 3), dv = dqkv.part(2, 2, 3);
  cpu::channel_attention_backward(
      {{threads, grad, q, k, v, scale_or_default(scale, q.shape[1])}, dq, dk, dv});
}

static const Binding channel_attention_binding("channel_attention", channel_attention);
static const Binding channel_attention_backward_binding("channel_attention_backward",
                                                        channel_attention_backward);

}  // namespace vk
