// Rows of the image are resized across as they are needed, and neighbouring outputs share them.
#include "cpu/parallel.h"
#include "ops/letterbox/params.h"
#include "ops/letterbox/taps.h"

namespace vk::VK_ISA {
namespace {

// The latest even row and the latest odd one.
class Lines {
 public:
  static int64_t floats_for(int64_t width) { return 2 * round_up(3 * width, kLanes); }

  Lines(const LetterboxParams& p, const Taps* columns, float* memory)
      : p_(p), columns_(columns), memory_(reinterpret_cast<int32_t*>(memory)) {}

  const int32_t* get(int32_t row) {
    int32_t* const __restrict line = memory_ + row % 2 * floats_for(p_.width) / 2;
    if (held_[row % 2] == row) return line;
    held_[row % 2] = row;
    const uint8_t* const __restrict pixels = p_.image.at<uint8_t>(row);
    const int64_t stride = p_.image.strides[1], width = p_.width;
    if (width == p_.image.shape[1] && stride == 3) {
      for (int64_t i = 0; i < 3 * width; ++i) line[i] = mix_across({0, 0, 2048, 0}, pixels[i], 0);
      return line;
    }
    for (int64_t x = 0; x < width; ++x) {
      const Taps taps = columns_[x];
      VK_UNROLL
      for (int c = 0; c < 3; ++c)
        line[3 * x + c] = mix_across(taps, pixels[taps.first * stride + c], pixels[taps.second * stride + c]);
    }
    return line;
  }

 private:
  const LetterboxParams& p_;
  const Taps* const columns_;
  int32_t* const memory_;
  int32_t held_[2] = {-1, -1};
};

template <class T>
void write_row(const LetterboxParams& p, Lines& lines, int64_t y) {
  T* const row = p.canvas.at<T>(y);
  const auto pad = [=](int64_t begin, int64_t end) {
    for_vectors(3 * (end - begin), [=](int64_t i, auto left) {
      store(row + 3 * begin + i, splat(kPaddingLevel / 255.0f), left);
    });
  };
  if (y < p.top || y >= p.top + p.height) return pad(0, p.canvas.shape[1]);
  pad(0, p.left), pad(p.left + p.width, p.canvas.shape[1]);
  const Taps taps = ResizedAxis(p.image.shape[0], p.height, false).taps(y - p.top);
  const int32_t *const first = lines.get(taps.first), *const second = lines.get(taps.second);
  for_vectors(3 * p.width, [=, to = row + 3 * p.left](int64_t i, auto left) {
    const Ints levels = mix_down(taps, load_raw<Ints>(first + i), load_raw<Ints>(second + i));
    store(to + i, __builtin_convertvector(levels, Vec) / 255.0f, left);
  });
}

}  // namespace

void letterbox(const LetterboxParams& p) {
  const cpu::Buffer table(p.width * sizeof(Taps) / sizeof(float)),
      memory(Lines::floats_for(p.width), p.threads);
  Taps* const columns = reinterpret_cast<Taps*>(table.part());
  const ResizedAxis across(p.image.shape[1], p.width, true);
  for (int64_t x = 0; x < p.width; ++x) columns[x] = across.taps(x);
  dispatch_float(p.canvas.dtype, [&](auto type) {
    parallel_for(
        p.threads, p.canvas.shape[0], grain_for(p.width), [&](int64_t begin, int64_t end, int thread) {
          memset(memory.part(thread), 0, Lines::floats_for(p.width) * sizeof(float));  // for the spare lanes
          Lines lines(p, columns, memory.part(thread));
          for (int64_t y = begin; y < end; ++y) write_row<decltype(type)>(p, lines, y);
        });
  });
}

}  // namespace vk::VK_ISA
