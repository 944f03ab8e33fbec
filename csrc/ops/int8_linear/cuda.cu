#include "ops/few_row_linear/cuda_streams.h"
#include "ops/int8_linear/cuda_rounded.h"

namespace vk::cuda {
namespace {

void int8_linear(Context& context, Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor bias,
                 Tensor residual, std::string activation, int64_t round_inputs) {
  if (round_inputs) fail("round_inputs needs a CPU with VNNI");
  stream_weight<true>(context,
                      {out, x, weight, scale, bias, residual, activation_named(activation), Divisor(1)});
}

const Export exported[] = {{"int8_linear", int8_linear},
                           {"round_rows", rounded::round_rows},
                           {"int8_epilogue", rounded::int8_epilogue}};

}  // namespace
}  // namespace vk::cuda
