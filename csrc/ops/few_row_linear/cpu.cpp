#include "ops/few_row_linear/cpu_streams.h"

namespace vk::VK_ISA {

void few_row_linear(const FewRowLinearParams& p) {
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    StreamedLinear<WordRows<Words<T>>, T, T>(p).run();
  });
}

}  // namespace vk::VK_ISA
