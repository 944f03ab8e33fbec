// Any convolution as one product: a row is the inputs under the kernel at a pixel, gathered when it is
// needed. A block of the weight is transposed into the second-level cache, and strips of a few rows of inputs
// pass through the first.
#pragma once

#include "cpu/tile.h"
#include "ops/convolve/tiles.h"

namespace vk::VK_ISA {

constexpr int kBlockDepth = 512, kBlockOutputs = 128;
constexpr int kStripStride = kBlockDepth + 2 * 16;  // room to overrun by a vector, and no two rows in one set

// Some rows and outputs of a product, and one thread's memory for them.
struct Block {
  int64_t first_row, end_row, first_output, outputs;
  float *weights, *strip, *sums;

  VK_INLINE int64_t panels() const { return ceil_div(outputs, kPanel); }

  // Lays the weights out as [panel][depth][output in the panel]. fill(to, output) writes one output's.
  template <class Fill>
  __attribute__((noinline)) void load_weights(int64_t depth, Fill fill) const {
    for (int64_t o = 0; o < round_up(outputs, kPanel); o += kLanes) {
      for (int i = 0; i < kLanes; ++i) fill(strip + i * kStripStride, first_output + min(o + i, outputs - 1));
      float* panel = weights + o / kPanel * depth * kPanel + o % kPanel;
      for (int64_t k = 0; k < depth; k += kLanes) {
        Vec tile[kLanes];
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) tile[i] = load(strip + i * kStripStride + k);
        transpose(tile);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i)
          if (k + i < depth) store(panel + (k + i) * kPanel, tile[i]);
      }
    }
  }

  // Adds the product of the strip and a panel to kRows rows of sums, or with `first` starts them.
  __attribute__((noinline)) void multiply(float* rows, int64_t panel, int64_t depth, bool first) const {
    tile_product<float, kVectors, kRows>(strip, kStripStride, 1, weights + panel * depth * kPanel, kPanel,
                                         depth, [=](int r, int v, Vec sum) {
                                           float* to = rows + r * kBlockOutputs + panel * kPanel + v * kLanes;
                                           store(to, first ? sum : sum + load(to));
                                         });
  }
};

// Calls body(block) over a product. A block has up to most_rows rows, and sums for kRows rows plus
// sums_per_row for each of its own.
template <class Body>
void for_blocks(const ConvolveParams& p, int64_t rows, int64_t most_rows, int64_t sums_per_row, Body body) {
  const int64_t outputs = p.out.shape[3], across = ceil_div(outputs, kBlockOutputs);
  // Blocks are as tall as they can be, since each transposes the weight again, yet share out evenly.
  int64_t down = ceil_div(rows, most_rows);
  while (down * across % p.threads && down * across < 8 * p.threads && rows > 96 * down) ++down;
  const int64_t height = round_up(ceil_div(rows, down), kRows);
  const cpu::Buffer weights(kBlockDepth * kBlockOutputs, p.threads),
      strips(max(kRows, kLanes) * kStripStride, p.threads);
  const cpu::Buffer sums((kRows + sums_per_row * height) * kBlockOutputs, p.threads);
  parallel_for(p.threads, ceil_div(rows, height) * across, 1, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t item = begin; item < end; ++item) {
      const int64_t row = item / across * height, output = item % across * kBlockOutputs;
      body(Block{row, min(rows, row + height), output, min(kBlockOutputs, outputs - output),
                 weights.part(thread), strips.part(thread), sums.part(thread)});
    }
  });
}

template <class T>
class DirectConvolution {
 public:
  explicit DirectConvolution(const ConvolveParams& p)
      : p_(p),
        grid_{p.out.shape[0], p.out.shape[1], p.out.shape[2]},
        inputs_(p.x.shape[3]),
        depth_(p.weight.shape[1] * p.weight.shape[2] * inputs_),
        slice_depth_(round_up(ceil_div(depth_, ceil_div(depth_, kBlockDepth)), 16)) {}

  void run() const {
    for_blocks(p_, grid_.rows(), kBlockRows, depth_ > slice_depth_, [&](const Block& block) {
      Slice slice;
      for (int64_t first = 0; first < depth_; first += slice_depth_) {
        plan(slice, first);
        block.load_weights(slice.depth,
                           [&](float* to, int64_t output) { gather_weights(to, slice, output); });
        multiply_slice(block, slice, first == 0, first + slice_depth_ >= depth_);
      }
    });
  }

 private:
  static constexpr int kBlockRows = 1152;
  static constexpr int kMostRuns = 8;  // of a row, that are worth prefetching

  // Places on the summed axis that are contiguous in memory.
  struct Run {
    int64_t at, count;              // where in the slice
    int64_t y, x, channel, last_x;  // from which tap and channel, to which tap
  };

  // Up to kBlockDepth places on the summed axis.
  struct Slice {
    int64_t depth, run_count;
    Run runs[kBlockDepth];
  };

