#include "ops/convolve/direct.h"
#include "ops/convolve/indirect.h"
#include "ops/convolve/pointwise.h"
#include "ops/convolve/winograd.h"

namespace vk::VK_ISA {

void convolve(const ConvolveParams& p) {
  if (PointwiseConvolution::suits(p)) return PointwiseConvolution(p).run();
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    if (WinogradConvolution<T>::suits(p)) return WinogradConvolution<T>(p).run();
    if (IndirectConvolution::suits(p)) return IndirectConvolution(p).run();
    DirectConvolution<T>(p).run();
  });
}

}  // namespace vk::VK_ISA
