// With few rows a linear layer is a GEMV, bound by reading its weight. This streams the weight once, as
// nn.Linear stores it, so nothing has to be packed.
#pragma once

#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/tile.h"
#include "ops/few_row_linear/params.h"

namespace vk::VK_ISA {

// The rows of x as Dot's words. Each is one part, whose sums start at zero and need no more work.
template <class Dot>
struct WordRows : Dot {
  static constexpr int kParts = 1;

  template <class T>
  static VK_INLINE void pack(Vec* to, int64_t vectors, const T* row, int64_t n) {
    for (int64_t i = 0; i < vectors; ++i)
      to[i] = Dot::along(row + i * kLanes * Dot::kPack, n - i * kLanes * Dot::kPack);
  }
  static VK_INLINE Vec start(const Vec*) { return Vec{}; }
  static VK_INLINE Vec join(const Vec* sums, const Vec*) { return sums[0]; }
};

// Writes a vector of a row's outputs.
template <class T>
VK_INLINE void finish(const FewRowLinearParams& p, int64_t row, int64_t first, Vec sums) {
  const int64_t left = p.weight.shape[0] - first;
  const Vec scale = p.scale.data ? load(p.scale.at<float>(first), left) : splat(1.0f);
  Vec y = fma(sums, scale, p.bias.data ? load(p.bias.at<T>(first), left) : Vec{});
  if (p.residual.data) y += load(p.residual.at<T>(row, first), left);
  store(p.out.at<T>(row, first), activate<T>(y, p.activation), left);
}

// Packed x is [row][2 + vectors][part]: what `start` and `join` read, and then the words.
template <class Rows, class T, class W>
class StreamedLinear {
 public:
  explicit StreamedLinear(const FewRowLinearParams& p)
      : p_(p),
        n_(p.x.shape[1]),
        vectors_(ceil_div(n_, kStep)),
        stride_((2 + vectors_) * kParts),
        x_(p.x.shape[0] * stride_ * kLanes) {
    for (int64_t r = 0; r < p.x.shape[0]; ++r) Rows::pack(row(r) + 2 * kParts, vectors_, p.x.at<T>(r), n_);
  }

  void run() const {
    const cpu::Buffer products(p_.x.shape[0] * kStreams * kLanes * kLanes, p_.threads);
    const int64_t items = ceil_div(p_.weight.shape[0], kStreams * kLanes);
    parallel_for(p_.threads, items, grain_for(kStreams * kLanes * n_),
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t item = begin; item < end; ++item)
                     compute(reinterpret_cast<Vec*>(products.part(thread)), item * kLanes, items * kLanes);
                 });
  }

 private:
  static constexpr int kParts = Rows::kParts, kStep = kLanes * Rows::kPack;
  // A register tile. Its outputs come from far-apart parts of the weight, since a core reads several streams
  // from memory a quarter faster than one.
  static constexpr int kStreams = 4, kRows = (kRegisters == 32 ? 6 : 3) / kParts;
  static constexpr int kLine = max(kStep, kCacheLine / sizeof(W)), kPrefetchBytes = 1536;

  VK_INLINE Vec* row(int64_t r) const { return reinterpret_cast<Vec*>(x_.part()) + r * stride_; }

  // A vector of outputs of each stream, for every row. The streams are `apart` outputs apart.
  void compute(Vec* products, int64_t first, int64_t apart) const {
    const int64_t rows = p_.x.shape[0], outputs = p_.weight.shape[0];
    const int64_t passes = ceil_div(rows, kRows), height = ceil_div(rows, passes);
    const int64_t share = n_ * sizeof(W) / passes, pace = ceil_div(kLine * sizeof(W), passes);
    const int64_t lead = kPrefetchBytes + share * (passes - 1);
    for (int lane = 0; lane < kLanes; ++lane) {
      const W* weights[kStreams];
      for (int s = 0; s < kStreams; ++s)
        weights[s] = p_.weight.at<W>(min(first + s * apart + lane, outputs - 1));
      // The passes over these weights share the fetching of the next, so that the memory never idles.
      for (int64_t r = 0, ahead = lead; r < rows; r += height, ahead += share)
        with_count<kRows>(min(height, rows - r), [&](auto count) {
          multiply<count>(products + r * kStreams * kLanes + lane, row(r), weights, ahead, pace);
        });
    }
    for (int64_t s = 0; s < kStreams && first < outputs; ++s, first += apart)
      for (int64_t r = 0; r < rows; ++r)
        finish<T>(p_, r, first, sum_each(products + (r * kStreams + s) * kLanes));
  }

  // Unreduced dot products of some rows with a row of each stream, into products[row][stream][0].
  template <int Height>
  __attribute__((noinline)) void multiply(Vec* products, const Vec* x, const W* const (&weights)[kStreams],
                                          int64_t ahead, int64_t pace) const {
    const int64_t n = n_, stride = stride_;
    Vec sums[Height][kStreams][kParts];
    const auto each = [](auto body) {
      VK_UNROLL
      for (int i = 0; i < kStreams * Height * kParts; ++i)
        body(i / kParts % Height, i / kParts / Height, i % kParts);
    };
    each([&](int r, int s, int part) { sums[r][s][part] = Rows::start(x + r * stride + part); });
    const Vec* words = x + 2 * kParts;
    const auto step = [&](int64_t i, auto left) {
      Vec w[kStreams];
      VK_UNROLL
      for (int s = 0; s < kStreams; ++s) w[s] = Rows::along(weights[s] + i, left);
      VK_UNROLL
      for (int j = 0; j < Height * kParts; ++j) {
        const Vec word = words[j / kParts * stride + j % kParts];
        VK_UNROLL
        for (int s = 0; s < kStreams; ++s)
          sums[j / kParts][s][j % kParts] = Rows::multiply_add(w[s], word, sums[j / kParts][s][j % kParts]);
      }
      words += kParts;
    };
    int64_t i = 0;
    for (; i + kLine <= n; i += kLine, ahead += pace) {
      VK_UNROLL
      for (const W* stream : weights) __builtin_prefetch(reinterpret_cast<const char*>(stream) + ahead);
      VK_UNROLL
      for (int j = 0; j < kLine; j += kStep) step(i + j, Count<kStep>{});
    }
    for (; i < n; i += kStep) step(i, n - i);
    each([&](int r, int s, int part) {
      if (!part) products[(r * kStreams + s) * kLanes] = Rows::join(sums[r][s], x + r * stride + kParts);
    });
  }

  const FewRowLinearParams& p_;
  const int64_t n_, vectors_, stride_;
  const cpu::Buffer x_;
};

}  // namespace vk::VK_ISA
