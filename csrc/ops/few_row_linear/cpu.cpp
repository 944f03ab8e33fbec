#include "ops/few_row_linear/cpu_matrices.h"

namespace vk::VK_ISA {

void few_row_linear(const FewRowLinearParams& p) {
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    multiply_few_rows<WordRows<Words<T>>, T, T>(p);
  });
}

}  // namespace vk::VK_ISA
