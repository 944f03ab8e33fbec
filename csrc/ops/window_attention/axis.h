// Where the windows lie along the height or the width of an image.
//
// Swin pads the image to whole windows, rolls it, and masks between the parts that wrapped round. That is a
// grid which starts before the image, and whose first and last windows are partial.
#pragma once

#include "core/tensor.h"

namespace vk {

template <class Int>
struct WindowSpan {
  Int first, skipped;  // the place of the first token in the image, and in the window
  Int real, padded;    // the number of tokens without the padding, and with it
};

template <class Int>
struct WindowAxis {
  VK_INLINE WindowAxis(int64_t side, int64_t size, int64_t shift)
      : side(side),
        size(size),
        lead(shift ? size - shift : 0),
        count(side ? ceil_div(side + lead, size) : 0),
        reach(min(round_up(side, size), count * size - lead)) {}

  VK_ANYWHERE WindowSpan<Int> operator[](Int index) const {
    const Int start = index * size - lead, first = index ? start : 0, end = start + size;
    return {first, first - start, (end < side ? end : side) - first, (end < reach ? end : reach) - first};
  }

  Int side, size, lead;
  Int count;  // of the windows that have a real token
  Int reach;  // where the last one's padding ends
};

// The number of a padded token at (y, x), counting row by row through a batch.
template <class Int>
VK_ANYWHERE int64_t padded_token(const WindowAxis<Int>& rows, const WindowAxis<Int>& columns, int64_t image,
                                 int64_t y, int64_t x) {
  const int64_t real = image * rows.side + min(y + 1, int64_t{rows.side});  // rows, up to this token
  return (image * rows.reach + y) * columns.reach + x - real * columns.side;
}

}  // namespace vk
