// A block takes 64 pixels of one head past all the texts, 64 at a time. Each thread keeps the best of its
// own.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/plain_product.h"
#include "cuda/tile.h"
#include "ops/text_match/params.h"

namespace vk::cuda {
namespace {

constexpr int kSide = 64, kThreads = 128, kStages = 4, kSlice = 32;

struct Params : TextMatch {  // all but the bias in bytes
  int pixels, count;         // of an image, and of the texts
  Divisor width, heads, strips, slices;
};

struct Block {
  VK_DEVICE explicit Block(const Params& p) : image(block_index()) {
    head = p.heads.take(image);
    first = p.strips.take(image) * kSide;
  }

  // Rows past the last pixel repeat it.
  VK_DEVICE char* at(const Params& p, const Tensor& x, int row, int last) const {
    const int pixel = min(first + row, p.pixels - 1);
    return row_at(x, image, p.width.quotient(pixel), p.width.remainder(pixel), last);
  }

  VK_DEVICE const char* text(const Params& p, int index) const {
    return row_at(p.texts, p.texts.shape[0] > 1 ? image : 0, min(index, p.count - 1), head);
  }

  int image, head, first;
};

// What a thread knows of a pixel, whose texts it shares with kLanes - 1 neighbours.
template <int kLanes>
class Row {
 public:
  VK_DEVICE void start(const Params& p, const Block& block, int row) {
    row_ = row, factor_ = p.scale, best_ = -kInfinity, text_ = 0;
    shift_ = p.shift.ndim ? load_float(p.shift.data, p.shift.dtype, block.head) : 0;
    scores_ = p.scores.ndim && block.first + row < p.pixels ? block.at(p, p.scores, row, 0) : nullptr;
    if (!p.spread.ndim) return;
    float squares = 0;
    for (int i = thread_index() % kLanes; i < p.spread.shape[3]; i += kLanes) {
      const float value = load_float(block.at(p, p.spread, row, 0), p.spread.dtype, i);
      squares = fmaf(value, value, squares);
    }
    const float length = sqrtf(warp_reduce<Sum>(squares, kLanes));
    factor_ /= length < kLeastSpread ? kLeastSpread : length;
  }

  template <bool kAll>
  VK_DEVICE void meet(int text, float product) {
    if constexpr (kAll) {
      if (scores_) store(static_cast<float*>(scores_) + text, score(product));
    } else if (product > best_ || product != product) {
      best_ = product, text_ = text;
    }
  }

  VK_DEVICE void finish(const Params& p, const Block& block) const {
    const uint64_t rank = best_ != best_ ? ~0u : rank_of(best_);
    const uint64_t winner = warp_reduce<Max>(rank << 32 | ~static_cast<uint32_t>(text_), kLanes);
    if (thread_index() % kLanes || block.first + row_ >= p.pixels) return;
    if (p.best.ndim)
      store_float(block.at(p, p.best, row_, block.head), p.best.dtype, 0, score(ranked_value(winner >> 32)));
    if (!p.ids.ndim) return;
    void* const to = block.at(p, p.ids, row_, block.head);
    const int64_t id = p.first_id + ~static_cast<uint32_t>(winner);
    p.ids.dtype == DType::int32 ? store(static_cast<int32_t*>(to), id) : store(static_cast<int64_t*>(to), id);
  }

 private:
  VK_DEVICE float score(float product) const { return sigmoid(fmaf(product, factor_, shift_)); }

