// The gradient of attention on tensor cores, for 16-bit heads of 32, 64 or 128. Each warp owns 16 rows.
#pragma once

#include "cuda/summary.h"
#include "cuda/tile.h"

namespace vk::cuda {

template <class T, int kDim>
struct TensorGradient {
  static constexpr int kRows = kGradientTile, kThreads = 2 * kRows, kBlocks = kDim == 32 ? 3 : 2;
  // Two own tiles, and two buffers for two of the other side's.
  static constexpr int kSharedBytes = 6 * kRows * Tile<kDim>::kRowBytes;
  // Or else it is never launched, and compiles to nothing.
  static constexpr bool kFits = kSharedBytes <= kMostSharedBytes;

  template <class Problem>
  VK_DEVICE static void of_queries(const Problem& problem, const Heads& heads) {
    if (!kFits) return;
    const int mine = problem.first + 16 * warp_index();
    fetch<false>(problem, tiles(), problem.first);
    Softmax rows[2];
    float sums[2] = {};
    sweep<false>(problem, heads, [&](Step& logits, Step& products, Tile<kDim>, int) {
      float factors[2] = {kLowest, kLowest};
      for_each<kStep / 8>([&](int r, int n, int i) { factors[r] = fmaxf(factors[r], logits[0][n][i]); });
      VK_UNROLLED (int r = 0; r < 2; ++r) sums[r] *= rows[r].raise(warp_reduce<Max>(factors[r], 4));
      for_each<kStep / 8>([&](int r, int n, int i) {
        sums[r] = fmaf(rows[r].add(logits[0][n][i]), products[0][n][i], sums[r]);
      });
    });
    Summary summaries[2];
    VK_UNROLLED (int r = 0; r < 2; ++r) {
      const int query = mine + 8 * r + fragment_row();
      rows[r].total = warp_reduce<Sum>(rows[r].total, 4), sums[r] = warp_reduce<Sum>(sums[r], 4);
      summaries[r] = query < problem.queries ? problem.finish(query, rows[r], sums[r], !fragment_column())
                                             : Summary::none();
    }
    Sums dq = {};
    sweep<false>(problem, heads, [&](Step& logits, Step& products, Tile<kDim> keys, int first) {
      for_each<kStep / 8>(
          [&](int r, int n, int i) { summaries[r].differentiate(logits[0][n][i], products[0][n][i]); });
      add_to_bias<kStep / 2>(problem, [&](int i) {
        return Slope{mine + i % 4 / 2 * 8 + fragment_row(), first + i / 4 * 8 + fragment_column() + i % 2,
                     products[0][i / 4][i % 4]};
      });
      accumulate(dq, products, keys);
    });
    float factors[2];
    VK_UNROLLED (int r = 0; r < 2; ++r)
      factors[r] =
          heads.scale * kLn2 * problem.factor(min(mine + 8 * r + fragment_row(), problem.queries - 1));
    for_each<kDim / 8>([&](int r, int n, int i) { dq[0][n][i] *= factors[r]; });
    own().template drain<T>(dq, problem.queries - mine, [&](int row) { return problem.dq(mine + row); });
  }

  template <class Problem>
  VK_DEVICE static void of_keys(Problem& problem, const Heads& heads) {
    if (!kFits) return;
    const int mine = problem.first + 16 * warp_index();
    Sums dk = {}, dv = {};
    const auto write = [&](Sums& sums, float factor, auto target) {
      for_each<kDim / 8>([&](int, int n, int i) { sums[0][n][i] *= factor; });
      own().template drain<T>(sums, problem.keys - mine, target);
      for_each<kDim / 8>([&](int, int n, int i) { sums[0][n][i] = 0; });
    };
    do {
      fetch<true>(problem, tiles(), problem.first);
      sweep<true>(problem, heads, [&](Step& logits, Step& products, Tile<kDim> queries, int first) {
        VK_UNROLLED (int column = 0; column < kStep / 4; ++column) {
          const int n = column / 2, i = column % 2;
          const Summary summary = summary_of(problem, first + 8 * n + fragment_column() + i);
          VK_UNROLLED (int r = 0; r < 2; ++r)
            summary.differentiate(logits[0][n][2 * r + i], products[0][n][2 * r + i]);
        }
        accumulate(dk, products, queries);
        accumulate(dv, logits, queries.from(kRows));
      });
      if (problem.ends_key_head())
        write(dk, heads.scale * kLn2, [&](int row) { return problem.dk(mine + row); });
      if (problem.ends_value_head()) write(dv, 1, [&](int row) { return problem.dv(mine + row); });
      sync_block();
    } while (problem.next_head());
  }

