#include "cpu/bytes.h"
#include "ops/convolve/product.h"
#include "ops/few_row_linear/cpu_matrices.h"
#include "ops/int8_linear/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kFewRows = 32;

// The rows of x in fixed point, as Parts signed digits of base 256, which keep about as much as their dtype
// did. The weight then needs no widening: it is only made unsigned, which the sums' start takes back.
template <int Parts>
struct DigitRows : ByteWords {
  static constexpr int kParts = Parts;

  static VK_INLINE Vec along(const int8_t* row, int64_t n) {
    return (Vec)((Bits)ByteWords::along(row, n) ^ 0x80808080);
  }

  template <class T>
  static VK_INLINE void pack(Vec* to, int64_t vectors, const T* row, int64_t n) {
    constexpr float kTop = 127 << 8 * (Parts - 1), kSmallest = 1e-30f;
    const Range range = Range::of(row, n);
    const float peak = -range.low > range.high ? -range.low : range.high;
    const float step = (peak < kSmallest ? kSmallest : peak) / kTop;
    Vec* const starts = to - 2 * Parts;
    for (int part = 0; part < Parts; ++part) starts[part] = Vec{};
    starts[Parts] = splat(step);
    for (int64_t i = 0; i < vectors * kPack * kLanes; to += Parts) {
      for (int lane = 0; lane < kPack * kLanes; lane += kLanes, i += kLanes) {
        Ints rest = i < n ? round_to_ints(load(row + i, n - i) / step) : Ints{};
        VK_UNROLL
        for (int part = 0; part < Parts; ++part, rest = (Ints)((Bits)rest + 128) >> 8)
          store_low_bytes(reinterpret_cast<char*>(to + part) + lane, rest);
      }
      for (int part = 0; part < Parts; ++part)
        starts[part] = multiply_add((Vec)(Bits{} + 0x80808080), to[part], starts[part]);
    }
    for (int part = 0; part < Parts; ++part) starts[part] = (Vec)(-(Ints)starts[part]);
  }

  static VK_INLINE Vec start(const Vec* stored) { return *stored; }

  static VK_INLINE Vec join(const Vec* sums, const Vec* step) {
    Vec total = to_floats((Ints)sums[Parts - 1]);
    VK_UNROLL
    for (int part = Parts - 2; part >= 0; --part) total = fma(total, splat(256), to_floats((Ints)sums[part]));
    return total * *step;
  }
};

// A row as 255 equal steps from its least value. affine gets the step and that value.
template <class T>
VK_INLINE void round_row(uint8_t* to, float* affine, const T* row, int64_t n) {
  const Range range = Range::of(row, n);
  const float span = range.high - range.low, steps = span < 1e-30f ? 0 : 255 / span;
  affine[0] = span / 255, affine[1] = range.low;
  for_vectors(n, [&](int64_t i, auto left) {
    store_low_bytes(to + i, round_to_ints((load(row + i, left) - range.low) * steps));
  });
}

// [rows, channels] as the one line of one image; or a weight as one tap.
Tensor with_four_axes(Tensor x, int row_axis) {
  const Tensor flat = x;
  x.ndim = 4, x.shape[3] = flat.shape[1], x.strides[3] = 1;
  for (int axis = 0; axis < 3; ++axis)
    x.shape[axis] = axis == row_axis ? flat.shape[0] : 1, x.strides[axis] = flat.strides[0];
  return x;
}

template <class T>
void multiply_blocks(const FewRowLinearParams& p, bool round_inputs) {
  ConvolveParams c{p.threads,
                   with_four_axes(p.out, 2),
                   with_four_axes(p.x, 2),
                   with_four_axes(p.weight, 0),
                   p.scale,
                   p.bias,
                   with_four_axes(p.residual, 2),
                   1,
                   0,
                   p.activation};
  if (!round_inputs) return Product<Words<float>, T, int8_t, T>(c).run();
  if constexpr (kMayHaveByteDot) {
    const int64_t rows = p.x.shape[0], n = p.x.shape[1], stride = round_up(n, kCacheLine);
    const cpu::Buffer bytes(rows * stride / sizeof(float)), affine(2 * rows);
    c.x.data = bytes.part(), c.x.strides[2] = stride;
    parallel_for(p.threads, rows, grain_for(n), [&](int64_t begin, int64_t end, int) {
      for (int64_t r = begin; r < end; ++r) {
        prefetch(p.x.at<T>(r + 2), n * sizeof(T));
        round_row(c.x.at<uint8_t>(0, 0, r), affine.part() + 2 * r, p.x.at<T>(r), n);
      }
    });
    Product<ByteWords, uint8_t, int8_t, T>(c, affine.part()).run();
  }
}

}  // namespace

void int8_linear(const Int8LinearParams& given) {
  const FewRowLinearParams& p = given.linear;
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    if (given.round_inputs || p.x.shape[0] > kFewRows) return multiply_blocks<T>(p, given.round_inputs);
    if constexpr (kMayHaveByteDot) {
      if (cpu::has_byte_dot()) return multiply_few_rows<DigitRows<sizeof(T) == 2 ? 2 : 3>, T, int8_t>(p);
    }
    StreamedLinear<WordRows<Words<float>>, T, int8_t>(p).run();
  });
}

}  // namespace vk::VK_ISA
