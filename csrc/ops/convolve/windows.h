// A convolution's summed axis, cut into slices, and where a pixel's window on x lies along it.
#pragma once

#include "cpu/tile.h"
#include "ops/convolve/epilogue.h"

namespace vk::VK_ISA {

// Places on the summed axis that are contiguous in x.
struct Run {
  int64_t offset, count;  // from the window's corner, in elements
  int64_t y, x, channel;  // its first tap
};

struct Slice {
  int64_t first, count;
  const Run *runs, *end;
};

class Windows {
 public:
  Windows(const ConvolveParams& p, int64_t deepest)
      : p_(p),
        inputs_(p.x.shape[3]),
        depth_(p.weight.shape[1] * p.weight.shape[2] * inputs_),
        taps_(depth_ / inputs_),
        planar_(is_planar(p.weight) && inputs_ % kLanes == 0 && taps_ * kGroup <= deepest),
        step_(planar_ ? even_step(depth_, deepest / (taps_ * kGroup) * taps_ * kGroup, taps_ * kGroup)
                      : even_step(depth_, deepest, kCacheLine)),
        runs_((taps_ + 1) * slices() * sizeof(Run) / sizeof(float)),
        slices_(slices() * sizeof(Slice) / sizeof(float)) {
    const int64_t across = p.weight.shape[2], line = across * inputs_;
    Run* run = reinterpret_cast<Run*>(runs_.part());
    for (int64_t s = 0, at = 0; s < slices(); ++s) {
      const int64_t first = at, end = min(depth_, at + step_), channels = (end - first) / taps_;
      const Run* const runs = run;
      for (; at < end; at += run++->count) {
        const int64_t tap = planar_ ? run - runs : at / inputs_, y = tap / across, x = tap % across;
        const int64_t channel = planar_ ? first / taps_ : at % inputs_;
        const int64_t left = planar_                     ? channels
                             : p.x.strides[2] == inputs_ ? line - at % line
                                                         : inputs_ - channel;
        *run = {y * p.x.strides[1] + x * p.x.strides[2] + channel, min(left, end - at), y, x, channel};
      }
      reinterpret_cast<Slice*>(slices_.part())[s] = {first, end - first, runs, run};
    }
  }

  // Then a slice is all the taps of some channels, which is one piece of each output's weights.
  bool planar() const { return planar_; }
  int64_t taps() const { return taps_; }
  int64_t slices() const { return ceil_div(depth_, step_); }
  int64_t deepest() const { return min(step_, depth_); }
  const Slice& slice(int64_t index) const { return reinterpret_cast<const Slice*>(slices_.part())[index]; }

  // Null if the window reaches into the padding.
  template <class X>
  VK_INLINE const X* corner(const Pixel& at) const {
    const int64_t top = at.y * p_.stride - p_.padding, left = at.x * p_.stride - p_.padding;
    const bool inside = top >= 0 && left >= 0 && top + p_.weight.shape[1] <= p_.x.shape[1] &&
                        left + p_.weight.shape[2] <= p_.x.shape[2];
    return inside ? p_.x.at<X>(at.image, top, left) : nullptr;
  }

  // Copies a slice of a window as elements of Dot's words, with a word of zeros after it, whose place it
  // returns. It may overrun by a vector. `from` is the window's corner, and only without one is `at` read.
  template <class Dot, class X>
  VK_INLINE void* gather(float* words, const Slice& slice, const Pixel& at, const X* from,
                         int64_t ahead) const {
    char* to = reinterpret_cast<char*>(words);
    if (from) {
      for (const Run* run = slice.runs; run < slice.end; ++run) {
        prefetch(from + run->offset + ahead, run->count * sizeof(X));
        to = copy<Dot>(to, from + run->offset, run->count);
      }
    } else {
      to = gather_edge<Dot, X>(to, slice, at);
    }
    return memset(to, 0, sizeof(float));
  }

 private:
  static constexpr int kGroup = 32;  // channels that fill a line in any dtype

  static int64_t even_step(int64_t total, int64_t most, int64_t multiple) {
    return round_up(ceil_div(total, ceil_div(total, most)), multiple);
  }

  template <class Dot, class X>
  static VK_INLINE char* copy(char* to, const X* from, int64_t count) {
    constexpr int kBytes = sizeof(float) / Dot::kPack;
    for (int64_t i = 0; i < count; i += kLanes * Dot::kPack)
      store(reinterpret_cast<float*>(to + i * kBytes), Dot::along(from + i, count - i));
    return to + count * kBytes;
  }

  template <class Dot, class X>
  __attribute__((noinline)) char* gather_edge(char* to, const Slice& slice, const Pixel& at) const {
    const int64_t top = at.y * p_.stride - p_.padding, left = at.x * p_.stride - p_.padding;
    for (const Run* run = slice.runs; run < slice.end; ++run) {
      const int64_t y = top + run->y;
      for (int64_t x = left + run->x, channel = run->channel, rest = run->count; rest; ++x, channel = 0) {
        const int64_t count = min(rest, inputs_ - channel), bytes = count * sizeof(float) / Dot::kPack;
        if (0 <= y && y < p_.x.shape[1] && 0 <= x && x < p_.x.shape[2]) {
          copy<Dot>(to, p_.x.at<X>(at.image, y, x, channel), count);
        } else {
          memset(to, 0, bytes);
        }
        to += bytes, rest -= count;
      }
    }
    return to;
  }

  const ConvolveParams& p_;
  const int64_t inputs_, depth_, taps_;
  const bool planar_;
  const int64_t step_;
  const cpu::Buffer runs_, slices_;
};

}  // namespace vk::VK_ISA