  void* scores_;
  float factor_, shift_, best_;
  int row_, text_;
};

VK_DEVICE float bias_of(const Params& p, int text) {
  return p.bias.ndim && text < p.count ? load(p.bias.at<float>() + text) : 0;
}

// A warp has 16 of the pixels.
template <class T, bool kAll>
VK_KERNEL(kThreads, 3) text_match_kernel(const Params p) {
  const Block block(p);
  const Tile<kSlice> stages{shared_memory<Chunk>()};
  Row<4> rows[2];
  VK_UNROLLED (int r = 0; r < 2; ++r) rows[r].start(p, block, 16 * warp_index() + 8 * r + fragment_row());
  Fragments<1, kSide / 8> sums = {};
  pipeline<kStages>(
      ceil_div(p.count, kSide) * p.slices.value(),
      [&](int tile, int buffer) {
        const int first = p.slices.take(tile) * kSlice;
        const bool inside = first + thread_index() % 4 * 8 < p.features.shape[4];  // this thread's chunk
        stages.from(2 * kSide * buffer).fetch<kSide, kThreads>([&](int row) {
          return Source{block.at(p, p.features, row, block.head) + first * sizeof(T), inside};
        });
        stages.from(2 * kSide * buffer + kSide).fetch<kSide, kThreads>([&](int column) {
          return Source{block.text(p, tile * kSide + column) + first * sizeof(T), inside};
        });
      },
      [&](int tile, int buffer) {
        add_row_products<T>(sums, stages.from(2 * kSide * buffer + 16 * warp_index()),
                            stages.from(2 * kSide * buffer + kSide));
        if (p.slices.take(tile) + 1 < p.slices.value()) return;
        float biases[kSide / 4];
        const auto text = [&](int i) { return tile * kSide + i / 2 * 8 + fragment_column() + i % 2; };
        VK_UNROLLED (int i = 0; i < kSide / 4; ++i) biases[i] = bias_of(p, text(i));
        VK_UNROLLED (int i = 0; i < kSide / 4; ++i) {
          VK_UNROLLED (int r = 0; r < 2; ++r) {
            float& sum = sums[0][i / 2][2 * r + i % 2];
            if (text(i) < p.count) rows[r].meet<kAll>(text(i), sum + biases[i]);
            sum = 0;
          }
        }
      });
  if (!kAll) rows[0].finish(p, block), rows[1].finish(p, block);
}

struct PlainShared {
  Panels<4, 4> operands;
  const void* rows[kSide];
};

template <bool kAll>
VK_KERNEL(kPlainThreads, 2) plain_text_match_kernel(const Params p) {
  PlainShared& shared = *shared_memory<PlainShared>();
  const Block block(p);
  if (const int i = thread_index(); i < kSide) store(shared.rows + i, block.at(p, p.features, i, block.head));
  Row<16> rows[4];
  VK_UNROLLED (int r = 0; r < 4; ++r) rows[r].start(p, block, plain_row() + 16 * r);
  for (int first = 0; first < p.count; first += kSide) {
    float sums[4][4] = {};
    shared.operands.add(sums, p.features.shape[4], p.features.dtype, Listed{shared.rows}, p.texts.dtype,
                        [&](int column, int k) { return Element{block.text(p, first + column), k}; });
    VK_UNROLLED (int c = 0; c < 4; ++c) {
      const int text = first + plain_column() + 16 * c;
      const float bias = bias_of(p, text);
      VK_UNROLLED (int r = 0; r < 4; ++r) {
        if (text < p.count) rows[r].meet<kAll>(text, sums[r][c] + bias);
      }
    }
  }
  VK_UNROLLED (int r = 0; r < 4; ++r) {
    if (!kAll) rows[r].finish(p, block);
  }
}

template <bool kAll>
void start_for(Context& context, const TextMatch& given) {
  const int64_t* const shape = given.features.shape;
  const int pixels = shape[1] * shape[2], strips = ceil_div(pixels, kSide), count = given.texts.shape[1];
  const int64_t blocks = shape[0] * strips * shape[3], slices = ceil_div(shape[4], kSlice);
  Params p{given, pixels, count, Divisor(shape[2]), Divisor(shape[3]), Divisor(strips), Divisor(slices)};
  for (Tensor* x : {&p.features, &p.texts, &p.spread, &p.best, &p.ids, &p.scores}) *x = in_bytes(*x);
  if (!suits_tensor_cores(context, given.features, given.texts))
    return launch(context, plain_text_match_kernel<kAll>, blocks, kPlainThreads, sizeof(PlainShared), p);
  dispatch_narrow(given.features.dtype, [&](auto type) {
    launch(context, text_match_kernel<decltype(type), kAll>, blocks, kThreads,
           kStages * 2 * kSide * Tile<kSlice>::kRowBytes, p);
  });
}

void text_match(Context& context, const TextMatch& match) {
  match.scores.ndim ? start_for<true>(context, match) : start_for<false>(context, match);
}

using Ops = TextMatchOps<Context&, text_match>;

const Export exports[] = {{"max_sigmoid_attention", Ops::max_sigmoid_attention},
                          {"best_texts", Ops::best_texts},
                          {"class_scores", Ops::class_scores},
                          {"best_class", Ops::best_class}};

}  // namespace
}  // namespace vk::cuda
