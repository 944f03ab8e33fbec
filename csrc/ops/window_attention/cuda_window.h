// A block for each run of rows, of each head of each window.
#pragma once

#include "cuda/divisor.h"
#include "cuda/softmax.h"

namespace vk::cuda {

struct WindowGrid {
  // A window has `extra` rows beside its tokens.
  WindowGrid(const Tensor& q, int64_t size, int run_rows, int extra)
      : window(size),
        height(q.shape[1]),
        width(q.shape[2]),
        heads(q.shape[3]),
        runs(ceil_div(min(size, q.shape[1]) * min(size, q.shape[2]) + extra, run_rows)),
        across(ceil_div(q.shape[2], size)),
        down(ceil_div(q.shape[1], size)),
        columns(size),
        last_columns(q.shape[2] % size),
        blocks(q.shape[0] * down.value() * across.value() * runs.value() * q.shape[3]) {
    if (max(q.shape[1], q.shape[2]) > kMaxKeys - size)
      fail("the sides of an image must be below 2^31 - 2^13 on a GPU");
  }

  int window, height, width;
  Divisor heads, runs, across, down;  // the axes of the grid, innermost first
  Divisor columns, last_columns;      // of a whole window, and of one at the right edge
  int64_t blocks;
};

// This block's window, whose tokens are numbered row by row.
struct WindowPlace {
  VK_DEVICE explicit WindowPlace(const WindowGrid& grid) : columns(grid.columns) {
    image = block_index();
    head = grid.heads.take(image);
    run = grid.runs.take(image);
    number = image;
    left = grid.across.take(image) * grid.window;
    top = grid.down.take(image) * grid.window;
    if (grid.width - left < grid.window) columns = grid.last_columns;
    tokens = columns.value() * min(grid.window, grid.height - top);
  }

  VK_DEVICE char* find(const Tensor& x, int token) const {
    const int column = columns.take(token);
    return row_at(x, image, top + token, left + column, head);
  }

  Divisor columns;
  int image, top, left, head, run, number, tokens;
};

}  // namespace vk::cuda
