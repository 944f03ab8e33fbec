// A block takes a span of pixels, 64 at a step. Around the GEMM, a thread has four channels of each half
// of a pixel, which are the ones that RoPE mixes. A second kernel adds up the blocks' sums.
#include "cuda/divisor.h"
#include "cuda/plain_product.h"
#include "cuda/tile.h"
#include "ops/pixel_linear/cuda_activation.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = kPlainThreads, kWarps = kThreads / 32, kHalf = kMapChannels / 2;
constexpr int kRounds = 4, kStepPixels = 16 * kRounds, kSpanPixels = 8 * kStepPixels;

struct Params {
  Tensor moments, out, x, residual, weight, stem, turns;
  GroupNorm norm;
  double* sums;  // [spans, groups, 2]
  int pixels, spans;
  Divisor width;
};

using Four = Pack<float, 4>;

struct Sums {
  float values[kStepPixels][kMapChannels + 8];  // the padding keeps a fragment's rows on different banks
};

// The weight stays in shared memory, and each warp sums 32 pixels by 32 outputs.
template <class T>
struct TensorProduct {
  static constexpr int kBlocks = 2;
  static constexpr int kSharedBytes =
      sizeof(Sums) + (kMapChannels + kStepPixels) * Tile<kMapChannels>::kRowBytes;

  const Tile<kMapChannels> weights{shared_memory<Chunk>() + sizeof(Sums) / sizeof(Chunk)};
  const Tile<kMapChannels> inputs = weights.from(kMapChannels);

  VK_DEVICE explicit TensorProduct(const Params& p) {
    weights.fetch<kMapChannels, kThreads>([&](int row) { return Source{p.weight.at<T>(row), true}; });
    commit_copies();
  }

  VK_DEVICE void begin() const {}

  VK_DEVICE void put(int row, int channel, const Four& values) const {
    store_floats<4>(reinterpret_cast<T*>(inputs.at(row, channel / 8)) + channel % 8, values);
  }

  VK_DEVICE void multiply(const Params&) const {
    const int top = warp_index() / 4 * 32, left = warp_index() % 4 * 32;
    wait_copies<0>();
    sync_block();
    Fragments<2, 4> sums = {};
    add_row_products<T>(sums, inputs.from(top), weights.from(left));
    VK_UNROLLED (int r = 0; r < 4; ++r) {
      VK_UNROLLED (int n = 0; n < 4; ++n) {
        store_floats<2>(
            &shared_memory<Sums>()->values[top + 8 * r + fragment_row()][left + 8 * n + fragment_column()],
            {sums[r / 2][n][r % 2 * 2], sums[r / 2][n][r % 2 * 2 + 1]});
      }
    }
  }
};

// The whole weight in float32 would not fit every card, so it passes through in panels. The sums take the
// place of the inputs.
struct PlainProduct {
  struct Shared {
    Panel<kStepPixels, 32> inputs[kMapChannels / 32];
    Panel<kMapChannels, 32> weights;
  };

  static constexpr int kBlocks = 1, kSharedBytes = sizeof(Shared);

  Shared& shared = *shared_memory<Shared>();

  VK_DEVICE explicit PlainProduct(const Params&) {}

  VK_DEVICE void begin() const { sync_block(); }

  VK_DEVICE void put(int row, int channel, const Four& values) const {
    store_floats<4>(&shared.inputs[channel / 32].values[row][channel % 32], values);
  }

  VK_DEVICE void multiply(const Params& p) const {
    const int size = p.weight.element_size();
    float sums[kRounds][kMapChannels / 16] = {};
#pragma unroll 1
    for (int first = 0; first < kMapChannels; first += 32) {
      shared.weights.fill(p.weight.dtype,
                          [&](int row, int k) { return Element{p.weight.at<char>(row * size), first + k}; });
      sync_block();
      add_panel_products(sums, shared.inputs[first / 32], shared.weights);
      sync_block();
    }
    for_each_result(sums, [](int row, int column, float sum) {
      store(&shared_memory<Sums>()->values[row][column], sum);
    });
  }
};

VK_DEVICE int channel_of(int half) { return half * kHalf + 4 * plain_column(); }

struct Pixel {
  // Past the end, it stands for the last one.
  VK_DEVICE Pixel(const Params& p, int first, int round)
      : y(first + 16 * round + plain_row()), real(y < p.pixels) {
    y = min(y, p.pixels - 1);
    x = p.width.take(y);
  }

  int y, x;
  bool real;
};

