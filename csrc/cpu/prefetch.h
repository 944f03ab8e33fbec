// Fetching the next tile from memory, a little at a time, while the arithmetic of this one runs.
#pragma once

#include "cpu/simd.h"

namespace vk::VK_ISA {

constexpr int kCacheLine = 64;

VK_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += kCacheLine)
    __builtin_prefetch(static_cast<const char*>(from) + i, 0, 2);
}

// Walks a list of equally long rows as two streams, which a core reads from memory faster than one. Each is
// in address order, so the hardware prefetcher follows it too.
class Lookahead {
 public:
  // Plans to cover the rows, which must stay listed, in about `steps` calls of step().
  template <class T>
  VK_INLINE void aim(T* const* rows, int64_t count, int64_t elements, int64_t steps) {
    apart_ = count / kStreams;  // an odd last row is not fetched
    row_ = reinterpret_cast<const char* const*>(rows);
    end_ = row_ + apart_;
    offset_ = 0;
    bytes_ = elements * sizeof(T);
    owed_ = 0;
    rate_ = ceil_div(kWhole * apart_ * ceil_div(bytes_, kCacheLine), max(steps, 1));
  }

  VK_INLINE void step() {
    const char* const* row = row_;
    int64_t offset = offset_, owed = owed_ + rate_;
    for (; owed > 0 && row != end_; owed -= kWhole) {
      VK_UNROLL
      for (int s = 0; s < kStreams; ++s) prefetch(row[s * apart_] + offset, kCacheLine);
      offset += kCacheLine;
      if (offset >= bytes_) offset = 0, ++row;
    }
    row_ = row;
    offset_ = offset;
    owed_ = owed;
  }

 private:
  static constexpr int kStreams = 2, kWhole = 256;  // a line of each stream, in the units of owed_ and rate_

  const char *const *row_ = nullptr, *const *end_ = nullptr;
  int64_t apart_ = 0, offset_ = 0, bytes_ = 0, owed_ = 0, rate_ = 0;
};

}  // namespace vk::VK_ISA
