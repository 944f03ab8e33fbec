// A block for each run of rows, of each head of each window.
#pragma once

#include "cuda/divisor.h"
#include "cuda/softmax.h"
#include "ops/window_attention/axis.h"

namespace vk::cuda {

// Of the windows in a row of them.
struct Widths {
  Widths(const WindowAxis<int>& axis, bool padded)
      : first(padded ? axis[0].padded : axis[0].real),
        whole(axis.size),
        last(padded ? axis[axis.count - 1].padded : axis[axis.count - 1].real) {}

  VK_DEVICE Divisor of(int width) const {
    Divisor found = whole;
    if (width == first.value()) found = first;
    if (width == last.value()) found = last;
    return found;
  }

  Divisor first, whole, last;
};

struct WindowGrid {
  // A window has `extra` rows beside its tokens.
  WindowGrid(const Tensor& q, int64_t size, int64_t shift, int run_rows, int extra)
      : rows(checked(q.shape[1], size), size, shift),
        columns(checked(q.shape[2], size), size, shift),
        heads(q.shape[3]),
        runs(ceil_div(min(size, q.shape[1]) * min(size, q.shape[2]) + extra, run_rows)),
        across(columns.count),
        down(rows.count),
        widths(columns, false),
        blocks(q.shape[0] * down.value() * across.value() * runs.value() * q.shape[3]) {}

  static int64_t checked(int64_t side, int64_t size) {
    if (side > kMaxKeys - 2 * size) fail("the sides of an image must be below 2^31 - 2^14 on a GPU");
    return side;
  }

  WindowAxis<int> rows, columns;
  Divisor heads, runs, across, down;  // the axes of the grid, innermost first
  Widths widths;
  int64_t blocks;
};

// A block's window, whose tokens are numbered row by row.
struct WindowPlace {
  VK_DEVICE WindowPlace(const WindowGrid& grid, int block) : columns(grid.widths.whole), image(block) {
    head = grid.heads.take(image);
    run = grid.runs.take(image);
    number = image;
    across = grid.columns[grid.across.take(image)];
    down = grid.rows[grid.down.take(image)];
    columns = grid.widths.of(across.real);
    tokens = down.real * across.real;
  }

  VK_DEVICE char* find(const Tensor& x, int token) const {
    const int column = columns.take(token);
    return row_at(x, image, down.first + token, across.first + column, head);
  }

  VK_DEVICE int padding() const { return down.padded * across.padded - tokens; }

  Divisor columns;
  WindowSpan<int> down, across;
  int image, head, run, number, tokens;
};

struct WindowBias {
  WindowBias(const Tensor& bias, const WindowGrid& grid, bool padded)
      : matrices(bias), key_widths(grid.columns, padded), padded(padded) {}

  Tensor matrices;
  Widths key_widths;
  bool padded;
};

// Under a bias, each padded token is a key in its own place.
struct BiasedPlace : WindowPlace {
  VK_DEVICE BiasedPlace(const WindowGrid& grid, const WindowBias& bias, int block)
      : WindowPlace(grid, block),
        key_columns(bias.key_widths.of(bias.padded ? across.padded : across.real)),
        keys(tokens + (bias.padded ? padding() : 0)),
        size(grid.rows.size),
        matrix(bias.matrices.at<float>(head)),
        stride(bias.matrices.strides[1]) {}

  // Its row of x, or else pad(y, x).
  template <class Pad>
  VK_DEVICE char* find_key(const Tensor& x, int key, Pad pad) const {
    const int column = key_columns.take(key), y = down.first + key, at = across.first + column;
    return key < down.real && column < across.real ? row_at(x, image, y, at, head) : pad(y, at);
  }

  VK_DEVICE char* find_key(const Tensor& x, int key, const Tensor& pad) const {
    return find_key(x, key, [&](int, int) { return row_at(pad, head); });
  }

  // In a whole window, of a token or key that comes `width` to a row.
  VK_DEVICE int place(int i, Divisor width) const {
    return down.skipped * size + across.skipped + i + width.quotient(i) * (size - width.value());
  }

  VK_DEVICE float pair_bias(int token, int key) const {
    return load(matrix + place(token, columns) * stride + place(key, key_columns)) * kLog2E;
  }

  static constexpr bool kBiased = true;
  Divisor key_columns;
  int keys, size;
  const float* matrix;
  int64_t stride;
};

}  // namespace vk::cuda
