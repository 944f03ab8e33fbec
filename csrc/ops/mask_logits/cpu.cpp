// The features are far larger than any cache, so both ways read them once, as they lie.
#include "cpu/matrix.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/mask_logits/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kFew = 24;  // with more instances, filling the lanes with them beats summing across lanes
constexpr int kStreams = 4, kRows = kRegisters == 32 ? 6 : 3, kPrefetchBytes = 2048;
constexpr int kStrip = 32, kPanel = kTileVectors * kLanes;  // pixels, and instances

// The features of `count` pixels in a row, counted through the whole map. Its last stands in for any beyond.
template <class T>
VK_INLINE void find_pixels(const T** found, int count, const Tensor& features, int64_t first) {
  const int64_t width = features.shape[1], last = features.shape[0] * width - 1;
  int64_t y = min(first, last) / width, x = min(first, last) % width;
  for (int i = 0; i < count; ++i) {
    found[i] = features.at<T>(y, x);
    if (first + i < last && ++x == width) x = 0, ++y;
  }
}

template <class T>
VK_INLINE void store_logits(const Tensor& out, int64_t instance, int64_t pixel, Vec logits) {
  const int64_t left = out.shape[1] * out.shape[2] - pixel;
  if (left <= 0) return;
  if (out.dtype == DType::float32) return store(out.at<float>(instance) + pixel, logits, left);
  store(out.at<T>(instance) + pixel, logits, left);
}

// Unreduced dot products of Rows packed tokens with a pixel of each stream, into products[row][stream][0].
template <class T, int Rows>
VK_INLINE void multiply_streams(Vec* products, const float* tokens, int64_t stride,
                                const T* const (&pixels)[kStreams], int64_t channels) {
  constexpr int kStep = kLanes * Words<T>::kPack;
  Vec sums[Rows][kStreams] = {};
  const auto step = [&](int64_t i, auto left) {
    VK_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      prefetch(pixels[s] + i + kPrefetchBytes / sizeof(T), kCacheLine);
      const Vec words = Words<T>::along(pixels[s] + i, left);
      VK_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r][s] =
            Words<T>::multiply_add(words, load(tokens + r * stride + i / Words<T>::kPack), sums[r][s]);
    }
  };
  int64_t i = 0;
  for (; i + kStep <= channels; i += kStep) step(i, Count<kStep>{});
  if (i < channels) step(i, channels - i);
  VK_UNROLL
  for (int i = 0; i < Rows * kStreams; ++i) products[i * kLanes] = sums[i / kStreams][i % kStreams];
}

// Channels fill the lanes. A core reads several far-apart streams of pixels faster than one.
template <class T>
void few_instances(const MaskLogitsParams& p) {
  const int64_t count = p.tokens.shape[0], channels = p.tokens.shape[1];
  const int64_t stride = round_up(words_in<T>(channels), kLanes);
  const cpu::Buffer tokens(count * stride), buffer(count * kStreams * kLanes * kLanes, p.threads);
  for (int64_t r = 0; r < count; ++r) pack_along(tokens.part() + r * stride, p.tokens.at<T>(r), channels);
  const int64_t items = ceil_div(p.out.shape[1] * p.out.shape[2], kStreams * kLanes);
  const int64_t grain = grain_for(kStreams * kLanes * channels);
  parallel_for(p.threads, items, grain, [&](int64_t begin, int64_t end, int thread) {
    Vec* const products = reinterpret_cast<Vec*>(buffer.part(thread));
    for (int64_t item = begin; item < end; ++item) {
      const T* found[kStreams][kLanes];
      for (int s = 0; s < kStreams; ++s)
        find_pixels(found[s], kLanes, p.features, (s * items + item) * kLanes);
      for (int lane = 0; lane < kLanes; ++lane) {
        const T* pixels[kStreams];
        for (int s = 0; s < kStreams; ++s) pixels[s] = found[s][lane];
        for (int64_t r = 0; r < count; r += kRows)
          with_count<kRows>(count - r, [&](auto rows) {
            multiply_streams<T, rows>(products + r * kStreams * kLanes + lane, tokens.part() + r * stride,
                                      stride, pixels, channels);
          });
      }
      for (int64_t i = 0; i < count * kStreams; ++i)
        store_logits<T>(p.out, i / kStreams, (i % kStreams * items + item) * kLanes,
                        sum_each(products + i * kLanes));
    }
  });
}

// Lays the tokens out as [panel][word][instance in the panel], with zeros up to a whole vector of words.
template <class T>
void pack_panels(float* panels, const Tensor& tokens) {
  const int64_t count = tokens.shape[0], channels = tokens.shape[1],
                words = round_up(words_in<T>(channels), kLanes);
  for (int64_t first = 0; first < count; first += kLanes) {
    float* const panel = panels + first / kPanel * words * kPanel + first % kPanel;
    for (int64_t word = 0; word < words; word += kLanes) {
      const int64_t channel = word * Words<T>::kPack;
      Vec tile[kLanes];
      for (int i = 0; i < kLanes; ++i)
        tile[i] = Words<T>::along(tokens.at<T>(min(first + i, count - 1)) + channel, channels - channel);
      transpose(tile);
      for (int i = 0; i < kLanes; ++i) store(panel + (word + i) * kPanel, tile[i]);
    }
  }
}

