// An implicit GEMM of pixels and outputs, 64 by 64 to a block, whose sum runs over taps and inputs.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/plain_product.h"
#include "cuda/tile.h"

namespace vk::cuda {
namespace {

constexpr int kSide = 64, kThreads = 128, kStages = 3;

struct Params {
  Tensor out, x, weight, residual, shortcut;  // in bytes
  Tensor scale, bias;
  int stride, padding, pixels, residual_shift;
  Activation activation;
  Divisor output_tiles, width, height, taps_across, slices;
};

struct Pixel {
  VK_DEVICE Pixel(const Params& p, int row)
      : image(p.output_tiles.quotient(block_index()) * kSide + row), real(image < p.pixels) {
    x = p.width.take(image);
    y = p.height.take(image);
  }

  // Its inputs under a tap. They are not wanted in the padding.
  VK_DEVICE Source under(const Params& p, int tap) const {
    const int64_t column = int64_t{x} * p.stride + p.taps_across.remainder(tap) - p.padding;
    const int64_t row = int64_t{y} * p.stride + p.taps_across.quotient(tap) - p.padding;
    const bool wanted = real && 0 <= row && row < p.x.shape[1] && 0 <= column && column < p.x.shape[2];
    return {wanted ? p.x.at<char>(image, row, column) : p.x.data, wanted};
  }

