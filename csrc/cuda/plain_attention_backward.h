// The gradient of attention without tensor cores, for any dtype and heads of up to 256.
#pragma once

#include "cuda/plain_product.h"
#include "cuda/summary.h"

namespace vk::cuda {

struct PlainGradient {
  static constexpr int R = 2, C = kGradientTile / 16, kSlice = 32, kSlices = 256 / kSlice;
  static constexpr int kRows = 16 * R, kThreads = kPlainThreads, kBlocks = 1;

  struct Shared {
    const void *own[2][kGradientTile], *others[2][kGradientTile];
    Panels<R, C> operands;
    Panel<kRows, kGradientTile> left;
    Panel<kSlice, kGradientTile> slice;  // of the other side's rows, transposed
  };

  static constexpr int kSharedBytes = sizeof(Shared);

  template <class Problem>
  VK_DEVICE static void of_queries(const Problem& problem, const Heads& heads) {
    list<false>(problem, shared().own, problem.first);
    Softmax rows[R];
    float sums[R] = {};
    sweep<false>(problem, heads, [&](Step& logits, Step& products, int) {
      VK_UNROLLED (int r = 0; r < R; ++r) {
        float peak = kLowest;
        VK_UNROLLED (int c = 0; c < C; ++c) peak = fmaxf(peak, logits[r][c]);
        sums[r] *= rows[r].raise(warp_reduce<Max>(peak, 16));
        VK_UNROLLED (int c = 0; c < C; ++c)
          sums[r] = fmaf(rows[r].add(logits[r][c]), products[r][c], sums[r]);
      }
    });
    Summary summaries[R];
    VK_UNROLLED (int r = 0; r < R; ++r) {
      const int query = problem.first + plain_row() + 16 * r;
      rows[r].total = warp_reduce<Sum>(rows[r].total, 16), sums[r] = warp_reduce<Sum>(sums[r], 16);
      summaries[r] = query < problem.queries ? problem.finish(query, rows[r], sums[r], !plain_column())
                                             : Summary::none();
    }
    Sums dq = {};
    sweep<false>(problem, heads, [&](Step& logits, Step& products, int first) {
      VK_UNROLLED (int i = 0; i < R * C; ++i)
        summaries[i / C].differentiate(logits[i / C][i % C], products[i / C][i % C]);
      add_to_bias<R * C>(problem, [&](int i) {
        return Slope{problem.first + plain_row() + 16 * (i / C), first + plain_column() + 16 * (i % C),
                     products[i / C][i % C]};
      });
      accumulate(dq, products, 0, heads.key_dim, heads.dtype);
    });
    write(
        dq, problem.first, problem.queries, heads.key_dim, heads.dtype, [&](int i) { return problem.dq(i); },
        [&](int i) { return heads.scale * kLn2 * problem.factor(i); });
  }

  template <class Problem>
  VK_DEVICE static void of_keys(Problem& problem, const Heads& heads) {
    Sums dk = {}, dv = {};
    do {
      sync_block();
      list<true>(problem, shared().own, problem.first);
      sweep<true>(problem, heads, [&](Step& logits, Step& products, int first) {
        VK_UNROLLED (int c = 0; c < C; ++c) {
          const Summary summary = summary_of(problem, first + plain_column() + 16 * c);
          VK_UNROLLED (int r = 0; r < R; ++r) summary.differentiate(logits[r][c], products[r][c]);
        }
        accumulate(dk, products, 0, heads.key_dim, heads.dtype);
        accumulate(dv, logits, 1, heads.value_dim, heads.dtype);
      });
      if (problem.ends_key_head()) {
        write(
            dk, problem.first, problem.keys, heads.key_dim, heads.dtype, [&](int j) { return problem.dk(j); },
            [&](int) { return heads.scale * kLn2; });
      }
      if (problem.ends_value_head()) {
        write(
            dv, problem.first, problem.keys, heads.value_dim, heads.dtype,
            [&](int j) { return problem.dv(j); }, [](int) { return 1.0f; });
      }
    } while (problem.next_head());
  }

