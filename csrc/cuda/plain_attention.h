// Attention without tensor cores, for any dtype and heads of up to 256.
#pragma once

#include "cuda/plain_product.h"
#include "cuda/softmax.h"

namespace vk::cuda {

template <int R>
struct PlainCore {
  static constexpr int kThreads = kPlainThreads, kRows = 16 * R, kBlocks = 1;
  static constexpr int kKeys = 64, kSlice = 32, kSlices = 256 / kSlice;

  struct Shared {
    const void *queries[kRows], *keys[kKeys], *values[kKeys];
    Panels<R, kKeys / 16> operands;
    Panel<kRows, kKeys> weights;
    Panel<kSlice, kKeys> slice;  // of the values, transposed
  };

  static constexpr int kSharedBytes = sizeof(Shared);

  template <class Problem>
  VK_DEVICE static void attend(const Problem& problem, const Heads& heads) {
    Shared& shared = *shared_memory<Shared>();
    const int thread = thread_index();
    if (thread < kRows)
      store(shared.queries + thread, thread < problem.rows ? problem.query(thread) : nullptr);
    float out[kSlices][R][kSlice / 16] = {};
    Softmax rows[R];

    for (int first = problem.begin; first < problem.end; first = problem.next(first + kKeys, kKeys)) {
      if (thread < kKeys) {
        const bool real = first + thread < problem.end;
        store(shared.keys + thread, real ? problem.key(first + thread) : nullptr);
        store(shared.values + thread, real ? problem.value(first + thread) : nullptr);
      }
      float logits[R][kKeys / 16] = {};
      shared.operands.add(logits, heads.key_dim, heads.dtype, Listed{shared.queries}, heads.dtype,
                          Listed{shared.keys});

      const bool masked = !problem.sees_all(first, kKeys);
      VK_UNROLLED (int r = 0; r < R; ++r) {
        const int row = plain_row() + 16 * r;
        const uint64_t asked = uint64_t{0x0001000100010001} << plain_column();
        const uint64_t seen = masked ? problem.visible(min(row, problem.rows - 1), first, asked) : asked;
        float peak = kLowest;
        VK_UNROLLED (int c = 0; c < kKeys / 16; ++c) {
          logits[r][c] = seen >> (plain_column() + 16 * c) & 1 ? logits[r][c] * heads.scale : -kInfinity;
          if constexpr (Biased<Problem>::value) {
            const float bias = problem.bias(row, first + plain_column() + 16 * c);
            if (seen >> (plain_column() + 16 * c) & 1) logits[r][c] += bias;
          }
          peak = fmaxf(peak, logits[r][c]);
        }
        const float factor = rows[r].raise(warp_reduce<Max>(peak, 16));
        VK_UNROLLED (int i = 0; i < 2 * kSlices; ++i) out[i / 2][r][i % 2] *= factor;
        VK_UNROLLED (int c = 0; c < kKeys / 16; ++c) {
          store(&shared.weights.values[row][plain_column() + 16 * c], rows[r].add(logits[r][c]));
        }
      }

      VK_UNROLLED (int s = 0; s < kSlices; ++s) {
        if (kSlice * s >= heads.value_dim) break;
        if (s) sync_block();
        shared.slice.template fill<false>(heads.dtype, [&](int i, int key) {
          return kSlice * s + i < heads.value_dim ? Listed{shared.values}(key, kSlice * s + i) : Element{};
        });
        sync_block();
        add_panel_products(out[s], shared.weights, shared.slice);
      }
    }

    VK_UNROLLED (int r = 0; r < R; ++r) rows[r].total = warp_reduce<Sum>(rows[r].total, 16);
    VK_UNROLLED (int r = 0; r < R; ++r) {
      const int row = plain_row() + 16 * r;
      if (row >= problem.rows) break;
      const float factor = problem.finish(row, rows[r], plain_column() == 0);
      void* const target = problem.output(row);
      VK_UNROLLED (int i = 0; i < 2 * kSlices; ++i) {
        const int column = plain_column() + 16 * i;
        if (column < heads.value_dim)
          store_float(target, heads.out_dtype, column, out[i / 2][r][i % 2] * factor);
      }
    }
  }
};

}  // namespace vk::cuda
