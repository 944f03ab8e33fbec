// The weight goes straight from memory to registers. A decode step waits on each of these calls in turn, so
// blocks are small and keep many loads in flight.
#pragma once

#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/tile.h"

namespace vk::cuda {
namespace {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kOutputs = 16, kRows = 32;  // of a block on tensor cores
constexpr int kPlainRows = 4, kAhead = 4;

struct Params {
  Tensor out, x, weight, scale, bias, residual;
  Activation activation;
  Divisor row_groups;  // innermost in the grid, as they read the same weights
};

VK_DEVICE void finish(const Params& p, int64_t row, int64_t output, float sum) {
  if (row >= p.out.shape[0] || output >= p.out.shape[1]) return;
  if (p.scale.ndim) sum *= load(p.scale.at<float>(output));
  if (p.bias.ndim) sum += load_float(p.bias.data, p.bias.dtype, output);
  if (p.residual.ndim)
    sum += load_float(p.residual.data, p.residual.dtype, row * p.residual.strides[0] + output);
  store_float(p.out.data, p.out.dtype, row * p.out.strides[0] + output, activate(sum, p.activation));
}

// Values 2i and 2i + 1 of eight, as a pair of T. Every int8 is exact in both narrow types.
template <class T, int N>
VK_DEVICE uint32_t pair_of(const Pack<uint32_t, N>& eight, int i) {
  if constexpr (N == 4) return eight[i];
  const uint32_t bytes = eight[i / 2] >> 16 * (i % 2);
  return round_pair<T>(static_cast<int8_t>(bytes), static_cast<int8_t>(bytes >> 8));
}

// The warps share out the inputs. A sum may take its terms in any order, so each lane reads one whole chunk
// of both operands, and calls its values the terms that the MMA expects from it.
template <class T, class W>
VK_KERNEL(kThreads, 2) linear_kernel(const Params p) {
  const int64_t first_output = int64_t{p.row_groups.quotient(block_index())} * kOutputs;
  const int64_t first_row = int64_t{p.row_groups.remainder(block_index())} * kRows;
  const int rows = min(kRows, p.x.shape[0] - first_row);
  const int64_t inputs = p.x.shape[1];
  const auto chunk = [&](auto type, const Tensor& x, int64_t row, int64_t first) {
    using Eight = Pack<uint32_t, 2 * sizeof(type)>;
    const int64_t input = first + 4 * fragment_column();
    const auto* from = reinterpret_cast<const Eight*>(x.at<decltype(type)>(row) + input);
    return row < x.shape[0] && input < inputs ? load(from) : Eight{};
  };
  float sums[kRows / 8][4] = {};
  for (int64_t first = 32 * warp_index(); first < inputs; first += kAhead * kThreads) {
    Pack<uint32_t, 2 * sizeof(W)> upper[kAhead], lower[kAhead];
    VK_UNROLLED (int i = 0; i < kAhead; ++i) {
      upper[i] = chunk(W{}, p.weight, first_output + fragment_row(), first + i * kThreads);
      lower[i] = chunk(W{}, p.weight, first_output + fragment_row() + 8, first + i * kThreads);
    }
    VK_UNROLLED (int n = 0; n < kRows / 8; ++n) {
      if (8 * n >= rows) break;
      Chunk x[kAhead];
      VK_UNROLLED (int i = 0; i < kAhead; ++i)
        x[i] = chunk(T{}, p.x, first_row + 8 * n + fragment_row(), first + i * kThreads);
      VK_UNROLLED (int i = 0; i < kAhead; ++i) {
        VK_UNROLLED (int j = 0; j < 4; j += 2) {
          mma<T>(sums[n],
                 {pair_of<T>(upper[i], j), pair_of<T>(lower[i], j), pair_of<T>(upper[i], j + 1),
                  pair_of<T>(lower[i], j + 1)},
                 x[i][j], x[i][j + 1]);
        }
      }
    }
  }
  // [warp][block of rows][lane][4], so that a thread sums the same result of every warp.
  float* const shares = shared_memory<float>();
  VK_UNROLLED (int n = 0; n < kRows / 8; ++n) {
    store_floats<4>(shares + (warp_index() * kRows / 8 + n) * 128 + 4 * lane_index(),
                    {sums[n][0], sums[n][1], sums[n][2], sums[n][3]});
  }
  sync_block();
  for (int i = thread_index(); i / 128 * 8 < rows; i += kThreads) {
    float sum = 0;
    VK_UNROLLED (int warp = 0; warp < kWarps; ++warp) sum += load(shares + warp * kRows * kOutputs + i);
    const int lane = i / 4 % 32;
    finish(p, first_row + i / 128 * 8 + lane % 4 * 2 + i % 2, first_output + lane / 4 + i / 2 % 2 * 8, sum);
  }
}

// A warp for each output.
template <class T, class W, int N>
VK_KERNEL(kThreads, 2) plain_linear_kernel(const Params p) {
  const int64_t output = int64_t{p.row_groups.quotient(block_index())} * kWarps + warp_index();
  const int64_t first_row = int64_t{p.row_groups.remainder(block_index())} * kPlainRows;
  if (output >= p.weight.shape[0]) return;
  const auto values = [&](auto type, const Tensor& x, int64_t row, int64_t input) {
    return Loaded<decltype(type), N>(x.at<decltype(type)>(row) + input,
                                     row < x.shape[0] && input < x.shape[1]);
  };
  float sums[kPlainRows] = {};
  for (int64_t first = N * lane_index(); first < p.x.shape[1]; first += kAhead * 32 * N) {
    Loaded<W, N> weights[kAhead];
    VK_UNROLLED (int i = 0; i < kAhead; ++i) weights[i] = values(W{}, p.weight, output, first + i * 32 * N);
    VK_UNROLLED (int r = 0; r < kPlainRows; ++r) {
      VK_UNROLLED (int i = 0; i < kAhead; ++i) {
        const Loaded<T, N> x = values(T{}, p.x, first_row + r, first + i * 32 * N);
        VK_UNROLLED (int j = 0; j < N; ++j) sums[r] = fmaf(x[j], weights[i][j], sums[r]);
      }
    }
  }
  float mine = 0;
  VK_UNROLLED (int r = 0; r < kPlainRows; ++r) {
    const float sum = warp_reduce<Sum>(sums[r]);
    if (lane_index() == r) mine = sum;
  }
  if (lane_index() < kPlainRows) finish(p, first_row + lane_index(), output, mine);
}

// The weight has x's type, or with kInt8 that one.
template <bool kInt8>
void stream_weight(Context& context, Params p) {
  const auto run = [&](auto kernel, int rows, int outputs, int shared_bytes) {
    const int64_t row_groups = ceil_div(p.x.shape[0], rows);
    p.row_groups = Divisor(row_groups);
    launch(context, kernel, row_groups * ceil_div(p.weight.shape[0], outputs), kThreads, shared_bytes, p);
  };
  if (suits_tensor_cores(context, p.x, p.weight)) {
    dispatch_narrow(p.x.dtype, [&](auto type) {
      using T = decltype(type);
      run(linear_kernel<T, std::conditional_t<kInt8, int8_t, T>>, kRows, kOutputs,
          kWarps * kRows * kOutputs * sizeof(float));
    });
  } else {
    dispatch_vectors(p.x.dtype, all_aligned(4, p.x, p.weight), [&](auto type, auto count) {
      using T = decltype(type);
      run(plain_linear_kernel<T, std::conditional_t<kInt8, int8_t, T>, decltype(count)::value>, kPlainRows,
          kWarps, 0);
    });
  }
}

}  // namespace
}  // namespace vk::cuda