// A thread's channels of a map at one step, in flight until they are read. Colours are only loaded then.
template <class T>
class Fetched {
 public:
  VK_DEVICE Fetched(const Params& p, const Tensor& map, int first, bool wanted) {
    VK_UNROLLED (int round = 0; round < kRounds; ++round) {
      const Pixel at(p, first, round);
      VK_UNROLLED (int half = 0; half < 2; ++half) {
        loaded_[round][half] = {map.at<T>(at.y, at.x) + channel_of(half),
                                wanted && at.real && map.shape[2] == kMapChannels};
      }
    }
  }

  VK_DEVICE Four read(const Params& p, const Tensor& map, const Pixel& at, int round, int half) const {
    Four values;
    VK_UNROLLED (int i = 0; i < 4; ++i) values[i] = loaded_[round][half][i];
    if (map.shape[2] != kStemInputs) return values;
    VK_UNROLLED (int c = 0; c < kStemInputs; ++c) {
      const float colour = load(map.at<float>(at.y, at.x) + c);
      const Four weights = load_pack<4>(p.stem.at<float>(c) + channel_of(half));
      VK_UNROLLED (int i = 0; i < 4; ++i) values[i] = fmaf(colour, weights[i], values[i]);
    }
    return values;
  }

 private:
  Loaded<T, 4> loaded_[kRounds][2];
};

VK_DEVICE void rotate(const Params& p, const Pixel& at, Four (&values)[2]) {
  const Four given[] = {values[0], values[1]};
  VK_UNROLLED (int half = 0; half < 2; ++half) {
    const auto table = [&](int place, int axis, int kind) {
      return load_pack<4>(p.turns.at<float>(place, axis, kind) + channel_of(half));
    };
    const Four row_cos = table(at.y, 0, 0), row_sin = table(at.y, 0, 1);
    const Four cos = table(at.x, 1, 0), sin = table(at.x, 1, 1);
    VK_UNROLLED (int i = 0; i < 4; ++i) {
      const float crossed = half ? given[0][i] : -given[1][i];
      values[half][i] = fmaf(given[half][i], fmaf(row_cos[i], cos[i], -row_sin[i] * sin[i]),
                             crossed * fmaf(row_sin[i], cos[i], row_cos[i] * sin[i]));
    }
  }
}

// What a thread has written of one group, as distances from the first value.
struct Spread {
  float pivot = 0, distances = 0, squared = 0;

  VK_DEVICE void add(const Four& values, bool first) {
    if (first) pivot = values[0];
    float sum = 0, squares = 0;
    VK_UNROLLED (int i = 0; i < 4; ++i) {
      sum += values[i] - pivot, squares = fmaf(values[i] - pivot, values[i] - pivot, squares);
    }
    distances += sum, squared += squares;
  }
};

VK_DEVICE void store_block_sums(const Params& p, const Spread (&spreads)[2], int count) {
  double* const shares = shared_memory<double>();  // [warps, groups, 2]
  sync_block();
  VK_UNROLLED (int half = 0; half < 2; ++half) {
    PowerSums mine{};
    mine.add(count, spreads[half].pivot, spreads[half].distances, spreads[half].squared);
    VK_UNROLLED (int power = 0; power < 2; ++power) {
      double sum = warp_reduce<Sum>(power ? mine.squares : mine.values, 4);
      sum += shuffle_xor(sum, 16);
      if (lane_index() < 16 && lane_index() % 4 == 0)
        store(shares + (warp_index() * kMapGroups + channel_of(half) / kGroupChannels) * 2 + power, sum);
    }
  }
  sync_block();
  if (thread_index() >= 2 * kMapGroups) return;
  double total = 0;
  VK_UNROLLED (int warp = 0; warp < kWarps; ++warp)
    total += load(shares + warp * 2 * kMapGroups + thread_index());
  store(p.sums + int64_t{block_index()} * 2 * kMapGroups + thread_index(), total);
}

