// Each step makes an 8-bit image that is nearer to the place's size. The last looks its levels up.
#include "cpu/parallel.h"
#include "ops/resize/params.h"

namespace vk::VK_ISA {
namespace {

using Quad = int32_t __attribute__((vector_size(16)));  // a pixel's channels, and a spare lane

// Reads four bytes.
VK_INLINE Quad load_pixel(const uint8_t* from) {
#if defined(__AVX2__)
  return (Quad)_mm_cvtepu8_epi32(_mm_cvtsi32_si128(load_raw<int32_t>(from)));
#else
  return Quad{from[0], from[1], from[2], from[3]};
#endif
}

// The levels of a pixel's sums. Writes four bytes.
VK_INLINE void store_pixel(uint8_t* to, Quad sums) {
#if defined(__x86_64__)
  const __m128i shorts = _mm_packs_epi32((__m128i)(sums >> kWeightBits), __m128i{});
  const int32_t bytes = _mm_cvtsi128_si32(_mm_packus_epi16(shorts, shorts));
  memcpy(to, &bytes, 4);
#else
  for (int c = 0; c < 4; ++c) to[c] = level_of(sums[c]);
#endif
}

template <class T>
class Array {
 public:
  explicit Array(int64_t count, int64_t parts = 1) : buffer_(ceil_div(count * sizeof(T), 4), parts) {}

  VK_INLINE T* data(int64_t part = 0) const { return reinterpret_cast<T*>(buffer_.part(part)); }

 private:
  const cpu::Buffer buffer_;
};

struct Image : PixelSource {
  const uint8_t* pixels;

  VK_INLINE const uint8_t* row(int64_t y) const { return pixels + byte(0, y); }
  VK_INLINE int64_t row_bytes() const { return (width - 1) * pixel_stride + 3; }

  VK_INLINE bool is_interleaved() const {
    return channel_stride == 1 && (pixel_stride == 3 || pixel_stride == 4) && row_stride >= row_bytes();
  }
};

// An interleaved image that a step writes. Each row has a spare byte.
struct Scratch {
  Scratch(int64_t width, int64_t height, int64_t pixel_stride)
      : memory((width * pixel_stride + 1) * height),
        image{{0, width * pixel_stride + 1, pixel_stride, 1, width, height}, memory.data()} {}

  VK_INLINE uint8_t* row(int64_t y) const { return memory.data() + image.byte(0, y); }

  const Array<uint8_t> memory;
  const Image image;
};

// The rows of an interleaved image, each with a byte after it that may be read. So the last is a copy.
class PaddedRows {
 public:
  explicit PaddedRows(const Image& image) : image_(image), last_(image.row_bytes() + 1) {
    memcpy(last_.data(), image.row(image.height - 1), image.row_bytes());
    last_.data()[image.row_bytes()] = 0;
  }

  VK_INLINE const uint8_t* operator[](int64_t y) const {
    return y < image_.height - 1 ? image_.row(y) : last_.data();
  }

 private:
  const Image image_;
  const Array<uint8_t> last_;
};

template <class Body>
void for_rows(const ResizeParams& p, int64_t rows, int64_t work, Body body) {
  parallel_for(p.threads, rows, grain_for(work), [&](int64_t begin, int64_t end, int) {
    for (int64_t y = begin; y < end; ++y) body(y);
  });
}

// to[3x + c] = convert(c, level), along a row.
template <class T, class Convert>
VK_INLINE void convert_row(T* __restrict to, const Image& from, int64_t y, Convert convert) {
  const int64_t stride = from.pixel_stride, apart = from.channel_stride, width = from.width;
  const uint8_t* const __restrict row = from.row(y);
  _Pragma("GCC unroll 4") for (int64_t x = 0; x < width; ++x, to += 3) {
    const uint8_t* const pixel = row + x * stride;
    to[0] = convert(0, pixel[0]), to[1] = convert(1, pixel[apart]), to[2] = convert(2, pixel[2 * apart]);
  }
}

// ---- Pillow

struct Weights {
  Weights(const ResizeParams& p, int64_t source, int64_t target)
      : axis(p.filter, source, target), taps(axis.most_taps()), spans(target), values(target * taps) {
    for_rows(p, target, 16 * taps, [&](int64_t i) {
      const Span span = spans.data()[i] = axis.span(i);
      for (int32_t k = 0; k < span.count; ++k)
        values.data()[i * taps + k] = axis.weight(span, span.first + k);
    });
  }

