#include "ops/few_row_linear/cpu_matrices.h"

namespace vk::VK_ISA {

void few_row_linear(const FewRowLinearParams& p) {
  if (p.weight.dtype != p.x.dtype) return StreamedLinear<WordRows<Words<float>>, float, Half, float>(p).run();
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    multiply_few_rows<WordRows<Words<T>>, T, T, T>(p);
  });
}

}  // namespace vk::VK_ISA