template <class T, class Product>
VK_KERNEL(kThreads, Product::kBlocks) pixel_linear_kernel(const Params p) {
  if (Product::kSharedBytes > kMostSharedBytes)
    return;  // never launched on such a card, where it would spill
  const Product product(p);
  const int begin = block_index() * kSpanPixels, end = min(p.pixels, begin + kSpanPixels);
  const bool normed = p.norm.moments.ndim;
  NormedSilu<T> activate[2] = {};
  VK_UNROLLED (int half = 0; half < 2; ++half) {
    if (normed) activate[half] = {p.norm, channel_of(half)};
  }
  Spread spreads[2];
  Fetched<T> inputs(p, p.x, begin, true);
#pragma unroll 1
  for (int first = begin; first < end; first += kStepPixels) {
    product.begin();
    VK_UNROLLED (int round = 0; round < kRounds; ++round) {
      VK_UNROLLED (int half = 0; half < 2; ++half) {
        Four values = inputs.read(p, p.x, Pixel(p, first, round), round, half);
        VK_UNROLLED (int i = 0; i < 4; ++i) values[i] = normed ? activate[half](values[i], i) : values[i];
        product.put(16 * round + plain_row(), channel_of(half), values);
      }
    }
    const Fetched<T> residual(p, p.residual, first, true);
    product.multiply(p);
    inputs = {p, p.x, first + kStepPixels, first + kStepPixels < end};
    sync_block();
    VK_UNROLLED (int round = 0; round < kRounds; ++round) {
      const Pixel at(p, first, round);
      if (!at.real) break;
      Four values[2];
      VK_UNROLLED (int half = 0; half < 2; ++half) {
        const Four sums =
            load_pack<4>(&shared_memory<Sums>()->values[16 * round + plain_row()][channel_of(half)]);
        values[half] = residual.read(p, p.residual, at, round, half);
        VK_UNROLLED (int i = 0; i < 4; ++i) values[half][i] += sums[i];
      }
      if (p.turns.ndim) rotate(p, at, values);
      VK_UNROLLED (int half = 0; half < 2; ++half) {
        store_floats<4>(p.out.at<T>(at.y, at.x) + channel_of(half), values[half]);
        VK_UNROLLED (int i = 0; i < 4; ++i) values[half][i] = widen(narrow<T>(values[half][i]));
        spreads[half].add(values[half], first == begin && round == 0);
      }
    }
  }
  store_block_sums(p, spreads, 4 * ((end - begin + 15 - plain_row()) / 16));
}

// A block for each group.
VK_KERNEL(kThreads, 1) moments_kernel(const Params p) {
  PowerSums total{};
#pragma unroll 4
  for (int span = thread_index(); span < p.spans; span += kThreads) {
    const double* const sums = p.sums + (int64_t{span} * kMapGroups + block_index()) * 2;
    total.add({load(sums), load(sums + 1)});
  }
  total.values = block_reduce<Sum, kThreads>(total.values, shared_memory<double>());
  total.squares = block_reduce<Sum, kThreads>(total.squares, shared_memory<double>());
  if (thread_index()) return;
  store(p.moments.at<float>(0, block_index()), total.mean(double{kGroupChannels} * p.pixels));
  store(p.moments.at<float>(1, block_index()), total.variance(double{kGroupChannels} * p.pixels));
}

void pixel_linear(Context& context, Tensor found, Tensor into, Tensor x, Tensor weight, Tensor moments,
                  Tensor gain, Tensor bias, double eps, Tensor residual, Tensor stem, Tensor turns) {
  const int64_t pixels = into.shape[0] * into.shape[1], spans = ceil_div(pixels, kSpanPixels);
  if (pixels > INT32_MAX - 2 * kSpanPixels) fail("pixel_linear takes fewer than 2^31 pixels on a GPU");
  const auto unless_colours = [](const Tensor& map) { return map.shape[2] == kStemInputs ? Tensor{} : map; };
  expect_aligned_maps(into, unless_colours(x), unless_colours(residual), stem, turns);
  double* const sums = context.workspace<double>(spans * kMapGroups * 2);
  if (!sums) return;
  const GroupNorm norm{moments, gain, bias, static_cast<float>(eps)};
  const Params p{found,
                 into,
                 x,
                 residual,
                 weight,
                 stem,
                 turns,
                 norm,
                 sums,
                 static_cast<int>(pixels),
                 static_cast<int>(spans),
                 Divisor(into.shape[1])};
  if (suits_tensor_cores(context, weight) && TensorProduct<Half>::kSharedBytes <= context.card.shared_bytes) {
    dispatch_narrow(weight.dtype, [&](auto type) {
      using Product = TensorProduct<decltype(type)>;
      launch(context, pixel_linear_kernel<decltype(type), Product>, spans, kThreads, Product::kSharedBytes,
             p);
    });
  } else {
    dispatch_float(weight.dtype, [&](auto type) {
      launch(context, pixel_linear_kernel<decltype(type), PlainProduct>, spans, kThreads,
             PlainProduct::kSharedBytes, p);
    });
  }
  launch(context, moments_kernel, kMapGroups, kThreads, kWarps * sizeof(double), p);
}

const Export exported("pixel_linear", pixel_linear);

}  // namespace
}  // namespace vk::cuda
