#pragma once

#include "cpu/simd.h"
#include "ops/window_attention/axis.h"

namespace vk::VK_ISA {

struct WindowGrid {
  template <class Params>
  explicit WindowGrid(const Params& p)
      : rows(p.q.shape[1], p.window, p.shift),
        columns(p.q.shape[2], p.window, p.shift),
        windows(p.q.shape[0] * rows.count * columns.count),
        heads(p.q.shape[3]),
        padded(p.pad_key.data),
        biased(p.bias.data) {}

  WindowAxis<int64_t> rows, columns;
  int64_t windows, heads;
  bool padded, biased;
};

// One head of one window. Its tokens are numbered row by row.
//
// Without a bias the padding's tokens are all alike, so one last key stands for them, with their number in
// its weight. With a bias, each is a key in its own place.
struct Window {
  WindowSpan<int64_t> down, across;
  int64_t size, image, head, tokens, padding, keys, key_width;

  // Heads are innermost, as they share cache lines and memory pages.
  Window(const WindowGrid& grid, int64_t index) : size(grid.rows.size) {
    head = index % grid.heads, index /= grid.heads;
    across = grid.columns[index % grid.columns.count], index /= grid.columns.count;
    down = grid.rows[index % grid.rows.count];
    image = index / grid.rows.count;
    tokens = down.real * across.real;
    padding = grid.padded ? down.padded * across.padded - tokens : 0;
    keys = tokens + (grid.biased ? padding : padding > 0);
    key_width = grid.biased && padding ? across.padded : across.real;
  }

  // Lists the rows of x for some tokens.
  template <class T>
  T** list(T** rows, const Tensor& x, int64_t first, int64_t count) const {
    T* const corner = x.at<T>(image, down.first, across.first, head);
    const int64_t below = x.strides[1], beside = x.strides[2];
    walk(across.real, first, count,
         [=](int64_t i, int64_t row, int64_t column) { rows[i] = corner + row * below + column * beside; });
    return rows + count;
  }

  // The same for keys, where pad(y, x) gives the row for a place outside the image.
  template <class T, class Pad>
  void list_keys(T** rows, const Tensor& x, int64_t first, int64_t count, Pad pad) const {
    if (!padding && first + count <= tokens) return void(list(rows, x, first, count));
    walk(key_width, first, count, [&](int64_t i, int64_t row, int64_t column) {
      const int64_t y = down.first + row, at = across.first + column;
      rows[i] = row < down.real && column < across.real ? x.at<T>(image, y, at, head) : pad(y, at);
    });
  }

  template <class T>
  void list_keys(T** rows, const Tensor& x, int64_t first, int64_t count, const Tensor& pad) const {
    list_keys(rows, x, first, count, [&](int64_t, int64_t) { return pad.at<T>(head); });
  }

  // Lists the places in a whole window of some tokens or keys, which come `width` to a row.
  void list_places(int* places, int64_t width, int64_t first, int64_t count) const {
    const int64_t side = size, corner = down.skipped * side + across.skipped;
    walk(width, first, count,
         [=](int64_t i, int64_t row, int64_t column) { places[i] = corner + row * side + column; });
  }

 private:
  template <class Visit>
  static VK_INLINE void walk(int64_t width, int64_t first, int64_t count, Visit visit) {
    for (int64_t i = 0, row = first / width, column = first % width; i < count; ++row, column = 0)
      for (const int64_t end = min(count, i + width - column); i < end; ++i, ++column) visit(i, row, column);
  }
};

}  // namespace vk::VK_ISA
