// A band is the rows of a mask that blend the same two rows of logits, and a word is 64 of its columns. Only
// the words on a mask's outline are computed; the logits alone settle the others, for the whole band.
#include "cpu/bits.h"
#include "cpu/parallel.h"
#include "ops/binarize_masks/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kWord = 64, kVectors = kWord / kLanes;

struct Word {
  Ints offsets[kVectors];  // of each lane's first tap, from its vector's start
  Vec weights[kVectors];
  int starts[kVectors], end;  // its taps are in [starts[0], end)
  uint64_t inside;            // the bits that are no padding
};

// A word's two rows of logits, resized across.
struct Outline {
  Vec upper[kVectors], lower[kVectors];
  int64_t word;
};

template <class Item>
constexpr int64_t kFloatsIn = sizeof(Item) / sizeof(float);

class Binarizer {
 public:
  explicit Binarizer(const BinarizeMasksParams& p)
      : p_(p),
        packed_(p.out.dtype == DType::uint8),
        across_(p.logits.shape[2], p.width),
        down_(p.logits.shape[1], p.out.shape[1]),
        word_count_(ceil_div(p.width, kWord)),
        words_(word_count_ * kFloatsIn<Word>),
        tops_(p.out.shape[1] + 1),
        sources_(p.logits.shape[2] + kLanes + 1, 2 * p.threads),
        outlines_(word_count_ * kFloatsIn<Outline>, p.threads),
        lines_(word_count_ * kWord / sizeof(float), p.threads) {
    for (int64_t i = 0; i < word_count_; ++i) plan(words()[i], i * kWord);
    for (int y = 0; y < p.out.shape[1]; ++y)
      if (y == 0 || down_.tap(y).first != down_.tap(y - 1).first) tops()[bands_++] = y;
    tops()[bands_] = p.out.shape[1];
  }

  void run() const {
    const int64_t grain = grain_for(p_.out.shape[1] * p_.out.shape[2] / bands_ + p_.logits.shape[2]);
    parallel_for(p_.threads, p_.out.shape[0] * bands_, grain, [&](int64_t begin, int64_t end, int thread) {
      float *upper = sources_.part(2 * thread), *lower = sources_.part(2 * thread + 1);
      for (int64_t item = begin, held = -1; item < end; ++item) {
        const int64_t instance = item / bands_, band = item % bands_, row = down_.tap(tops()[band]).first;
        if (band && held == row) {
          float* const spare = upper;
          upper = lower, lower = spare;
        } else {
          load_source(upper, instance, row);
        }
        load_source(lower, instance, held = down_.second(row));
        fill_band(instance, band, upper, lower, thread);
      }
    });
  }

 private:
  VK_INLINE Word* words() const { return reinterpret_cast<Word*>(words_.part()); }
  VK_INLINE int* tops() const { return reinterpret_cast<int*>(tops_.part()); }

  void plan(Word& word, int64_t first) const {
    const auto tap = [&](int column) { return across_.tap(min(first + column, p_.width - 1)); };
    word.inside = 0;
    for (int bit = 0; bit < kWord; ++bit) {
      const int v = bit / kLanes, column = packed_ ? bit ^ 7 : bit;  // a byte starts at its highest bit
      word.starts[v] = tap(bit & -max(8, kLanes)).first;
      word.offsets[v][bit % kLanes] = tap(column).first - word.starts[v];
      word.weights[v][bit % kLanes] = tap(column).weight;
      word.inside |= uint64_t{first + column < p_.width} << bit;
    }
    word.end = across_.second(tap(kWord - 1).first) + 1;
  }

  // The last logit is repeated, as the last pixels' second tap and for whole vectors to be read.
  void load_source(float* to, int64_t instance, int64_t row) const {
    const int64_t columns = p_.logits.shape[2];
    dispatch_float(p_.logits.dtype,
                   [&](auto type) { load_row(to, p_.logits.at<decltype(type)>(instance, row), columns); });
    store(to + columns, splat(to[columns - 1]));
  }

  static VK_INLINE Vec blend(Vec first, Vec second, Vec weight) {
    return fma(weight, second, (1.0f - weight) * first);
  }

  VK_INLINE void resize_across(Vec* to, const float* source, const Word& word) const {
    const bool near = kLanes >= 8 && across_.scale <= 1;
    for (int v = 0; v < kVectors; ++v) {
      const float* from = source + word.starts[v];
      to[v] = blend(gather(from, word.offsets[v], near), gather(from + across_.step, word.offsets[v], near),
                    word.weights[v]);
    }
  }

  VK_INLINE void put(uint8_t* line, int64_t word, uint64_t bits) const {
    if (!packed_) return store_bools(line + kWord * word, bits);
    memcpy(line + sizeof bits * word, &bits, sizeof bits);
  }

  void fill_band(int64_t instance, int64_t band, const float* upper, const float* lower, int thread) const {
    uint8_t* const line = reinterpret_cast<uint8_t*>(lines_.part(thread));
    Outline *const outlines = reinterpret_cast<Outline*>(outlines_.part(thread)), *end = outlines;
    const Vec low = splat(p_.cut.low), high = splat(p_.cut.high), cut = splat(p_.cut.logit);
    for (int64_t i = 0; i < word_count_; ++i) {
      const Word& word = words()[i];
      uint32_t some = 0, all = kEveryLane;
      for (int x = word.starts[0]; x < word.end; x += kLanes) {
        const Vec a = load(upper + x), b = load(lower + x);
        some |= greater_bits(a, low) | greater_bits(b, low);
        // Infinity is not sure to be inside, since a weight of 0 makes it NaN. So does adding that product.
        all &= greater_bits(fma(a, Vec{}, a), high) & greater_bits(fma(b, Vec{}, b), high);
      }
      if (!some || all == kEveryLane) {
        put(line, i, some ? word.inside : 0);
      } else {
        resize_across(end->upper, upper, word);
        resize_across(end->lower, lower, word);
        end++->word = i;
      }
    }
    for (int y = tops()[band]; y < tops()[band + 1]; ++y) {
      const Vec weight = splat(down_.tap(y).weight);
      for (const Outline* outline = outlines; outline < end; ++outline) {
        uint64_t bits = 0;
        VK_UNROLL
        for (int v = 0; v < kVectors; ++v)
          bits |= uint64_t{greater_bits(blend(outline->upper[v], outline->lower[v], weight), cut)}
                  << v * kLanes;
        put(line, outline->word, bits & words()[outline->word].inside);
      }
      memcpy(p_.out.at<uint8_t>(instance, y), line, p_.out.shape[2]);
    }
  }

  const BinarizeMasksParams& p_;
  const bool packed_;
  const Axis across_, down_;
  const int64_t word_count_;
  const cpu::Buffer words_, tops_;                // tops: each band's first row, and then the height
  const cpu::Buffer sources_, outlines_, lines_;  // of each thread
  int64_t bands_ = 0;
};

}  // namespace

void binarize_masks(const BinarizeMasksParams& p) { Binarizer(p).run(); }

}  // namespace vk::VK_ISA
