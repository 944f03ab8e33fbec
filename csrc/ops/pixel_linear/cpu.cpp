// Strips of a few pixels are activated into the first-level cache, multiplied, finished and measured there.
#include <type_traits>

#include "cpu/matrix.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/pixel_linear/cpu_activation.h"
#include "ops/pixel_linear/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kVectors = 2, kPanel = kVectors * kLanes;  // of a register tile
constexpr int kHalf = kMapChannels / 2;

template <class T>
class PixelLinear {
 public:
  explicit PixelLinear(const PixelLinearParams& p)
      : p_(p), activate_(p.norm), weights_(kDepth * kMapChannels) {
    for (int o = 0; o < kMapChannels; o += kLanes) {
      for (int k = 0; k < kDepth; k += kLanes) {
        Vec tile[kLanes];
        for (int i = 0; i < kLanes; ++i)
          tile[i] = Words<T>::along(p.weight.at<T>(o + i, k * kPack), kLanes * kPack);
        transpose(tile);
        for (int i = 0; i < kLanes; ++i)
          store(weights_.part() + (o / kPanel * kDepth + k + i) * kPanel + o % kPanel, tile[i]);
      }
    }
  }

  // Writes a row of the map, and the sums of each of its groups.
  void run(int64_t y, PowerSums* groups) const {
    const MatrixUnit<Words<T>> unit;
    alignas(kCacheLine) Strip inputs = {}, sums;
    PowerSums channels[kMapChannels] = {};
    for (int64_t x = 0; x < p_.out.shape[1]; x += kRows) {
      const int count = min(kRows, p_.out.shape[1] - x);
      for (int r = 0; r < count; ++r) gather(reinterpret_cast<Operand*>(inputs[r]), y, x + r);
      if constexpr (kOnMatrixUnit<Words<T>>) {
        multiply_matrices(sums, inputs);
      } else {
        multiply(sums, inputs, y, x);
      }
      for (int r = 0; r < count; ++r) finish(sums[r], y, x + r);
      measure(channels, sums, count);
    }
    for (int group = 0; group < kMapGroups; ++group) {
      PowerSums total{};
      for (int i = 0; i < kGroupChannels; ++i) total.add(channels[group * kGroupChannels + i]);
      groups[group] = total;
    }
  }

 private:
  static constexpr int kPack = Words<T>::kPack, kDepth = kMapChannels / kPack;
  static constexpr int kRows = kOnMatrixUnit<Words<T>> ? kMatrixSide : kRegisters == 32 ? 12 : 6;
  using Strip = float[kRows][kMapChannels];
  using Operand = std::conditional_t<kPack == 1, float, T>;

  // Calls body(i, channels from i on) over a pixel.
  template <class Body>
  VK_INLINE void read(const Tensor& map, int64_t y, int64_t x, Body body) const {
    if (map.shape[2] == kMapChannels) {
      const T* from = map.at<T>(y, x);
      VK_UNROLL
      for (int i = 0; i < kMapChannels; i += kLanes) body(i, load(from + i));
      return;
    }
    const float *colours = map.at<float>(y, x), *stem = p_.stem.at<float>(0);
    const Vec red = splat(colours[0]), green = splat(colours[1]), blue = splat(colours[2]);
    const int64_t step = p_.stem.strides[0];
    VK_UNROLL
    for (int i = 0; i < kMapChannels; i += kLanes)
      body(i, fma(blue, load(stem + 2 * step + i), fma(green, load(stem + step + i), red * load(stem + i))));
  }

  __attribute__((flatten)) void gather(Operand* to, int64_t y, int64_t x) const {
    if constexpr (kOnMatrixUnit<Words<T>>) {  // whose matmuls are too short to hide the fetching
      if (p_.x.shape[2] == kMapChannels) prefetch(p_.x.at<T>(y, x + kRows), kMapChannels * sizeof(T));
      prefetch(p_.out.at<T>(y, x + kRows), kMapChannels * sizeof(T));
    }
    if (p_.norm.moments.data)
      return read(p_.x, y, x, [&](int i, Vec in) { store(to + i, activate_(in, i)); });
    read(p_.x, y, x, [&](int i, Vec in) { store(to + i, in); });
  }

  VK_INLINE void multiply_matrices(Strip& out, const Strip& inputs) const {
    for (int o = 0; o < kMapChannels; o += kPanel)
      row_product<T, kVectors>(inputs[0], kMapChannels, weights_.part() + o * kDepth, kPanel, kDepth,
                               [&](int r, int v, Vec sum) { store(&out[r][o + v * kLanes], sum); });
  }

