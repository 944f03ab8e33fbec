// A small convolution in float32. Its inputs need no widening, so a strip reads them where they lie, through
// a pointer for each pixel and tap.
#pragma once

#include "ops/convolve/tiles.h"

namespace vk::VK_ISA {

class IndirectConvolution {
 public:
  static bool suits(const ConvolveParams& p) {
    const int64_t taps = p.weight.shape[1] * p.weight.shape[2];
    return p.x.dtype == DType::float32 && (has_lines(p) || (taps <= kMostTaps && p.x.shape[3] >= 16));
  }

  explicit IndirectConvolution(const ConvolveParams& p)
      : p_(p),
        grid_{p.out.shape[0], p.out.shape[1], p.out.shape[2]},
        weight_(p.weight),
        line_(has_lines(p) ? p.weight.shape[2] : 1),
        inputs_(p.x.shape[3] * line_),
        taps_(p.weight.shape[1] * p.weight.shape[2] / line_),
        panel_size_((taps_ * inputs_ + kLanes) * kPanel),
        zeros_(inputs_) {
    memset(zeros_.part(), 0, inputs_ * sizeof(float));
    weight_.shape[2] /= line_, weight_.shape[3] = inputs_;
    for (int tap = 0; tap < taps_; ++tap)
      down_[tap] = tap / weight_.shape[2], across_[tap] = tap % weight_.shape[2];
  }

  // An item is a band of rows and a block of the weight, which stays in the second-level cache.
  void run() const {
    const int64_t panels = ceil_div(p_.out.shape[3], kPanel),
                  blocks = ceil_div(panels, max(1, kBlockFloats / panel_size_));
    const int64_t width = ceil_div(panels, blocks), bands = ceil_div(grid_.rows(), kBandRows);
    const cpu::Buffer weights(width * panel_size_, p_.threads), held(1, p_.threads);
    for (int thread = 0; thread < p_.threads; ++thread) *reinterpret_cast<int64_t*>(held.part(thread)) = -1;
    parallel_for(p_.threads, ceil_div(panels, width) * bands, 1, [&](int64_t begin, int64_t end, int thread) {
      int64_t& loaded = *reinterpret_cast<int64_t*>(held.part(thread));
      for (int64_t item = begin; item < end; ++item) {
        const int64_t first = item / bands * width, count = min(width, panels - first),
                      row = item % bands * kBandRows;
        for (int64_t i = 0; loaded != first && i < count; ++i)
          load_weights(weights.part(thread) + i * panel_size_, first + i);
        loaded = first;
        multiply_band(weights.part(thread), first, count, row, min(grid_.rows(), row + kBandRows));
      }
    });
  }

 private:
  static constexpr int kMostTaps = 9, kBandRows = 48, kBlockFloats = 56 << 10;
  static constexpr int kRun = 512;  // terms of one running sum, whose rounding grows with their number

  static constexpr int kLongestLine = 32;

  struct Strip {
    const float* rows[kMostTaps][kRows];
    float edges[kMostTaps][kRows][kLongestLine];  // copies of the lines that reach into the padding
  };

  // A stem has few channels, so a whole line of its kernel counts as one tap.
  static bool has_lines(const ConvolveParams& p) {
    const int64_t inputs = p.x.shape[3];
    return inputs < 16 && p.weight.shape[1] <= kMostTaps && p.weight.shape[2] * inputs <= kLongestLine &&
           p.x.strides[2] == inputs && p.weight.strides[2] == inputs;
  }

  // As [tap][channel][output in the panel], with up to a vector of channels written past the end.
  __attribute__((noinline)) void load_weights(float* to, int64_t panel) const {
    for (int64_t v = 0; v < kVectors; ++v)
      for (int64_t tap = 0; tap < taps_; ++tap)
        for (int64_t channel = 0; channel < inputs_; channel += kLanes) {
          Vec tile[kLanes];
          transpose_weights<float>(tile, weight_, panel * kPanel + v * kLanes, down_[tap], across_[tap],
                                   channel);
          float* rows = to + (tap * inputs_ + channel) * kPanel + v * kLanes;
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) store(rows + i * kPanel, tile[i]);
        }
  }

