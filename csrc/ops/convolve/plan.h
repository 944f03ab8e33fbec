// How a GEMM's weight is cut into panels, and where the rows of its strips lie.
#pragma once

#include "ops/convolve/windows.h"

namespace vk::VK_ISA {

// A band of rows and a block of panels, with one thread's memory for it.
struct Item {
  int64_t first_row, end_row, first_vector, end_vector;
  Vec *weights, *sums;
  float* spare;  // rows, for a gathered strip or a vector of weights
};

// A panel is [word][vector of outputs]. One of bytes ends in a row of its sums.
struct Plan {
  Plan(const ConvolveParams& p, int pack, int deepest, int widest)
      : p(p),
        grid{p.out.shape[0], p.out.shape[1], p.out.shape[2]},
        windows(p, deepest * pack),
        words(round_up(ceil_div(windows.deepest(), pack), kLanes)),
        vectors(ceil_div(p.out.shape[3], kLanes)),
        width(ceil_div(vectors, ceil_div(vectors, widest))) {}

  int64_t panel_size() const { return (words + 1) * width; }
  int64_t spare_stride() const { return words + 3 * 16; }  // room to overrun, and rows in different sets

  // Of `count` rows from `first` on. The first one's fill the rest.
  template <int Rows>
  VK_INLINE void find_levels(Levels (&to)[Rows], int64_t first, int64_t count) const {
    const Levels* from = p.levels + first / p.rows_of_levels;
    int64_t left = p.rows_of_levels - first % p.rows_of_levels;
    VK_UNROLL
    for (int r = 0; r < Rows; ++r) {
      to[r] = r < count ? *from : to[0];
      if (--left == 0) ++from, left = p.rows_of_levels;
    }
  }

  // Takes the next pixels, and says whether all their windows lie inside x.
  template <class X, class T, int Rows>
  VK_INLINE bool locate(Pixel& next, int64_t count, Pixel* pixels, const X** corners,
                        Epilogue<T, Rows>& epilogue) const {
    const Pixel end{next.image, next.y, next.x + Rows - 1};
    corners[0] = windows.corner<X>(next);
    if (count == Rows && corners[0] && windows.corner<X>(end)) {  // nearly always: one line
      VK_UNROLL
      for (int r = 1; r < Rows; ++r) corners[r] = corners[r - 1] + p.stride * p.x.strides[2];
      epilogue.aim_line(0, next);
      grid.advance(next = end);
      return true;
    }
    bool inside = true;
    for (int r = 0; r < Rows; ++r, grid.advance(next)) {
      epilogue.aim(r, pixels[r] = r < count ? next : pixels[0]);
      inside &= (corners[r] = windows.corner<X>(pixels[r])) != nullptr;
    }
    return inside;
  }

  const ConvolveParams& p;
  const Grid grid;
  const Windows windows;
  const int64_t words, vectors, width;  // of a slice; of all outputs; of a panel
};

}  // namespace vk::VK_ISA