  // Meanwhile the strip after the next is fetched a line at a time, since a burst would stall the GEMM.
  __attribute__((noinline)) void multiply(Strip& out, const Strip& inputs, int64_t y, int64_t x) const {
    constexpr int kSteps = kLanes == 16 ? 4 : 16, kPixelBytes = kMapChannels * sizeof(T);
    constexpr int kStepBytes = kRows * kPixelBytes / (kMapChannels / kPanel * kDepth / kSteps);
    static_assert(kStepBytes <= kCacheLine);
    const auto stream = [&](const Tensor& map) {
      const Tensor& wide = map.shape[2] == kMapChannels ? map : p_.out;
      return reinterpret_cast<uintptr_t>(wide.at<T>(y, x));
    };
    const uintptr_t streams[] = {stream(p_.x), stream(p_.out)};  // a residual is mostly the output itself
    uintptr_t ahead = 2 * kRows * kPixelBytes;
    const float* weights = weights_.part();
    for (int o = 0; o < kMapChannels; o += kPanel) {
      Vec sums[kRows][kVectors] = {};
      for (int first = 0; first < kDepth; first += kSteps, ahead += kStepBytes) {
        for (const uintptr_t start : streams)
          prefetch(reinterpret_cast<const void*>(start + ahead), kCacheLine);
        _Pragma("GCC unroll 2") for (int step = 0; step < kSteps; ++step, weights += kPanel) {
          const Vec columns[] = {load(weights), load(weights + kLanes)};
          VK_UNROLL
          for (int r = 0; r < kRows; ++r) {
            const Vec word = (Vec)(Bits{} + load_raw<uint32_t>(&inputs[r][first + step]));
            VK_UNROLL
            for (int v = 0; v < kVectors; ++v)
              sums[r][v] = Words<T>::multiply_add(word, columns[v], sums[r][v]);
          }
        }
      }
      VK_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i)
        store(&out[i / kVectors][o + i % kVectors * kLanes], sums[i / kVectors][i % kVectors]);
    }
  }

  // Writes a pixel, and leaves in `sums` what was written.
  __attribute__((flatten)) void finish(float* sums, int64_t y, int64_t x) const {
    if (p_.residual.data)
      read(p_.residual, y, x, [&](int i, Vec more) { store(sums + i, load(sums + i) + more); });
    if (p_.turns.data) rotate(sums, p_.turns.at<float>(y, 0), p_.turns.at<float>(x, 1), p_.turns.strides[2]);
    T* const out = p_.out.at<T>(y, x);
    for_vectors(kMapChannels, [&](int i, auto) {
      store(out + i, load(sums + i));
      if (sizeof(T) < sizeof(float)) store(sums + i, load(out + i));
    });
  }

  // The sines are `apart` from the cosines.
  static VK_INLINE void rotate(float* sums, const float* row, const float* column, int64_t apart) {
    const auto turned = [&](int i, Vec own, Vec crossed) {
      const Vec row_cos = load(row + i), row_sin = load(row + apart + i);
      const Vec cos = load(column + i), sin = load(column + apart + i);
      return fma(own, fma(row_cos, cos, -row_sin * sin), crossed * fma(row_sin, cos, row_cos * sin));
    };
    for (int i = 0; i < kHalf; i += kLanes) {
      const Vec first = load(sums + i), second = load(sums + kHalf + i);
      store(sums + i, turned(i, first, -second));
      store(sums + kHalf + i, turned(kHalf + i, second, first));
    }
  }

  // The strip's first pixel is the pivot.
  static void measure(PowerSums* channels, const float (*values)[kMapChannels], int count) {
    constexpr int kChains = 4;
    float distances[kMapChannels], squared[kMapChannels];
    for (int first = 0; first < kMapChannels; first += kChains * kLanes) {
      Vec sums[kChains] = {}, squares[kChains] = {};
      for (int r = 1; r < count; ++r) {
        VK_UNROLL
        for (int c = 0; c < kChains; ++c) {
          const Vec distance = load(values[r] + first + c * kLanes) - load(values[0] + first + c * kLanes);
          sums[c] += distance, squares[c] = fma(distance, distance, squares[c]);
        }
      }
      for (int c = 0; c < kChains; ++c)
        store(distances + first + c * kLanes, sums[c]), store(squared + first + c * kLanes, squares[c]);
    }
    for (int i = 0; i < kMapChannels; ++i) channels[i].add(count, values[0][i], distances[i], squared[i]);
  }

  const PixelLinearParams& p_;
  const NormedSilu<T> activate_;
  const cpu::Buffer weights_;  // [panel][word of inputs][output in the panel]
};

}  // namespace

void pixel_linear(const PixelLinearParams& p) {
  // Each row has its own sums, so the threads' shares cannot change the order of any addition.
  const int64_t height = p.out.shape[0], pixels = height * p.out.shape[1];
  const cpu::Buffer rows(kMapGroups * sizeof(PowerSums) / sizeof(float), height);
  const auto sums_of = [&](int64_t y) { return reinterpret_cast<PowerSums*>(rows.part(y)); };
  dispatch_float(p.out.dtype, [&](auto type) {
    const PixelLinear<decltype(type)> layer(p);
    parallel_for(p.threads, height, 1, [&](int64_t begin, int64_t end, int) {
      for (int64_t y = begin; y < end; ++y) layer.run(y, sums_of(y));
    });
  });
  for (int group = 0; group < kMapGroups; ++group) {
    PowerSums total{};
    for (int64_t y = 0; y < height; ++y) total.add(sums_of(y)[group]);
    *p.moments.at<float>(0, group) = total.mean(pixels * kGroupChannels);
    *p.moments.at<float>(1, group) = total.variance(pixels * kGroupChannels);
  }
}

}  // namespace vk::VK_ISA