  VK_INLINE void aim(Strip& strip, int r, const Pixel& at) const {
    const int64_t top = at.y * p_.stride - p_.padding, left = at.x * p_.stride - p_.padding;
    for (int tap = 0; tap < taps_; ++tap) {
      const int64_t y = top + down_[tap], x = left + across_[tap];
      const bool in_rows = 0 <= y && y < p_.x.shape[1];
      strip.rows[tap][r] = in_rows && 0 <= x && x + line_ <= p_.x.shape[2] ? p_.x.at<float>(at.image, y, x)
                           : in_rows && line_ > 1 ? copy_edge(strip.edges[tap][r], at.image, y, x)
                                                  : zeros_.part();
    }
  }

  __attribute__((noinline)) const float* copy_edge(float* to, int64_t image, int64_t y, int64_t left) const {
    const int64_t channels = p_.x.shape[3];
    for (int64_t i = 0, x = left; i < inputs_; i += channels, ++x)
      memcpy(to + i, 0 <= x && x < p_.x.shape[2] ? p_.x.at<float>(image, y, x) : zeros_.part(),
             channels * sizeof(float));
    return to;
  }

  void multiply_band(const float* weights, int64_t first_panel, int64_t panels, int64_t row,
                     int64_t end) const {
    const int64_t taps_together = max(1, kRun / inputs_);
    Strip strip;
    for (Pixel next = grid_.at(row); row < end; row += kRows) {
      const int64_t count = min(kRows, end - row);
      Pixel pixels[kRows];
      for (int r = 0; r < kRows; ++r) {
        aim(strip, r, pixels[r] = r < count ? next : pixels[0]);
        grid_.advance(next);
      }
      for (int64_t panel = 0; panel < panels; ++panel) {
        alignas(kCacheLine) float sums[kRows * kPanel];
        const int64_t output = (first_panel + panel) * kPanel;
        for (int r = 0; r < count; ++r)
          prefetch(p_.out.at<float>(pixels[r].image, pixels[r].y, pixels[r].x, output),
                   kPanel * sizeof(float));
        for (int64_t tap = 0; tap < taps_; tap += taps_together)
          for (int64_t channel = 0; channel < inputs_; channel += kRun)
            multiply(sums, strip.rows + tap, min(taps_together, taps_ - tap), channel,
                     min(inputs_, channel + kRun),
                     weights + panel * panel_size_ + (tap * inputs_ + channel) * kPanel, tap + channel == 0);
        finish_panel<float>(p_, sums, kPanel, pixels, count, output);
      }
    }
  }

  static __attribute__((noinline)) void multiply(float* to, const float* const (*strip)[kRows], int64_t taps,
                                                 int64_t begin, int64_t end, const float* weights,
                                                 bool first) {
    Sums<kRows> sums;
    for (; taps; --taps, ++strip) {
      const float* rows[kRows];
      VK_UNROLL
      for (int r = 0; r < kRows; ++r) rows[r] = (*strip)[r] + end;
      _Pragma("GCC unroll 4") for (int64_t k = begin - end; k; ++k, weights += kPanel) {
        VK_UNROLL
        for (int i = 0; i < kPanel; i += kCacheLine / sizeof(float))
          __builtin_prefetch(weights + 8 * kPanel + i);
        sums.add(weights, [&](int r) { return rows[r][k]; });
      }
    }
    sums.flush(to, first);
  }

  const ConvolveParams& p_;
  const Grid grid_;
  Tensor weight_;
  const int64_t line_, inputs_, taps_, panel_size_;
  const cpu::Buffer zeros_;  // the padding
  int64_t down_[kMostTaps], across_[kMostTaps];
};

}  // namespace vk::VK_ISA