 private:
  static constexpr int kStep = kDim == 128 ? 16 : 32;  // of the other side's rows, which registers bound
  using Step = Fragments<1, kStep / 8>;
  using Sums = Fragments<1, kDim / 8>;

  VK_DEVICE static Tile<kDim> tiles() { return {shared_memory<Chunk>()}; }
  VK_DEVICE static Tile<kDim> own() { return tiles().from(16 * warp_index()); }

  // Calls body(r, n, i) for value [0][n][i], which is in the lane's row r.
  template <int N, class Body>
  VK_DEVICE static void for_each(Body body) {
    VK_UNROLLED (int i = 0; i < 4 * N; ++i) body(i % 4 / 2, i / 4, i % 4);
  }

  // Starts copying a tile of K and one of V, or of Q and dO. Rows past the end are zeros.
  template <bool kKeys, class Problem>
  VK_DEVICE static void fetch(const Problem& problem, Tile<kDim> to, int first) {
    const int row = first + 16 * warp_index() + lane_index() % 16;
    const bool real = row < (kKeys ? problem.keys : problem.queries);
    const Tile<kDim> mine = to.from(16 * warp_index());
    mine.fetch_found({kKeys ? problem.key(row) : problem.query(row), real});
    mine.from(kRows).fetch_found({kKeys ? problem.value(row) : problem.grad(row), real});
  }

  // Calls body(logits, dO·V, the other side's rows, the number of their first) for each step.
  template <bool kOwnsKeys, class Problem, class Body>
  VK_DEVICE static void sweep(const Problem& problem, const Heads& heads, Body body) {
    const int end = kOwnsKeys ? problem.queries : problem.keys, mine = problem.first + 16 * warp_index();
    const auto next = [&](int from) {
      return kOwnsKeys ? problem.next_query(from, problem.first) : problem.next_key(problem.first, from);
    };
    const auto land = [] {
      commit_copies();
      wait_copies<0>();
      sync_block();
    };
    int tile = next(0);
    if (tile < end) fetch<!kOwnsKeys>(problem, tiles().from(2 * kRows), tile);
    land();
    for (int buffer = 2 * kRows; tile < end; buffer = 6 * kRows - buffer) {
      const int following = next(tile + kRows);
      if (following < end) fetch<!kOwnsKeys>(problem, tiles().from(6 * kRows - buffer), following);
      const bool biased = !(kOwnsKeys ? problem.sees_all(tile, mine) : problem.sees_all(problem.first, tile));
      const int stop = mine < (kOwnsKeys ? problem.keys : problem.queries) ? min(tile + kRows, end) : tile;
#pragma unroll 1
      for (int first = tile; first < stop; first += kStep) {
        const Tile<kDim> others = tiles().from(buffer + first - tile);
        Step logits = {}, products = {};
        add_row_products<T>(logits, own(), others);
        add_row_products<T>(products, own().from(kRows), others.from(kRows));
        for_each<kStep / 8>([&](int, int n, int i) { logits[0][n][i] *= heads.scale; });
        if (biased) {
          for_each<kStep / 8>([&](int r, int n, int i) {
            const int row = mine + 8 * r + fragment_row(), column = first + 8 * n + fragment_column() + i % 2;
            logits[0][n][i] += kOwnsKeys ? pair_bias(problem, column, row) : pair_bias(problem, row, column);
          });
        }
        body(logits, products, others, first);
      }
      land();
      tile = following;
    }
  }

  // sums += left × rows. Two neighbouring blocks of results are laid out just as a left operand.
  VK_DEVICE static void accumulate(Sums& sums, const Step& left, Tile<kDim> rows) {
    VK_UNROLLED (int k = 0; k < kStep / 16; ++k) {
      uint32_t packed[1][4];
      VK_UNROLLED (int i = 0; i < 4; ++i)
        packed[0][i] =
            round_pair<T>(left[0][2 * k + i / 2][i % 2 * 2], left[0][2 * k + i / 2][i % 2 * 2 + 1]);
      add_products<T>(sums, packed, rows.from(16 * k));
    }
  }
};

}  // namespace vk::cuda
