// Attention on tensor cores, for 16-bit heads of 32, 64 or 128, or keys of 64 with values of 32.
#pragma once

#include "cuda/softmax.h"
#include "cuda/tile.h"

namespace vk::cuda {

// One warp's 16 M rows of queries, which meet kKeys keys at a time.
template <class T, int kDim, int M, int kKeys, int kValueDim = kDim>
struct WarpAttention {
  static constexpr int N = kKeys / 8;

  Fragments<M, kValueDim / 8> out = {};
  Softmax rows[2 * M];  // of every eighth row; a total covers only this lane's columns until `gather`
  uint32_t weights[N / 2][M][4];

  // `visible(row, asked)` has a bit for each key, and is called only if `masked`. `bias(row, key)` is
  // optional.
  template <class Visible, class... Bias>
  VK_DEVICE void weigh(Tile<kDim> q, Tile<kDim> k, float scale, bool masked, Visible visible, Bias... bias) {
    Fragments<M, N> logits = {};
    add_row_products<T>(logits, q, k);
    for_each(logits, [&](int, int, float& logit) { logit *= scale; });
    if constexpr (sizeof...(Bias) > 0) {
      for_each(logits, [&](int r, int column, float& logit) {
        logit += (bias(8 * r + fragment_row(), column + fragment_column()), ...);
      });
    }
    if (masked) {
      uint64_t seen[2 * M];
      VK_UNROLLED (int r = 0; r < 2 * M; ++r) {
        seen[r] = visible(8 * r + fragment_row(), uint64_t{0x0303030303030303} << fragment_column()) >>
                  fragment_column();
      }
      for_each(logits,
               [&](int r, int column, float& logit) { logit = seen[r] >> column & 1 ? logit : -kInfinity; });
    }
    float factors[2 * M];
    VK_UNROLLED (int r = 0; r < 2 * M; ++r) factors[r] = kLowest;
    for_each(logits, [&](int r, int, float& logit) { factors[r] = fmaxf(factors[r], logit); });
    VK_UNROLLED (int r = 0; r < 2 * M; ++r) factors[r] = rows[r].raise(warp_reduce<Max>(factors[r], 4));
    for_each(out, [&](int r, int, float& sum) { sum *= factors[r]; });
    for_each(logits, [&](int r, int, float& logit) { logit = rows[r].add(logit); });
    // Two neighbouring blocks of results are laid out just as the left operand of the next matmul.
    VK_UNROLLED (int n = 0; n < N; ++n) {
      VK_UNROLLED (int r = 0; r < 2 * M; ++r) {
        const float* pair = logits[r / 2][n] + r % 2 * 2;
        weights[n / 2][r / 2][n % 2 * 2 + r % 2] = round_pair<T>(pair[0], pair[1]);
      }
    }
  }

  VK_DEVICE void add_values(Tile<kValueDim> v) {
    VK_UNROLLED (int k = 0; k < N / 2; ++k) add_products<T>(out, weights[k], v.from(16 * k));
  }

  VK_DEVICE void gather() {
    VK_UNROLLED (int r = 0; r < 2 * M; ++r) rows[r].total = warp_reduce<Sum>(rows[r].total, 4);
  }

  // Calls body(r, column, value), with rows in eights and columns counted from this lane's first.
  template <int kBlocks, class Body>
  VK_DEVICE static void for_each(Fragments<M, kBlocks>& values, Body body) {
    VK_UNROLLED (int r = 0; r < 2 * M; ++r) {
      VK_UNROLLED (int i = 0; i < 2 * kBlocks; ++i) {
        body(r, i / 2 * 8 + i % 2, values[r / 2][i / 2][r % 2 * 2 + i % 2]);
      }
    }
  }
};

// A block holds 16 keys and values for each warp, and meets them kStepKeys at a time. kResident blocks fit
// the registers of a multiprocessor, if its shared memory holds so many.
template <class T, int kDim, int kWarps, int M, int kStepKeys, int kResident, int kValueDim = kDim>
struct TensorCore {
  static constexpr int kThreads = 32 * kWarps, kRows = 16 * M * kWarps, kTileKeys = 16 * kWarps;
  static constexpr int kSharedBytes =
      (kRows + kTileKeys) * Tile<kDim>::kRowBytes + kTileKeys * Tile<kValueDim>::kRowBytes;
  static constexpr int kBlocks = min(kResident, kMostSharedBytes / kSharedBytes);

