#include "ops/few_row_linear/cuda_streams.h"

namespace vk::cuda {
namespace {

void few_row_linear(Context& context, Tensor out, Tensor x, Tensor weight, Tensor bias,
                    std::string activation) {
  if (weight.dtype != x.dtype) fail("a float16 weight under float32 rows needs a CPU");
  stream_weight<false>(context, {out, x, weight, {}, bias, {}, activation_named(activation), Divisor(1)});
}

const Export exported("few_row_linear", few_row_linear);

}  // namespace
}  // namespace vk::cuda
