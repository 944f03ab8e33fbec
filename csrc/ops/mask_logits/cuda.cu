// The features go straight from memory to registers, and the tokens stay in the caches. Groups of instances
// are innermost in the grid, so only the first of them waits for a pixel's features.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/plain_product.h"
#include "cuda/tile.h"
#include "ops/decode_masks/steps.h"

namespace vk::cuda {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kAhead = 2;
constexpr int kStreamRows = 4, kStreamPixels = 16, kMostStreamed = 16;  // without tensor cores
constexpr int kSide = 64;

struct Params {
  Tensor out, tokens, features;  // in bytes
  int instances, pixels, channels;
  Divisor groups, width;
};

// The last instance and the last pixel stand in for any beyond them.
VK_DEVICE const char* token_at(const Params& p, int instance) {
  return row_at(p.tokens, min(instance, p.instances - 1));
}

VK_DEVICE const char* features_at(const Params& p, int pixel) {
  int y = min(pixel, p.pixels - 1);
  const int x = p.width.take(y);
  return row_at(p.features, y, x);
}

VK_DEVICE void store_logit(const Params& p, int instance, int pixel, float logit) {
  if (instance < p.instances && pixel < p.pixels)
    store_float(row_at(p.out, instance), p.out.dtype, pixel, logit);
}

// `pixel` is a multiple of 4.
template <class T>
VK_DEVICE void store_logits(const Params& p, int instance, int pixel, const Pack<float, 4>& logits) {
  if (instance >= p.instances || pixel >= p.pixels) return;
  if (p.pixels % 4) {
    VK_UNROLLED (int i = 0; i < 4; ++i) store_logit(p, instance, pixel + i, logits[i]);
  } else if (p.out.dtype == DType::float32) {
    store_floats<4>(reinterpret_cast<float*>(row_at(p.out, instance)) + pixel, logits);
  } else {
    store_floats<4>(reinterpret_cast<T*>(row_at(p.out, instance)) + pixel, logits);
  }
}

// A warp takes 16 M instances and 32 pixels. A sum may take its terms in any order, so each lane reads whole
// chunks of both operands. The pixels are dealt so that a lane ends with runs of four neighbours.
template <class T, int M>
VK_KERNEL(kThreads, 3) logits_kernel(const Params p) {
  const int first_instance = p.groups.remainder(block_index()) * 16 * M + fragment_row();
  const int first_pixel = (p.groups.quotient(block_index()) * kWarps + warp_index()) * 32;
  if (first_pixel >= p.pixels) return;
  const char* pixels[4];
  VK_UNROLLED (int n = 0; n < 4; ++n)
    pixels[n] =
        features_at(p, first_pixel + n / 2 * 16 + fragment_row() / 2 * 4 + n % 2 * 2 + fragment_row() % 2);
  const auto chunk = [&](const char* row, int first) {
    const int channel = first + 4 * fragment_column();
    return channel < p.channels ? load(reinterpret_cast<const Chunk*>(row) + channel / 8) : Chunk{};
  };
  Fragments<M, 4> sums = {};
#pragma unroll 1
  for (int first = 0; first < p.channels; first += 32 * kAhead) {
    Chunk features[kAhead][4];
    VK_UNROLLED (int i = 0; i < 4 * kAhead; ++i)
      features[i / 4][i % 4] = chunk(pixels[i % 4], first + i / 4 * 32);
    VK_UNROLLED (int m = 0; m < M; ++m) {
      VK_UNROLLED (int i = 0; i < kAhead; ++i) {
        const Chunk upper = chunk(token_at(p, first_instance + 16 * m), first + 32 * i);
        const Chunk lower = chunk(token_at(p, first_instance + 16 * m + 8), first + 32 * i);
        VK_UNROLLED (int n = 0; n < 4; ++n) {
          const Chunk& x = features[i][n];
          mma<T>(sums[m][n], {upper[0], lower[0], upper[1], lower[1]}, x[0], x[1]);
          mma<T>(sums[m][n], {upper[2], lower[2], upper[3], lower[3]}, x[2], x[3]);
        }
      }
    }
  }
  VK_UNROLLED (int eighth = 0; eighth < 2 * M; ++eighth) {
    VK_UNROLLED (int n = 0; n < 4; n += 2) {
      const float *left = sums[eighth / 2][n] + eighth % 2 * 2,
                  *right = sums[eighth / 2][n + 1] + eighth % 2 * 2;
      store_logits<T>(p, first_instance + 8 * eighth, first_pixel + 8 * n + 2 * fragment_column(),
                      {left[0], left[1], right[0], right[1]});
    }
  }
}

// Eight lanes share out the channels of four pixels.
template <class T, int N>
VK_KERNEL(kThreads, 3) streaming_logits_kernel(const Params p) {
  const int first_instance = p.groups.remainder(block_index()) * kStreamRows, member = lane_index() % 8;
  const int first_pixel = p.groups.quotient(block_index()) * kWarps * kStreamPixels + thread_index() / 8 * 4;
  const auto values = [&](const char* row, int channel) {
    return Loaded<T, N>(reinterpret_cast<const T*>(row) + channel, channel < p.channels);
  };
  const char* pixels[4];
  VK_UNROLLED (int n = 0; n < 4; ++n) pixels[n] = features_at(p, first_pixel + n);
  float sums[kStreamRows][4] = {};
  for (int first = N * member; first < p.channels; first += 8 * N * kAhead) {
    Loaded<T, N> features[kAhead][4];
    VK_UNROLLED (int i = 0; i < 4 * kAhead; ++i)
      features[i / 4][i % 4] = values(pixels[i % 4], first + i / 4 * 8 * N);
    VK_UNROLLED (int r = 0; r < kStreamRows; ++r) {
      VK_UNROLLED (int i = 0; i < kAhead; ++i) {
        const Loaded<T, N> token = values(token_at(p, first_instance + r), first + i * 8 * N);
        VK_UNROLLED (int j = 0; j < 4 * N; ++j)
          sums[r][j % 4] = fmaf(token[j / 4], features[i][j % 4][j / 4], sums[r][j % 4]);
      }
    }
  }
  VK_UNROLLED (int r = 0; r < kStreamRows; ++r) {
    if (first_instance + r >= p.instances) break;
    Pack<float, 4> logits;
    VK_UNROLLED (int n = 0; n < 4; ++n) logits[n] = warp_reduce<Sum>(sums[r][n], 8);
    if (member == 0) store_logits<T>(p, first_instance + r, first_pixel, logits);
  }
}

struct PlainShared {
  Panels<4, 4> operands;
  const void* rows[2 * kSide];  // of tokens, and then of features
};

VK_KERNEL(kPlainThreads, 2) plain_logits_kernel(const Params p) {
  PlainShared& shared = *shared_memory<PlainShared>();
  const int instance = p.groups.remainder(block_index()) * kSide,
            pixel = p.groups.quotient(block_index()) * kSide;
  if (const int i = thread_index(); i < 2 * kSide)
    store(shared.rows + i, i < kSide ? token_at(p, instance + i) : features_at(p, pixel + i - kSide));
  float sums[4][4] = {};
  shared.operands.add(sums, p.channels, p.tokens.dtype, Listed{shared.rows}, p.tokens.dtype,
                      Listed{shared.rows + kSide});
  for_each_result(
      sums, [&](int row, int column, float sum) { store_logit(p, instance + row, pixel + column, sum); });
}

const Export exported("mask_logits", mask_logits);

}  // namespace