  template <class Problem>
  VK_DEVICE static void attend(const Problem& problem, const Heads& heads) {
    const Tile<kDim> q{shared_memory<Chunk>()}, k = q.from(kRows);
    const Tile<kValueDim> v{k.from(kTileKeys).data};
    const int mine = 16 * M * warp_index();
    // Rows past the end are zeros: a neighbour's NaN would survive a weight of 0.
    const auto fetch = [&](auto tile, int first, int end, auto find) {
      const auto source = [&](int i) { return Source{find(first + i), first + i < end}; };
      if constexpr (Problem::kScattered) {
        tile.from(16 * warp_index()).fetch_found(source(16 * warp_index() + lane_index() % 16));
      } else {
        tile.template fetch<kTileKeys, kThreads>(source);
      }
    };
    const auto fetch_keys = [&](int first) {
      fetch(k, first, problem.end, [&](int i) { return problem.key(i); });
    };
    const auto fetch_values = [&](int first) {
      fetch(v, first, problem.end, [&](int i) { return problem.value(i); });
    };
    const auto land = [] {
      commit_copies();
      wait_copies<0>();
      sync_block();
    };
    WarpAttention<T, kDim, M, kStepKeys, kValueDim> warp;
    const auto weigh = [&](Tile<kDim> keys, int first) {
      const bool masked = !problem.sees_all(first, kStepKeys);
      const auto visible = [&](int row, uint64_t asked) {
        return problem.visible(min(mine + row, problem.rows - 1), first, asked);
      };
      if constexpr (Biased<Problem>::value) {
        warp.weigh(q.from(mine), keys, heads.scale, masked, visible,
                   [&](int row, int key) { return problem.bias(mine + row, first + key); });
      } else {
        warp.weigh(q.from(mine), keys, heads.scale, masked, visible);
      }
    };

    if (problem.begin < problem.end) {
      VK_UNROLLED (int first = 0; first < kRows; first += kTileKeys) {
        fetch(q.from(first), first, problem.rows, [&](int row) { return problem.query(row); });
      }
      fetch_keys(problem.begin);
    }
    if constexpr (kStepKeys == kTileKeys) {
      // The values arrive while the keys are multiplied, and the next keys while the values are.
      for (int first = problem.begin; first < problem.end;) {
        land();
        fetch_values(first);
        if (mine < problem.rows) weigh(k, first);
        land();
        first = problem.next(first + kTileKeys, kTileKeys);
        if (first < problem.end) fetch_keys(first);
        if (mine < problem.rows) warp.add_values(v);
      }
    } else {
      // One tile holds every key. Other blocks compute while this one waits for it.
      fetch_values(problem.begin);
      land();
      VK_UNROLLED (int i = 0; i < kTileKeys; i += kStepKeys) {
        if (mine >= problem.rows || problem.begin + i >= problem.end) break;
        weigh(k.from(i), problem.begin + i);
        warp.add_values(v.from(i));
      }
    }

    if (mine >= problem.rows) return;
    warp.gather();
    float factors[2 * M];
    VK_UNROLLED (int r = 0; r < 2 * M; ++r) {
      const int row = mine + 8 * r + fragment_row();
      factors[r] = row < problem.rows ? problem.finish(row, warp.rows[r], fragment_column() == 0) : 0;
    }
    warp.for_each(warp.out, [&](int r, int, float& sum) { sum *= factors[r]; });
    Tile<kValueDim>{q.from(mine).data}.template drain<T>(warp.out, problem.rows - mine,
                                                         [&](int row) { return problem.output(mine + row); });
  }
};

}  // namespace vk::cuda
