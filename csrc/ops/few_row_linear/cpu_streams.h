// With few rows a linear layer is a GEMV, bound by reading its weight. This streams the weight once, as
// nn.Linear stores it, so nothing has to be packed.
#pragma once

#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/tile.h"
#include "ops/few_row_linear/params.h"

namespace vk::VK_ISA {

// The rows of x as Dot's words, whose sums start at zero and need no more work.
template <class Dot>
struct WordRows : Dot {
  template <class T>
  static VK_INLINE void pack(Vec* to, int64_t vectors, const T* row, int64_t n) {
    for (int64_t i = 0; i < vectors; ++i)
      to[i] = Dot::along(row + i * kLanes * Dot::kPack, n - i * kLanes * Dot::kPack);
  }
  static VK_INLINE Vec start(const Vec*) { return Vec{}; }
  static VK_INLINE Vec finish(Vec sums) { return sums; }
};

// Writes up to a vector of a row's outputs.
template <class T>
VK_INLINE void finish(const FewRowLinearParams& p, int64_t row, int64_t first, int64_t count, Vec sums) {
  const int64_t left = min(count, p.weight.shape[0] - first);
  if (p.levels) sums *= p.levels[row].step;
  const Vec scale = p.scale.data ? load(p.scale.at<float>(first), left) : splat(1.0f);
  Vec y = fma(sums, scale, p.bias.data ? load(p.bias.at<T>(first), left) : Vec{});
  if (p.residual.data) y += load(p.residual.at<T>(row, first), left);
  store(p.out.at<T>(row, first), activate<T>(y, p.activation), left);
}

// Packed x is [row][1 + vectors]: what `start` reads, and then the words. The output's type is T.
template <class Rows, class X, class W, class T>
class StreamedLinear {
 public:
  explicit StreamedLinear(const FewRowLinearParams& p)
      : p_(p),
        n_(p.x.shape[1]),
        vectors_(ceil_div(n_, kStep)),
        stride_(1 + vectors_),
        streams_(p.x.shape[0] <= kMemoryBoundRows ? kMostStreams : kFewestStreams),
        lanes_(even_lanes()),
        x_(p.x.shape[0] * stride_ * kLanes) {
    for (int64_t r = 0; r < p.x.shape[0]; ++r) Rows::pack(row(r) + 1, vectors_, p.x.at<X>(r), n_);
  }

  void run() const {
    const cpu::Buffer products(p_.x.shape[0] * streams_ * kLanes * kLanes, p_.threads);
    const int64_t items = ceil_div(p_.weight.shape[0], streams_ * lanes_);
    parallel_for(p_.threads, items, p_.weight.shape[0] * n_ < kLeastShared ? items : 1,
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t item = begin; item < end; ++item)
                     compute(reinterpret_cast<Vec*>(products.part(thread)), item * lanes_, items * lanes_);
                 });
  }

 private:
  static constexpr int kStep = kLanes * Rows::kPack;
  // A register tile. Its outputs come from far-apart parts of the weight, since a core reads several streams
  // from memory a quarter faster than one.
  static constexpr int kMostStreams = 4, kFewestStreams = kRegisters == 32 ? 4 : 3;
  // Beside the sums, the registers hold a word of each stream and one of a row, and any unfused product.
  static constexpr int kRows = (kRegisters - 1 - (kRegisters < 32 && Rows::kPack == 2)) / kFewestStreams - 1;
  static constexpr int kMemoryBoundRows = sizeof(W) == 4 ? 3 : 2;  // so few can afford a spill
  static constexpr int kLine = max(kStep, kCacheLine / sizeof(W)), kPrefetchBytes = 1536,
                       kLeastShared = 32768;

  VK_INLINE Vec* row(int64_t r) const { return reinterpret_cast<Vec*>(x_.part()) + r * stride_; }

  // A stream's outputs in one task. They are fewer than a vector where that evens out the threads' shares.
  int64_t even_lanes() const {
    const int64_t each = ceil_div(p_.weight.shape[0], streams_ * p_.threads);
    return ceil_div(each, ceil_div(each, kLanes));
  }

  // A task's outputs of each stream, for every row. The streams are `apart` outputs apart.
  void compute(Vec* products, int64_t first, int64_t apart) const {
    const int64_t rows = p_.x.shape[0], outputs = p_.weight.shape[0];
    const int64_t passes = ceil_div(rows, kRows), height = ceil_div(rows, passes);
    const int64_t share = n_ * sizeof(W) / passes, pace = ceil_div(kLine * sizeof(W), passes);
    const int64_t lead = kPrefetchBytes + share * (passes - 1);
    for (int lane = 0; lane < lanes_; ++lane) {
      const W* weights[kMostStreams];
      for (int s = 0; s < streams_; ++s)
        weights[s] = p_.weight.at<W>(min(first + s * apart + lane, outputs - 1));
      // The passes over these weights share the fetching of the next, so that the memory never idles.
      for (int64_t r = 0, ahead = lead; r < rows; r += height, ahead += share)
        with_count<kRows>(min(height, rows - r), [&](auto count) {
          Vec* const to = products + r * streams_ * kLanes + lane;
          if constexpr (int{decltype(count){}} <= kMemoryBoundRows) {
            if (streams_ == kMostStreams)
              return multiply<count, kMostStreams>(to, row(r), weights, ahead, pace);
          }
          multiply<count, kFewestStreams>(to, row(r), weights, ahead, pace);
        });
    }
    for (int64_t s = 0; s < streams_ && first < outputs; ++s, first += apart)
      for (int64_t r = 0; r < rows; ++r)
        finish<T>(p_, r, first, lanes_, sum_each(products + (r * streams_ + s) * kLanes));
  }

  // Unreduced dot products of some rows with a row of each stream, into products[row][stream][0].
  template <int Height, int Streams>
  __attribute__((noinline)) void multiply(Vec* products, const Vec* x,
                                          const W* const (&weights)[kMostStreams], int64_t ahead,
                                          int64_t pace) const {
    const int64_t n = n_, stride = stride_;
    Vec sums[Height][Streams];
    const auto each = [](auto body) {
      VK_UNROLL
      for (int i = 0; i < Streams * Height; ++i) body(i % Height, i / Height);
    };
    each([&](int r, int s) { sums[r][s] = Rows::start(x + r * stride); });
    const Vec* words = x + 1;
    const auto step = [&](int64_t i, auto left) {
      Vec w[Streams];
      VK_UNROLL
      for (int s = 0; s < Streams; ++s) w[s] = Rows::along(weights[s] + i, left);
      VK_UNROLL
      for (int r = 0; r < Height; ++r) {
        const Vec word = words[r * stride];
        VK_UNROLL
        for (int s = 0; s < Streams; ++s) sums[r][s] = Rows::multiply_add(w[s], word, sums[r][s]);
      }
      ++words;
    };
    int64_t i = 0;
    for (; i + kLine <= n; i += kLine, ahead += pace) {
      VK_UNROLL
      for (int s = 0; s < Streams; ++s) __builtin_prefetch(reinterpret_cast<const char*>(weights[s]) + ahead);
      VK_UNROLL
      for (int j = 0; j < kLine; j += kStep) step(i + j, Count<kStep>{});
    }
    for (; i < n; i += kStep) step(i, n - i);
    each([&](int r, int s) { products[(r * Streams + s) * kLanes] = Rows::finish(sums[r][s]); });
  }

  const FewRowLinearParams& p_;
  const int64_t n_, vectors_, stride_, streams_, lanes_;
  const cpu::Buffer x_;
};

}  // namespace vk::VK_ISA