void mask_logits(Context& context, Tensor out, Tensor tokens, Tensor features) {
  const int instances = tokens.shape[0], pixels = out.shape[1] * out.shape[2], channels = tokens.shape[1];
  const auto run = [&](auto kernel, int rows, int columns, int threads = kThreads, int shared_bytes = 0) {
    const int64_t groups = ceil_div(instances, rows);
    launch(context, kernel, groups * ceil_div(pixels, columns), threads, shared_bytes,
           {in_bytes(out), in_bytes(tokens), in_bytes(features), instances, pixels, channels, Divisor(groups),
            Divisor(out.shape[2])});
  };
  if (suits_tensor_cores(context, tokens, features)) {
    dispatch_narrow(tokens.dtype, [&](auto type) {
      using T = decltype(type);
      instances <= 32 ? run(logits_kernel<T, 1>, 16, 32 * kWarps) : run(logits_kernel<T, 4>, 64, 32 * kWarps);
    });
  } else if (instances <= kMostStreamed) {
    dispatch_vectors(tokens.dtype, all_aligned(4, tokens, features), [&](auto type, auto count) {
      run(streaming_logits_kernel<decltype(type), decltype(count)::value>, kStreamRows,
          kStreamPixels * kWarps);
    });
  } else {
    run(plain_logits_kernel, kSide, kSide, kPlainThreads, sizeof(PlainShared));
  }
}

}  // namespace vk::cuda
