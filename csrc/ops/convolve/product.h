// Any convolution or linear layer as one implicit GEMM, whose rows are the pixels' windows.
//
// A block of the weight is transposed into the second-level cache, and strips of a few rows pass by it.
#pragma once

#include "cpu/parallel.h"
#include "ops/convolve/matrix_strips.h"
#include "ops/convolve/vector_strips.h"

namespace vk::VK_ISA {

// Of x's type X, the weight's W and the output's T.
template <class Dot, class X, class W, class T>
class Product {
 public:
  explicit Product(const ConvolveParams& p) : plan_(p, kPack, Strips::kDeepest, Strips::kVectors) {}

  void run() const {
    const int64_t rows = plan_.grid.rows(), panels = ceil_div(plan_.vectors, plan_.width),
                  threads = plan_.p.threads;
    const bool sliced = plan_.windows.slices() > 1, tall = rows > kTallest;
    int64_t most = max(1, cpu::cache_bytes() * 3 / 8 / (plan_.words * plan_.width * sizeof(Vec)));
    // Each band may transpose its block again, so a short GEMM is shared out by its outputs.
    if (!tall) most = ceil_div(panels, round_up(ceil_div(panels, most), threads));
    const int64_t across = ceil_div(panels, most), block = ceil_div(panels, across);
    int64_t down = ceil_div(rows, tall && !sliced ? kShortest : kTallest);
    while (down * across % threads && down * across < 8 * threads && rows > kShortest * down) ++down;
    // Many threads take shorter bands, each of which transposes its block again.
    if (down * across < threads) down = max(down, min(threads / across, rows / Strips::kRows / 2));
    // A last round of tasks for only a few of them would cost as much as a whole one.
    if (threads > 2 && down * across > threads && down * across < 4 * threads)
      down = max(1, down * across / threads * threads / across);
    const int64_t height = round_up(ceil_div(rows, down), Strips::kRows), bands = ceil_div(rows, height);
    const int64_t weights = block * plan_.panel_size(), sums = sliced ? height * block * plan_.width : 0;
    const cpu::Buffer memory((1 + weights + sums) * kLanes + kSpareRows * plan_.spare_stride(), threads);
    const auto held = [&](int thread) -> int64_t& {
      return *reinterpret_cast<int64_t*>(memory.part(thread));
    };
    for (int thread = 0; thread < threads; ++thread) held(thread) = -1;

    parallel_for(threads, bands * across, 1, [&](int64_t begin, int64_t end, int thread) {
      Vec* const own = reinterpret_cast<Vec*>(memory.part(thread)) + 1;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = i % bands * height, vector = i / bands * block * plan_.width;
        const Item item{row,
                        min(rows, row + height),
                        vector,
                        min(plan_.vectors, vector + block * plan_.width),
                        own,
                        own + weights,
                        reinterpret_cast<float*>(own + weights + sums)};
        for (int64_t s = 0; s < plan_.windows.slices(); ++s) {
          if (sliced || held(thread) != vector) load_weights(item, plan_.windows.slice(s));
          Strips::multiply(plan_, item, s);
        }
        held(thread) = vector;
      }
    });
  }

 private:
  using Strips = std::conditional_t<kOnMatrixUnit<Dot>, MatrixStrips<Dot, X, T>, VectorStrips<Dot, X, T>>;

  static constexpr int kPack = Dot::kPack, kSpareRows = max(kLanes, Strips::kRows);
  static constexpr int kShortest = 96, kTallest = 1152;  // rows of a band

  __attribute__((noinline)) void load_weights(const Item& item, const Slice& slice) const {
    const int64_t words = ceil_div(slice.count, kPack);
    Vec* panel = item.weights;
    for (int64_t first = item.first_vector; first < item.end_vector;
         first += plan_.width, panel += plan_.panel_size()) {
      const int64_t width = min(plan_.width, item.end_vector - first);
      for (int64_t v = 0; v < width; ++v) {
        if constexpr (kPack < 4) {
          if (plan_.windows.planar()) {
            load_planar(panel + v, width, (first + v) * kLanes, slice);
            continue;
          }
        }
        const W* rows[kLanes];
        for (int i = 0; i < kLanes; ++i)
          rows[i] = weight_row(item.spare + i * plan_.spare_stride(), (first + v) * kLanes + i, slice);
        const int64_t next = kLanes * plan_.p.weight.strides[0];
        [[maybe_unused]] Vec total{};
        for (int64_t k = 0; k < words; k += kLanes) {
          Vec tile[kLanes];
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            prefetch(rows[i] + k * kPack + next, kCacheLine);
            tile[i] = Dot::along(rows[i] + k * kPack, slice.count - k * kPack);
          }
          transpose(tile);
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            panel[(k + i) * width + v] = tile[i];
            if constexpr (kPack == 4) total = Dot::multiply_add((Vec)(Bits{} + 0x01010101), tile[i], total);
          }
        }
        if constexpr (kPack == 4) panel[round_up(words, Strips::kStep) * width + v] = total;
      }
    }
  }

  // A vector of outputs. The weights come by channel and then tap, and a panel has them the other way round.
  VK_INLINE void load_planar(Vec* column, int64_t width, int64_t output, const Slice& slice) const {
    const Tensor& w = plan_.p.weight;
    const int64_t taps = plan_.windows.taps(), words = slice.count / taps / kPack;
    const W* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = w.at<W>(min(output + i, w.shape[0] - 1)) + slice.first;
    for (int64_t k = 0, tap = 0, channel = 0; k < slice.count; k += kLanes) {
      Vec tile[kLanes];
      VK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        prefetch(rows[i] + k + kLanes * w.strides[0], kCacheLine);
        tile[i] = load(rows[i] + k);
      }
      transpose(tile);
      VK_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        Vec& word = column[(tap * words + channel / kPack) * width];
        word = kPack == 1 ? tile[i] : (Vec)(channel % 2 ? (Bits)word | (Bits)tile[i] : (Bits)tile[i] >> 16);
        if (++tap == taps) tap = 0, ++channel;
      }
    }
    // The matrix unit reads whole steps.
    for (int64_t k = taps * words; k % kLanes; ++k) column[k * width] = Vec{};
  }

  // Past the last output, it repeats.
  VK_INLINE const W* weight_row(float* spare, int64_t output, const Slice& slice) const {
    const Tensor& w = plan_.p.weight;
    const int64_t inputs = w.shape[3], across = w.shape[2];
    output = min(output, w.shape[0] - 1);
    const int64_t step = w.strides[3];
    if (step == 1 && (across == 1 || w.strides[2] == inputs) &&
        (w.shape[1] == 1 || w.strides[1] == across * inputs))
      return w.at<W>(output) + slice.first;
    W* const row = reinterpret_cast<W*>(spare);
    for (int64_t i = 0, at = slice.first, count; i < slice.count; i += count, at += count) {
      count = min(slice.count - i, inputs - at % inputs);
      const W* const from = w.at<W>(output, at / inputs / across, at / inputs % across, at % inputs);
      if (step == 1) memcpy(row + i, from, count * sizeof(W));
      for (int64_t j = 0; step != 1 && j < count; ++j) row[i + j] = from[j * step];
    }
    return row;
  }

  const Plan plan_;
};

}  // namespace vk::VK_ISA
