#include "ops/convolve/product.h"
#include "ops/convolve/winograd.h"

namespace vk::VK_ISA {

void convolve(const ConvolveParams& p) {
  if (p.weight.dtype != p.x.dtype) return Product<Words<float>, float, Half, float>(p).run();
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (!kOnMatrixUnit<Words<T>>) {
      if (WinogradConvolution<T>::suits(p)) return WinogradConvolution<T>(p).run();
    }
    Product<Words<T>, T, T, T>(p).run();
  });
}

}  // namespace vk::VK_ISA
