#include "cpu/bytes.h"
#include "ops/convolve/product.h"
#include "ops/few_row_linear/cpu_matrices.h"
#include "ops/int8_linear/cpu_rounding.h"
#include "ops/int8_linear/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kFewRows = 32;

// Signed rows. The weight is made unsigned, which the sums' start takes back.
struct ByteRows : ByteWords {
  static VK_INLINE Vec along(const int8_t* row, int64_t n) {
    return (Vec)((Bits)ByteWords::along(row, n) ^ 0x80808080);
  }

  static VK_INLINE void pack(Vec* to, int64_t vectors, const int8_t* row, int64_t n) {
    Vec total{};
    for (int64_t i = 0; i < vectors; ++i) {
      to[i] = ByteWords::along(row + i * kPack * kLanes, n - i * kPack * kLanes);
      total = multiply_add((Vec)(Bits{} + 0x80808080), to[i], total);
    }
    to[-1] = (Vec)(-(Ints)total);
  }

  static VK_INLINE Vec start(const Vec* stored) { return *stored; }
  static VK_INLINE Vec finish(Vec sums) { return to_floats((Ints)sums); }
};

struct ShortRows : WordRows<ShortWords> {
  static VK_INLINE Vec finish(Vec sums) { return to_floats((Ints)sums); }
};

// [rows, channels] as the one line of one image; or a weight as one tap.
Tensor with_four_axes(Tensor x, int row_axis) {
  const Tensor flat = x;
  x.ndim = 4, x.shape[3] = flat.shape[1], x.strides[3] = 1;
  for (int axis = 0; axis < 3; ++axis)
    x.shape[axis] = axis == row_axis ? flat.shape[0] : 1, x.strides[axis] = flat.strides[0];
  return x;
}

ConvolveParams as_convolution(const FewRowLinearParams& p) {
  return {p.threads,
          with_four_axes(p.out, 2),
          with_four_axes(p.x, 2),
          with_four_axes(p.weight, 0),
          p.scale,
          p.bias,
          with_four_axes(p.residual, 2),
          1,
          0,
          p.activation,
          {},
          0,
          p.levels};
}

// Both kernels add whole numbers and then scale them alike, so a row's result does not depend on its batch.
// A level takes a byte with VNNI, and otherwise two.
template <class Level, class T>
void multiply_rounded(FewRowLinearParams p) {
  // Rows that are a power of two apart would share one set of the cache.
  const int64_t rows = p.x.shape[0], n = p.x.shape[1], stride = round_up(n, kCacheLine) | kCacheLine;
  const bool few = rows <= kFewRows;
  const int zero = few || sizeof(Level) == 2 ? 0 : 128;
  const cpu::Buffer rounded(rows * stride * sizeof(Level) / sizeof(float)), levels(2 * rows),
      spare(stride, p.threads);
  const Tensor x = p.x;
  p.x.data = rounded.part(), p.x.strides[0] = stride, p.levels = reinterpret_cast<Levels*>(levels.part());
  parallel_for(p.threads, rows, grain_for(n), [&](int64_t begin, int64_t end, int thread) {
    for (int64_t r = begin; r < end; ++r) {
      prefetch(x.at<T>(r + 2), n * sizeof(T));
      p.levels[r] = {round_row(p.x.at<Level>(r), spare.part(thread), x.at<T>(r), n, zero), zero};
    }
  });
  if constexpr (sizeof(Level) == 2) {
    few ? StreamedLinear<ShortRows, Level, int8_t, T>(p).run()
        : Product<ShortWords, Level, int8_t, T>(as_convolution(p)).run();
  } else {
    few ? multiply_few_rows<ByteRows, int8_t, int8_t, T>(p) : convolve(as_convolution(p));
  }
}

}  // namespace

void int8_linear(const Int8LinearParams& given) {
  const FewRowLinearParams& p = given.linear;
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (kMayLackByteDot) {
      if (given.round_inputs && !cpu::has_byte_dot()) return multiply_rounded<int16_t, T>(p);
    }
    if constexpr (kHasWholeDots) {
      if (given.round_inputs) return multiply_rounded<uint8_t, T>(p);
    }
    if (p.x.shape[0] > kFewRows) return Product<Words<float>, T, int8_t, T>(as_convolution(p)).run();
    StreamedLinear<WordRows<Words<float>>, T, int8_t, T>(p).run();
  });
}

}  // namespace vk::VK_ISA
