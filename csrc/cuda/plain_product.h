// Tiled GEMMs in float32 without tensor cores, for any dtype, width and alignment.
//
// A block is 16 x 16 threads. Each holds R x C results, at rows plain_row() + 16 r and columns
// plain_column() + 16 c.
#pragma once

#include "cuda/reduce.h"

namespace vk::cuda {

constexpr int kPlainThreads = 256;

VK_DEVICE int plain_row() { return thread_index() / 16; }
VK_DEVICE int plain_column() { return thread_index() % 16; }

// Where a value lies. A null row holds zeros.
struct Element {
  const void* row;
  int index;
};

// An operand in shared memory, with the sum along its rows. The padding spreads them over the banks.
template <int kRows, int kDepth>
struct Panel {
  float values[kRows][kDepth + 4];

  // The block stores find(row, k) everywhere. Neighbouring threads take neighbouring k, or else rows.
  template <bool kAlongRows = true, class Find>
  VK_DEVICE void fill(DType dtype, Find find) {
    constexpr int kInner = kAlongRows ? kDepth : kRows, kStep = kPlainThreads / kInner;
    constexpr int kCount = kRows * kDepth / kPlainThreads;
    const int inner = thread_index() % kInner, outer = thread_index() / kInner;
    uint32_t found[kCount];  // all loads are in flight before the first is widened
    const auto load_all = [&](auto word) {
      VK_UNROLLED (int i = 0; i < kCount; ++i) {
        const Element at = kAlongRows ? find(outer + i * kStep, inner) : find(inner, outer + i * kStep);
        found[i] = at.row ? load(static_cast<const decltype(word)*>(at.row) + at.index) : 0;
      }
    };
    dtype == DType::float32 ? load_all(uint32_t{}) : load_all(uint16_t{});
    VK_UNROLLED (int i = 0; i < kCount; ++i) {
      store(kAlongRows ? &values[outer + i * kStep][inner] : &values[inner][outer + i * kStep],
            widen(found[i], dtype));
    }
  }
};

// sums += a bᵀ. Each panel's matmul is summed on its own first, which keeps the rounding of long sums small.
template <int R, int C, int kDepth>
VK_DEVICE void add_panel_products(float (&sums)[R][C], const Panel<16 * R, kDepth>& a,
                                  const Panel<16 * C, kDepth>& b) {
  float part[R][C] = {};
#pragma unroll 2
  for (int k = 0; k < kDepth; k += 4) {
    Pack<float, 4> right[C];
    VK_UNROLLED (int c = 0; c < C; ++c) right[c] = load_pack<4>(&b.values[plain_column() + 16 * c][k]);
    VK_UNROLLED (int r = 0; r < R; ++r) {
      const Pack<float, 4> left = load_pack<4>(&a.values[plain_row() + 16 * r][k]);
      VK_UNROLLED (int i = 0; i < 4 * C; ++i)
        part[r][i % C] = fmaf(left[i / C], right[i % C][i / C], part[r][i % C]);
    }
  }
  VK_UNROLLED (int i = 0; i < R * C; ++i) sums[i / C][i % C] += part[i / C][i % C];
}

// Both operands of a GEMM whose sum is taken 32 terms at a time.
template <int R, int C>
struct Panels {
  Panel<16 * R, 32> a;
  Panel<16 * C, 32> b;

  // sums[row][column] += left(row, k) right(column, k) for k < depth. It starts with a barrier.
  template <bool kAlongRows = true, class Left, class Right>
  VK_DEVICE void add(float (&sums)[R][C], int depth, DType left_dtype, Left left, DType right_dtype,
                     Right right) {
#pragma unroll 1
    for (int first = 0; first < depth; first += 32) {
      sync_block();
      a.template fill<kAlongRows>(
          left_dtype, [&](int row, int k) { return first + k < depth ? left(row, first + k) : Element{}; });
      b.template fill<kAlongRows>(
          right_dtype, [&](int row, int k) { return first + k < depth ? right(row, first + k) : Element{}; });
      sync_block();
      add_panel_products(sums, a, b);
    }
  }
};

// Calls body(row, column, value) for each of this thread's results.
template <int R, int C, class Body>
VK_DEVICE void for_each_result(float (&sums)[R][C], Body body) {
  VK_UNROLLED (int i = 0; i < R * C; ++i) {
    body(plain_row() + 16 * (i / C), plain_column() + 16 * (i % C), sums[i / C][i % C]);
  }
}

// Finds elements in the rows that a table in shared memory points to.
struct Listed {
  const void* const* table;

  VK_DEVICE Element operator()(int row, int i) const { return {load(table + row), i}; }
};

}  // namespace vk::cuda
