// Rows of 16-bit values in shared memory, and their matmuls on tensor cores.
#pragma once

#include "cuda/reduce.h"

namespace vk::cuda {

// A warp's float32 results, in M x N blocks of 16 rows and 8 columns. Of each block, a lane holds
// [2 * half + i] at row fragment_row() + 8 * half and column fragment_column() + i.
template <int M, int N>
using Fragments = float[M][N][4];

VK_DEVICE int fragment_row() { return lane_index() / 4; }
VK_DEVICE int fragment_column() { return lane_index() % 4 * 2; }

struct Source {
  const void* row;
  bool wanted;  // or else zeros
};

// N copies of a chunk to shared memory. sm_75 goes through registers, with every load under way before the
// first store waits for one.
template <int N>
class Copies {
 public:
  VK_DEVICE void start(int i, Chunk* to, const Chunk* from, bool wanted) {
    if (has_async_copies()) return copy_async(to, from, wanted);
    targets_[i] = to, held_[i] = wanted ? load(from) : Chunk{};
  }

  VK_DEVICE void flush() const {
    if (!has_async_copies()) {
      VK_UNROLLED (int i = 0; i < N; ++i) store(targets_[i], held_[i]);
    }
  }

 private:
  Chunk* targets_[N] = {};
  Chunk held_[N] = {};
};

// Rows of kDim values. The chunks of a row are permuted, so that those of eight rows lie in different banks.
template <int kDim>
struct Tile {
  static constexpr int kChunks = kDim / 8, kRowBytes = 2 * kDim;

  Chunk* data;

  // `row` is a multiple of 8.
  VK_DEVICE Tile from(int row) const { return {data + row * kChunks}; }

  VK_DEVICE Chunk* at(unsigned row, unsigned chunk) const {
    const unsigned key = kChunks == 4 ? row / 2 % 4 : row % 8;
    return data + row * kChunks + (chunk & 8) + ((chunk & 7) ^ key);
  }

  // The block starts copying source(row) to each row.
  template <int kRows, int kThreads, class Rows>
  VK_DEVICE void fetch(Rows source) const {
    constexpr int kStep = kThreads / kChunks;
    static_assert(kRows % kStep == 0 && kStep % 8 == 0);
    const int mine = thread_index() % kThreads / kChunks, chunk = thread_index() % kChunks;
    Copies<kRows / kStep> copies;
    VK_UNROLLED (int first = 0; first < kRows; first += kStep) {
      const Source found = source(first + mine);
      copies.start(first / kStep, at(mine, chunk) + first * kChunks,
                   static_cast<const Chunk*>(found.row) + chunk, found.wanted);
    }
    copies.flush();
  }

  // A warp starts copying 16 rows that are costly to find. Lane i has found row i, and tells the others.
  VK_DEVICE void fetch_found(Source found) const {
    const uint64_t mine = reinterpret_cast<uint64_t>(found.row);
    const uint32_t wanted = ballot(found.wanted) >> lane_index() / kChunks;
    constexpr int kStep = 32 / kChunks;
    const int chunk = lane_index() % kChunks;
    Copies<16 / kStep> copies;
    VK_UNROLLED (int first = 0; first < 16; first += kStep) {
      const int row = first + lane_index() / kChunks;
      copies.start(first / kStep, at(row, chunk), reinterpret_cast<const Chunk*>(shuffle(mine, row)) + chunk,
                   wanted >> first & 1);
    }
    copies.flush();
  }

  // The 16 x 16 block at the first rows and the given pair of chunks, as four matrices. They come down and
  // then across, or the other way.
  template <bool kAcrossFirst, bool kTransposed>
  VK_DEVICE void read(uint32_t (&matrices)[4], int pair) const {
    const unsigned lane = thread_index() % 32, inner = lane / 8 % 2, outer = lane / 16;
    load_matrices<kTransposed>(matrices, at(lane % 8 + 8 * (kAcrossFirst ? outer : inner),
                                            2 * pair + (kAcrossFirst ? inner : outer)));
  }

  // A warp rounds its results into the first rows, and from there writes whole chunks to target(row).
  template <class T, int M, class Rows>
  VK_DEVICE void drain(const Fragments<M, kChunks>& results, int rows, Rows target) const {
    sync_warp();
    VK_UNROLLED (int eighth = 0; eighth < 2 * M; ++eighth) {
      VK_UNROLLED (int n = 0; n < kChunks; ++n) {
        const float* pair = results[eighth / 2][n] + eighth % 2 * 2;
        store(reinterpret_cast<uint32_t*>(from(8 * eighth).at(fragment_row(), n)) + lane_index() % 4,
              round_pair<T>(pair[0], pair[1]));
      }
    }
    sync_warp();
    const int chunk = lane_index() % kChunks;
    VK_UNROLLED (int first = 0; first < 16 * M; first += 32 / kChunks) {
      const int row = first + lane_index() / kChunks;
      if (row < rows) store(reinterpret_cast<Chunk*>(target(row)) + chunk, load(at(row, chunk)));
    }
  }
};

// One step of 16 along the sum, for all M blocks of rows and two blocks of columns.
template <class T, int M, int N>
VK_DEVICE void mma_pair(Fragments<M, N>& c, int pair, const uint32_t (&a)[M][4], const uint32_t (&b)[4]) {
  VK_UNROLLED (int m = 0; m < M; ++m) {
    mma<T>(c[m][2 * pair], a[m], b[0], b[1]);
    mma<T>(c[m][2 * pair + 1], a[m], b[2], b[3]);
  }
}

// c += a bᵀ, of 16 M rows of a and 8 N rows of b.
template <class T, int M, int N, int kDim>
VK_DEVICE void add_row_products(Fragments<M, N>& c, Tile<kDim> a, Tile<kDim> b) {
  VK_UNROLLED (int k = 0; k < kDim / 16; ++k) {
    uint32_t left[M][4], right[4];
    VK_UNROLLED (int m = 0; m < M; ++m) a.from(16 * m).template read<false, false>(left[m], k);
    VK_UNROLLED (int pair = 0; pair < N / 2; ++pair) {
      b.from(16 * pair).template read<true, false>(right, k);
      mma_pair<T>(c, pair, left, right);
    }
  }
}

// c += a b, of a in registers and the first 16 rows of b, whose columns start at a pair of chunks.
template <class T, int M, int N, int kDim>
VK_DEVICE void add_products(Fragments<M, N>& c, const uint32_t (&a)[M][4], Tile<kDim> b, int first_pair = 0) {
  VK_UNROLLED (int pair = 0; pair < N / 2; ++pair) {
    uint32_t right[4];
    b.template read<false, true>(right, first_pair + pair);
    mma_pair<T>(c, pair, a, right);
  }
}

// More than one is of no use where a copy is not asynchronous.
VK_ANYWHERE constexpr int buffers_used(int most, bool async_copies) { return async_copies ? most : 1; }

// Calls use(step, buffer) for each step in turn, while fetch(step, buffer) fills the other buffers.
template <int kBuffers, class Fetch, class Use>
VK_DEVICE void pipeline(int steps, Fetch fetch, Use use) {
  const int buffers = buffers_used(kBuffers, has_async_copies());
#pragma unroll 1
  for (int step = 0; step < buffers; ++step) {
    if (step < steps) fetch(step, step);
    commit_copies();
  }
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    wait_copies<kBuffers - 1>();
    sync_block();
    use(step, step % buffers);
    if (step + buffers < steps) {
      sync_block();
      fetch(step + buffers, step % buffers);
    }
    commit_copies();
  }
  wait_copies<0>();
}

}  // namespace vk::cuda
