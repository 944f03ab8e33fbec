#include "ops/convolve/product.h"
#include "ops/convolve/rounding.h"
#include "ops/convolve/winograd.h"

namespace vk::VK_ISA {

template <class T>
static void in_bytes([[maybe_unused]] const ConvolveParams& p) {
  if constexpr (kHasWholeDots) {
    if (!p.levels) return in_bytes<T>(RoundedMap<T>(p).params());
    if constexpr (kMayLackByteDot) {
      if (!cpu::has_byte_dot()) return Product<BoundedWords, uint8_t, int8_t, T>(p).run();
    }
    Product<ByteWords, uint8_t, int8_t, T>(p).run();
  }
}

void convolve(const ConvolveParams& p) {
  if (p.weight.dtype == DType::int8)
    return dispatch_float(p.out.dtype, [&](auto type) { in_bytes<decltype(type)>(p); });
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
