// With few rows a linear layer is bound by reading its weight. This streams the weight once, as nn.Linear
// stores it, so nothing has to be packed.
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/tile.h"
#include "ops/few_row_linear/params.h"

namespace vk::VK_ISA {
namespace {

// A register tile. Its outputs come from far-apart parts of the weight, since a core reads several streams
// from memory a quarter faster than one.
constexpr int kStreams = 4, kRows = kRegisters == 32 ? 6 : 3;
constexpr int kPrefetchBytes = 1024;

// Unreduced dot products of Rows packed rows with a row of each stream, into products[row][stream][0].
template <class T, int Rows>
VK_INLINE void multiply(Vec* products, const float* x, int64_t x_stride, const T* const (&weights)[kStreams],
                        int64_t n) {
  constexpr int kStep = kLanes * Words<T>::kPack;
  constexpr int kLine = max(kStep, kCacheLine / sizeof(T));
  Vec sums[Rows][kStreams] = {};
  const auto step = [&](int64_t i, auto left) {
    VK_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      const Vec words = Words<T>::along(weights[s] + i, left);
      VK_UNROLL
      for (int r = 0; r < Rows; ++r)
        sums[r][s] = Words<T>::multiply_add(words, load(x + r * x_stride + i / Words<T>::kPack), sums[r][s]);
    }
  };
  int64_t i = 0;
  for (; i + kLine <= n; i += kLine) {
    VK_UNROLL
    for (const T* row : weights) prefetch(row + i + kPrefetchBytes / sizeof(T), kCacheLine);
    VK_UNROLL
    for (int j = 0; j < kLine; j += kStep) step(i + j, Count<kStep>{});
  }
  for (; i < n; i += kStep) step(i, n - i);
  VK_UNROLL
  for (int r = 0; r < Rows; ++r) {
    VK_UNROLL
    for (int s = 0; s < kStreams; ++s) products[(r * kStreams + s) * kLanes] = sums[r][s];
  }
}

// Computes a vector of outputs of each stream, for every row. The streams are `apart` outputs apart.
template <class T>
void compute_outputs(const FewRowLinearParams& p, const float* x, int64_t x_stride, Vec* products,
                     int64_t first, int64_t apart) {
  const int64_t rows = p.x.shape[0], n = p.x.shape[1], outputs = p.weight.shape[0];
  for (int lane = 0; lane < kLanes; ++lane) {
    const T* weights[kStreams];
    for (int s = 0; s < kStreams; ++s)
      weights[s] = p.weight.at<T>(min(first + s * apart + lane, outputs - 1));
    for (int64_t r = 0; r < rows; r += kRows)
      with_count<kRows>(rows - r, [&](auto count) {
        multiply<T, count>(products + r * kStreams * kLanes + lane, x + r * x_stride, x_stride, weights, n);
      });
  }
  for (int64_t s = 0; s < kStreams && first < outputs; ++s, first += apart) {
    const Vec bias = p.bias.data ? load(p.bias.at<T>(first), outputs - first) : Vec{};
    for (int64_t r = 0; r < rows; ++r) {
      const Vec y = sum_each(products + (r * kStreams + s) * kLanes) + bias;
      store(p.out.at<T>(r, first), activate(y, p.activation), outputs - first);
    }
  }
}

}  // namespace

void few_row_linear(const FewRowLinearParams& p) {
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t rows = p.x.shape[0], n = p.x.shape[1], stride = round_up(words_in<T>(n), kLanes);
    const cpu::Buffer x(rows * stride), products(rows * kStreams * kLanes * kLanes, p.threads);
    for (int64_t r = 0; r < rows; ++r) pack_along(x.part() + r * stride, p.x.at<T>(r), n);
    const int64_t items = ceil_div(p.weight.shape[0], kStreams * kLanes);
    parallel_for(p.threads, items, grain_for(kStreams * kLanes * n),
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t item = begin; item < end; ++item)
                     compute_outputs<T>(p, x.part(), stride, reinterpret_cast<Vec*>(products.part(thread)),
                                        item * kLanes, items * kLanes);
                 });
  });
}

}  // namespace vk::VK_ISA