  const PillowAxis axis;
  const int64_t taps;
  const Array<Span> spans;
  const Array<int32_t> values;
};

// Several rows at once, which share the weights and the loop.
void pass_across(const ResizeParams& p, const Image& from, const Scratch& to) {
  constexpr int kRows = 4;
  const Weights weights(p, from.width, to.image.width);
  const PaddedRows rows(from);
  for_rows(p, ceil_div(from.height, kRows), to.image.width * weights.taps, [&](int64_t group) {
    const uint8_t* in[kRows];
    uint8_t* out[kRows];
    for (int r = 0; r < kRows; ++r) {
      const int64_t y = min(group * kRows + r, from.height - 1);
      in[r] = rows[y], out[r] = to.row(y);
    }
    const int64_t stride = from.pixel_stride, width = to.image.width, taps = weights.taps;
    const Span* const spans = weights.spans.data();
    const int32_t* weight = weights.values.data();
    for (int64_t x = 0; x < width; ++x, weight += taps) {
      Quad sums[kRows];
      for (Quad& sum : sums) sum = Quad{} + kHalfLevel;
      for (int64_t k = 0, at = spans[x].first * stride; k < spans[x].count; ++k, at += stride) {
        VK_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r] += load_pixel(in[r] + at) * weight[k];
      }
      VK_UNROLL
      for (int r = 0; r < kRows; ++r) store_pixel(out[r] + 3 * x, sums[r]);
    }
  });
}

// Every byte of a row is treated alike, so the compiler vectorises these loops.
void pass_down(const ResizeParams& p, const Image& from, const Scratch& to) {
  constexpr int64_t kRun = 1024;
  const Weights weights(p, from.height, to.image.height);
  for_rows(p, to.image.height, from.width * weights.taps / 4, [&](int64_t y) {
    const Span span = weights.spans.data()[y];
    for (int64_t first = 0; first < from.row_bytes(); first += kRun) {
      const int64_t count = min(kRun, from.row_bytes() - first);
      int32_t sums[kRun];
      for (int64_t i = 0; i < count; ++i) sums[i] = kHalfLevel;
      for (int32_t k = 0; k < span.count; ++k) {
        const uint8_t* const __restrict in = from.row(span.first + k) + first;
        const int32_t weight = weights.values.data()[y * weights.taps + k];
        for (int64_t i = 0; i < count; ++i) sums[i] += in[i] * weight;
      }
      uint8_t* const __restrict out = to.row(y) + first;
      for (int64_t i = 0; i < count; ++i) out[i] = level_of(sums[i]);
    }
  });
}

// ---- OpenCV

// Rows are resized across as they are needed. A thread keeps its latest even one and its latest odd one.
void mix(const ResizeParams& p, const Image& from, const Scratch& to) {
  const int64_t width = to.image.width;
  const OpenCvAxis across(from.width, width, true), down(from.height, to.image.height, false);
  const Array<Taps> table(width);
  for (int64_t x = 0; x < width; ++x) table.data()[x] = across.taps(x);
  const Array<int32_t> lines(3 * width + 1, 2 * p.threads);
  const PaddedRows rows(from);
  parallel_for(p.threads, to.image.height, grain_for(width), [&](int64_t begin, int64_t end, int thread) {
    const int64_t count = width, stride = from.pixel_stride;
    const Taps* const __restrict columns = table.data();
    int32_t held[2] = {-1, -1};
    const auto line = [&](int32_t y) {
      int32_t* const __restrict mixed = lines.data(2 * thread + y % 2);
      if (held[y % 2] == y) return mixed;
      held[y % 2] = y;
      const uint8_t* const __restrict row = rows[y];
      for (int64_t x = 0; x < count; ++x) {
        const Taps& taps = columns[x];
        const Quad pixel =
            mix_across(taps, load_pixel(row + taps.first * stride), load_pixel(row + taps.second * stride));
        memcpy(mixed + 3 * x, &pixel, sizeof pixel);
      }
      return mixed;
    };
    for (int64_t y = begin; y < end; ++y) {
      const Taps taps = down.taps(y);
      const int32_t *const first = line(taps.first), *const second = line(taps.second);
      uint8_t* const __restrict out = to.row(y);
      for (int64_t i = 0; i < 3 * count; ++i) out[i] = mix_down(taps, first[i], second[i]);
    }
  });
}

// ---- The canvas

// T holds the bits of an output, which encode(value) gives.
template <class T, class Encode>
void paint(const ResizeParams& p, const Image& from, Encode encode) {
  T levels[3][256];
  for (int i = 0; i < 3 * 256; ++i) levels[i / 256][i % 256] = encode(*p.levels.at<float>(i / 256, i % 256));
  const Place place = p.layout.place;
  const int64_t columns = p.out.shape[2];
  for_rows(p, p.out.shape[1], columns, [&, value = encode(p.fill)](int64_t y) {
    T* const row = p.out.at<T>(p.image, y);
    const auto fill = [row, value](int64_t begin, int64_t end) {
      for (int64_t i = 3 * begin; i < 3 * end; ++i) row[i] = value;
    };
    if (place.is_empty() || y < place.top || y >= place.top + place.height) return fill(0, columns);
    fill(0, place.left), fill(place.left + place.width, columns);
    convert_row(row + 3 * place.left, from, y - place.top,
                [&](int c, int level) { return levels[c][level]; });
  });
}

void paint(const ResizeParams& p, const Image& from) {
  if (p.out.dtype == DType::uint8) return paint<uint8_t>(p, from, [](float x) { return to_byte(x); });
  if (p.out.dtype == DType::float32)
    return paint<uint32_t>(p, from, [](float x) { return load_raw<uint32_t>(&x); });
  paint<uint16_t>(p, from, [&](float x) -> uint16_t {
    return (p.out.dtype == DType::float16 ? encode(splat(x), Half{}) : encode(splat(x), BFloat16{}))[0];
  });
}

void advance(const ResizeParams& p, const Image& from) {
  const Place& place = p.layout.place;
  const bool across = from.width != place.width, down = from.height != place.height;
  const auto step = [&](auto write, const Scratch& to) { write(p, from, to), advance(p, to.image); };
  const auto interleave = [](const ResizeParams& p, const Image& from, const Scratch& to) {
    for_rows(p, from.height, from.width,
             [&](int64_t y) { convert_row(to.row(y), from, y, [](int, uint8_t level) { return level; }); });
  };
  if (place.is_empty() || !(across || down)) return paint(p, from);
  if (!from.is_interleaved()) return step(interleave, {from.width, from.height, 3});
  if (p.filter == Filter::opencv) return step(mix, {place.width, place.height, 3});
  if (across && !goes_down_first(p.order, from, place))
    return step(pass_across, {place.width, from.height, 3});
  step(pass_down, {from.width, place.height, from.pixel_stride});
}

}  // namespace

void resize(const ResizeParams& p) { advance(p, {p.layout.source, p.pixels}); }

}  // namespace vk::VK_ISA
