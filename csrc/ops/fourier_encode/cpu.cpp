// An angle is summed in turns and in float64, so dropping its whole turns leaves every bit of the rest.
#include "cpu/parallel.h"
#include "ops/fourier_encode/params.h"
#include "ops/fourier_encode/sine.h"

namespace vk::VK_ISA {
namespace {

using Doubles = double __attribute__((vector_size(8 * kLanes)));

// `columns` is the projection, transposed.
void encode_row(float* out, const float* coords, const float* columns, int64_t axes, int64_t frequencies) {
  constexpr double kRounder = 0x1.8p52;
  const int64_t stride = round_up(frequencies, kLanes);
  const auto sine = [](Vec x) { return sine_of_turns(x, [](Vec a, Vec b, Vec c) { return fma(a, b, c); }); };
  for_vectors(frequencies, [&](int64_t i, auto left) {
    Doubles turns{};
    for (int64_t axis = 0; axis < axes; ++axis)
      turns += __builtin_convertvector(load(columns + axis * stride + i), Doubles) * double{coords[axis]};
    turns -= turns + kRounder - kRounder;
    turns -= turns + kRounder - kRounder;  // past 2^51, once leaves whole turns
    const Vec rest = __builtin_convertvector(turns, Vec), size = (Vec)((Bits)rest & 0x7fffffff);
    const Vec folded = size > 0.25f ? 0.5f - size : size;
    store(out + i, sine(0.25f - size), left);
    store(out + frequencies + i, sine(rest < 0.0f ? -folded : folded), left);
  });
}

}  // namespace

void fourier_encode(const FourierEncodeParams& p) {
  const int64_t frequencies = p.projection.shape[0], axes = p.projection.shape[1];
  const int64_t stride = round_up(frequencies, kLanes);
  const cpu::Buffer columns(axes * stride);
  dispatch_float(p.projection.dtype, [&](auto type) {
    using T = decltype(type);
    for (int64_t axis = 0; axis < axes; ++axis) {
      for (int64_t i = 0; i < frequencies; i += kLanes) {
        T column[kLanes];
        for (int j = 0; j < kLanes; ++j) column[j] = *p.projection.at<T>(min(i + j, frequencies - 1), axis);
        store(columns.part() + axis * stride + i, load(column));
      }
    }
  });
  parallel_for(p.threads, p.coords.shape[0], grain_for(frequencies), [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row)
      encode_row(p.out.at<float>(row), p.coords.at<float>(row), columns.part(), axes, frequencies);
  });
}

}  // namespace vk::VK_ISA