// The sums of kProductRows pixels and a panel, into sums[pixel][vector]. It steps `ahead` every kBeat words.
constexpr int kBeat = 16;

template <class T, int Vectors>
__attribute__((noinline)) void multiply_panel(Vec (*to)[kTileVectors], const float* strip, int64_t stride,
                                              const float* panel, int64_t words, Lookahead& ahead) {
  if constexpr (kOnMatrixUnit<Words<T>>) {
    for (int64_t first = 0; first < words; first += kBeat) ahead.step();
    return row_product<T, Vectors>(strip, stride, panel, kPanel, words,
                                   [=](int r, int v, Vec sum) { to[r][v] = sum; });
  }
  Vec sums[kTileRows][Vectors] = {};
  for (int64_t first = 0; first < words; first += kBeat) {
    ahead.step();
    const int64_t end = min(words, first + kBeat);
    _Pragma("GCC unroll 2") for (int64_t i = first; i < end; ++i) {
      Vec tokens[Vectors];
      VK_UNROLL
      for (int v = 0; v < Vectors; ++v) tokens[v] = load(panel + i * kPanel + v * kLanes);
      VK_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        const Vec word = (Vec)(Bits{} + load_raw<uint32_t>(strip + r * stride + i));
        VK_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Words<T>::multiply_add(word, tokens[v], sums[r][v]);
      }
    }
  }
  VK_UNROLL
  for (int i = 0; i < kTileRows * Vectors; ++i) to[i / Vectors][i % Vectors] = sums[i / Vectors][i % Vectors];
}

template <class T>
void store_panel(const Tensor& out, const Vec (&sums)[kStrip][kTileVectors], int64_t instance,
                 int64_t pixel) {
  for (int v = 0; v < kTileVectors && instance < out.shape[0]; ++v, instance += kLanes) {
    for (int first = 0; first < kStrip; first += kLanes) {
      Vec tile[kLanes];
      VK_UNROLL
      for (int i = 0; i < kLanes; ++i) tile[i] = sums[first + i][v];
      transpose(tile);
      for (int i = 0; i < min(kLanes, out.shape[0] - instance); ++i)
        store_logits<T>(out, instance + i, pixel + first, tile[i]);
    }
  }
}

// Instances fill the lanes, so only the tokens and the results are transposed.
template <class T>
void many_instances(const MaskLogitsParams& p) {
  const int64_t count = p.tokens.shape[0], channels = p.tokens.shape[1], words = words_in<T>(channels);
  const int64_t padded = round_up(words, kLanes),
                stride = padded + 16;  // no two rows in one set of the cache
  const int64_t beats = ceil_div(count, kPanel) * (kStrip / kProductRows<T>)*ceil_div(words, kBeat);
  const cpu::Buffer panels(round_up(count, kPanel) * padded), strips(kStrip * stride, p.threads);
  pack_panels<T>(panels.part(), p.tokens);
  const int64_t items = ceil_div(p.out.shape[1] * p.out.shape[2], kStrip);
  parallel_for(p.threads, items, grain_for(kStrip * channels), [&](int64_t begin, int64_t end, int thread) {
    const MatrixUnit<Words<T>> unit;
    float* const strip = strips.part(thread);
    const T* pixels[kStrip];
    find_pixels(pixels, kStrip, p.features, begin * kStrip);
    for (int64_t item = begin; item < end; ++item) {
      for (int i = 0; i < kStrip; ++i) pack_along(strip + i * stride, pixels[i], channels);
      find_pixels(pixels, kStrip, p.features, (item + 1) * kStrip);
      Lookahead ahead;
      ahead.aim(pixels, kStrip, channels, beats);
      for (int64_t first = 0; first < count; first += kPanel) {
        Vec sums[kStrip][kTileVectors];
        with_count<kTileVectors>(ceil_div(count - first, kLanes), [&](auto vectors) {
          for (int i = 0; i < kStrip; i += kProductRows<T>)
            multiply_panel<T, vectors>(sums + i, strip + i * stride, stride, panels.part() + first * padded,
                                       words, ahead);
        });
        store_panel<T>(p.out, sums, first, item * kStrip);
      }
    }
  });
}

}  // namespace

void mask_logits(const MaskLogitsParams& p) {
  dispatch_float(p.tokens.dtype, [&](auto type) {
    using T = decltype(type);
    p.tokens.shape[0] <= kFew ? few_instances<T>(p) : many_instances<T>(p);
  });
}

}  // namespace vk::VK_ISA