 private:
  using Step = float[R][C];
  using Sums = float[kSlices][R][kSlice / 16];

  VK_DEVICE static Shared& shared() { return *shared_memory<Shared>(); }

  // Lists a tile of K and one of V, or of Q and dO.
  template <bool kKeys, class Problem>
  VK_DEVICE static void list(const Problem& problem, const void* (&tables)[2][kGradientTile], int first) {
    if (const int i = thread_index(), row = first + i; i < kGradientTile) {
      const bool real = row < (kKeys ? problem.keys : problem.queries);
      store(tables[0] + i, !real ? nullptr : kKeys ? problem.key(row) : problem.query(row));
      store(tables[1] + i, !real ? nullptr : kKeys ? problem.value(row) : problem.grad(row));
    }
  }

  // Calls body(logits, dO·V, the number of the other side's first row) for each of its tiles.
  template <bool kOwnsKeys, class Problem, class Body>
  VK_DEVICE static void sweep(const Problem& problem, const Heads& heads, Body body) {
    const auto next = [&](int from) {
      return kOwnsKeys ? problem.next_query(from, problem.first) : problem.next_key(problem.first, from);
    };
    Shared& memory = shared();
    for (int tile = next(0); tile < (kOwnsKeys ? problem.queries : problem.keys);
         tile = next(tile + kGradientTile)) {
      list<!kOwnsKeys>(problem, memory.others, tile);
      Step logits = {}, products = {};
      memory.operands.add(logits, heads.key_dim, heads.dtype, Listed{memory.own[0]}, heads.dtype,
                          Listed{memory.others[0]});
      memory.operands.add(products, heads.value_dim, heads.dtype, Listed{memory.own[1]}, heads.dtype,
                          Listed{memory.others[1]});
      const bool biased =
          !(kOwnsKeys ? problem.sees_all(tile, problem.first) : problem.sees_all(problem.first, tile));
      VK_UNROLLED (int i = 0; i < R * C; ++i) {
        const int row = problem.first + plain_row() + 16 * (i / C),
                  column = tile + plain_column() + 16 * (i % C);
        logits[i / C][i % C] *= heads.scale;
        if (biased)
          logits[i / C][i % C] +=
              kOwnsKeys ? pair_bias(problem, column, row) : pair_bias(problem, row, column);
      }
      body(logits, products, tile);
    }
  }

  // sums += left × the other side's first or second operand. The barriers also guard `others`.
  VK_DEVICE static void accumulate(Sums& sums, Step& left, int operand, int dim, DType dtype) {
    Shared& memory = shared();
    sync_block();
    for_each_result(
        left, [&](int row, int column, float value) { store(&memory.left.values[row][column], value); });
    VK_UNROLLED (int s = 0; s < kSlices; ++s) {
      if (kSlice * s >= dim) break;
      if (s) sync_block();
      memory.slice.fill<false>(dtype, [&](int i, int row) {
        return kSlice * s + i < dim ? Listed{memory.others[operand]}(row, kSlice * s + i) : Element{};
      });
      sync_block();
      add_panel_products(sums[s], memory.left, memory.slice);
    }
  }

  // Also clears the sums.
  template <class Target, class Factor>
  VK_DEVICE static void write(Sums& sums, int first, int end, int dim, DType dtype, Target target,
                              Factor factor) {
    VK_UNROLLED (int r = 0; r < R; ++r) {
      const int row = first + plain_row() + 16 * r;
      if (row >= end) break;
      void* const to = target(row);
      const float times = factor(row);
      VK_UNROLLED (int i = 0; i < 2 * kSlices; ++i) {
        if (const int column = plain_column() + 16 * i; column < dim)
          store_float(to, dtype, column, sums[i / 2][r][i % 2] * times);
        sums[i / 2][r][i % 2] = 0;
      }
    }
  }
};

}  // namespace vk::cuda
