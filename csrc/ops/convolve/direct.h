// Any convolution as one product: a row is the inputs under the kernel at a pixel, gathered when it is
// needed.
#pragma once

#include "ops/convolve/blocks.h"

namespace vk::VK_ISA {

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
      for (int r = 0; last && r < count; ++r) block.finish<T>(p_, sums + r * kBlockOutputs, pixels[r]);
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
      prefetch(p_.residual.at<T>(at.image, at.y >> p_.residual_shift, at.x >> p_.residual_shift, block.first_output), bytes);
  }

  const ConvolveParams& p_;
  const Grid grid_;
  const int64_t inputs_, depth_, slice_depth_;
};

}  // namespace vk::VK_ISA