  void plan(Slice& slice, int64_t first) const {
    slice.depth = min(slice_depth_, depth_ - first);
    slice.run_count = 0;
    const int64_t line = p_.weight.shape[2] * inputs_;
    const bool dense = p_.x.strides[2] == inputs_ && p_.weight.strides[2] == inputs_;
    for (int64_t at = 0; at < slice.depth;) {
      const int64_t y = (first + at) / line, column = (first + at) % line, channel = column % inputs_;
      const int64_t count = min(dense ? line - column : inputs_ - channel, slice.depth - at);
      slice.runs[slice.run_count++] = {
          at, count, y, column / inputs_, channel, (column + count - 1) / inputs_};
      at += count;
    }
  }

  VK_INLINE void gather_weights(float* to, const Slice& slice, int64_t output) const {
    for (int64_t n = 0; n < slice.run_count; ++n) {
      const Run& run = slice.runs[n];
      const T* from = p_.weight.at<T>(output, run.y, run.x, run.channel);
      if (n < kMostRuns) prefetch(from + kLanes * p_.weight.strides[0], run.count * sizeof(T));
      load_row(to + run.at, from, run.count);
    }
  }

  void multiply_slice(const Block& block, const Slice& slice, bool first, bool last) const {
    const int64_t panels = block.panels();
    Pixel next = grid_.at(block.first_row);
    for (int64_t row = block.first_row; row < block.end_row; row += kRows) {
      const int64_t count = min(kRows, block.end_row - row);
      Pixel pixels[kRows];
      for (int r = 0; r < count; ++r, grid_.advance(next))
        gather(block.strip + r * kStripStride, slice, pixels[r] = next);
      float* sums = block.sums + (first && last ? 0 : (row - block.first_row) * kBlockOutputs);
      // This strip's outputs and the next one's inputs are fetched a row at a time, between the panels.
      Pixel ahead = next;
      for (int64_t panel = 0, r = 0; panel < panels; ++panel) {
        for (; r * panels < (panel + 1) * count; ++r, grid_.advance(ahead)) {
          if (row + kRows + r < block.end_row) prefetch_inputs(slice, ahead);
          if (last) prefetch_outputs(block, pixels[r]);
        }
        block.multiply(sums, panel, slice.depth, first);
      }
      for (int64_t o = 0; last && o < block.outputs; o += kPanel)
        finish_panel<T>(p_, sums + o, kBlockOutputs, pixels, count, block.first_output + o);
    }
  }

  // Null if any of the run is padding.
  VK_INLINE const T* input(const Run& run, const Pixel& pixel) const {
    const int64_t y = pixel.y * p_.stride - p_.padding + run.y, left = pixel.x * p_.stride - p_.padding;
    if (y < 0 || y >= p_.x.shape[1] || left + run.x < 0 || left + run.last_x >= p_.x.shape[2]) return nullptr;
    return p_.x.at<T>(pixel.image, y, left + run.x, run.channel);
  }

  VK_INLINE void gather(float* to, const Slice& slice, const Pixel& pixel) const {
    for (int64_t n = 0; n < slice.run_count; ++n) {
      const Run& run = slice.runs[n];
      if (const T* from = input(run, pixel)) {
        load_row(to + run.at, from, run.count);
      } else {
        gather_edge(to, run, pixel);
      }
    }
  }

  __attribute__((noinline)) void gather_edge(float* to, const Run& run, const Pixel& pixel) const {
    const int64_t end = run.at + run.count;
    for (Run tap = run; tap.at < end; tap.at += tap.count, tap.channel = 0, ++tap.x) {
      tap.count = min(inputs_ - tap.channel, end - tap.at), tap.last_x = tap.x;
      if (const T* from = input(tap, pixel)) {
        load_row(to + tap.at, from, tap.count);
      } else {
        memset(to + tap.at, 0, tap.count * sizeof(float));
      }
    }
  }

  VK_INLINE void prefetch_inputs(const Slice& slice, const Pixel& pixel) const {
    for (int64_t n = 0; n < min(slice.run_count, kMostRuns); ++n)
      if (const T* from = input(slice.runs[n], pixel)) prefetch(from, slice.runs[n].count * sizeof(T));
  }

  VK_INLINE void prefetch_outputs(const Block& block, const Pixel& at) const {
    const int64_t bytes = block.outputs * sizeof(T);
    prefetch(p_.out.at<T>(at.image, at.y, at.x, block.first_output), bytes);
    if (p_.residual.data && p_.residual.data != p_.out.data)
      prefetch(p_.residual.at<T>(at.image, at.y >> p_.residual_shift, at.x >> p_.residual_shift,
                                 block.first_output),
               bytes);
  }

  const ConvolveParams& p_;
  const Grid grid_;
  const int64_t inputs_, depth_, slice_depth_;
};

}  // namespace vk::VK_ISA