  int image, y, x;
  bool real;
};

VK_DEVICE int64_t output_of(const Params& p, int column) {
  return int64_t{p.output_tiles.remainder(block_index())} * kSide + column;
}

VK_DEVICE Source weights(const Params& p, int column, int tap) {
  const int64_t output = output_of(p, column), last = p.weight.shape[0] - 1;
  return {p.weight.at<char>(min(output, last), p.taps_across.quotient(tap), p.taps_across.remainder(tap)),
          output <= last};
}

// The block's sums wait in shared memory, so that neighbouring threads write neighbouring outputs.
struct Sums {
  float values[kSide][kSide + 8];  // the padding keeps a fragment's rows on different banks
};

VK_DEVICE void finish(const Params& p, int threads) {
  const int column = thread_index() % kSide;
  const int64_t output = output_of(p, column);
  sync_block();
  if (output >= p.weight.shape[0]) return;
  const float scale = p.scale.ndim ? load(p.scale.at<float>(output)) : 1,
              bias = p.bias.ndim ? load(p.bias.at<float>(output)) : 0;
  for (int row = thread_index() / kSide; row < kSide; row += threads / kSide) {
    const Pixel pixel(p, row);
    if (!pixel.real) return;
    float sum = fmaf(load(&shared_memory<Sums>()->values[row][column]), scale, bias);
    if (p.residual.ndim)
      sum += load_float(
          p.residual.at<char>(pixel.image, pixel.y >> p.residual_shift, pixel.x >> p.residual_shift),
          p.out.dtype, output);
    sum = activate(sum, p.activation);
    if (p.shortcut.ndim)
      sum += load_float(p.shortcut.at<char>(pixel.image, pixel.y, pixel.x), p.out.dtype, output);
    store_float(p.out.at<char>(pixel.image, pixel.y, pixel.x), p.out.dtype, output, sum);
  }
}

// Each warp sums a quarter of the block's results.
template <class T>
VK_KERNEL(kThreads, 3) convolve_kernel(const Params p) {
  const Tile<kSide> stages{shared_memory<Chunk>()};
  const int top = warp_index() / 2 * 32, left = warp_index() % 2 * 32;
  Fragments<2, 4> sums = {};
  pipeline<kStages>(
      p.weight.shape[1] * p.weight.shape[2] * p.slices.value(),
      [&](int tap, int buffer) {
        const int first = p.slices.take(tap) * kSide;
        const bool inside = first + thread_index() % 8 * 8 < p.x.shape[3];  // this thread's chunk of a row
        const auto slice = [&](Source whole) {
          return Source{static_cast<const T*>(whole.row) + first, whole.wanted && inside};
        };
        stages.from(2 * kSide * buffer).fetch<kSide, kThreads>([&](int row) {
          return slice(Pixel(p, row).under(p, tap));
        });
        stages.from(2 * kSide * buffer + kSide).fetch<kSide, kThreads>([&](int column) {
          return slice(weights(p, column, tap));
        });
      },
      [&](int, int buffer) {
        add_row_products<T>(sums, stages.from(2 * kSide * buffer + top),
                            stages.from(2 * kSide * buffer + kSide + left));
      });
  sync_block();
  VK_UNROLLED (int r = 0; r < 4; ++r) {
    VK_UNROLLED (int n = 0; n < 4; ++n) {
      store_floats<2>(
          &shared_memory<Sums>()->values[top + 8 * r + fragment_row()][left + 8 * n + fragment_column()],
          {sums[r / 2][n][r % 2 * 2], sums[r / 2][n][r % 2 * 2 + 1]});
    }
  }
  finish(p, kThreads);
}

struct PlainShared {
  Panels<4, 4> operands;
  const void* rows[2 * kSide];  // of inputs, and then of weights
};

VK_KERNEL(kPlainThreads, 2) plain_convolve_kernel(const Params p) {
  PlainShared& shared = *shared_memory<PlainShared>();
  float sums[4][4] = {};
  for (int tap = 0; tap < p.weight.shape[1] * p.weight.shape[2]; ++tap) {
    if (const int i = thread_index(); i < 2 * kSide) {
      const Source found = i < kSide ? Pixel(p, i).under(p, tap) : weights(p, i - kSide, tap);
      store(shared.rows + i, found.wanted ? found.row : nullptr);
    }
    shared.operands.add(sums, p.x.shape[3], p.x.dtype, Listed{shared.rows}, p.x.dtype,
                        Listed{shared.rows + kSide});
  }
  sync_block();
  for_each_result(
      sums, [](int row, int column, float sum) { store(&shared_memory<Sums>()->values[row][column], sum); });
  finish(p, kPlainThreads);
}

void convolve(Context& context, Tensor out, Tensor x, Tensor weight, Tensor scale, Tensor bias,
              Tensor residual, Tensor shortcut, int64_t stride, int64_t padding, std::string activation) {
  const int64_t pixels = out.shape[0] * out.shape[1] * out.shape[2], tiles = ceil_div(out.shape[3], kSide);
  if (max(pixels, weight.shape[1] * weight.shape[2] * weight.shape[3]) > INT32_MAX - kSide)
    fail("convolve takes fewer than 2^31 pixels and weights of an output on a GPU; split the batch");
  const Params p{in_bytes(out),
                 in_bytes(x),
                 in_bytes(weight),
                 in_bytes(residual),
                 in_bytes(shortcut),
                 scale,
                 bias,
                 static_cast<int>(stride),
                 static_cast<int>(padding),
                 static_cast<int>(pixels),
                 residual.ndim && residual.shape[1] != out.shape[1],
                 activation_named(activation),
                 Divisor(tiles),
                 Divisor(out.shape[2]),
                 Divisor(out.shape[1]),
                 Divisor(weight.shape[2]),
                 Divisor(ceil_div(x.shape[3], kSide))};
  const int64_t blocks = ceil_div(pixels, kSide) * tiles;
  if (!suits_tensor_cores(context, x, weight))
    return launch(context, plain_convolve_kernel, blocks, kPlainThreads, sizeof(PlainShared), p);
  dispatch_narrow(x.dtype, [&](auto type) {
    launch(context, convolve_kernel<decltype(type)>, blocks, kThreads,
           kStages * 2 * kSide * Tile<kSide>::kRowBytes, p);
  });
}

const Export exported("convolve", convolve);

}  // namespace
}  // namespace vk::cuda
