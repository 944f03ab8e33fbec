// Each pixel of a strip has a vector lane, so its best text is a running maximum. The texts stream past.
#include "cpu/math.h"
#include "cpu/matrix.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "ops/text_match/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kStrip = kTileVectors * kLanes, kChunk = 64;  // of pixels, and of texts whose scores are stored

// The texts as [image][head][text][word], and their biases. The last fills up a whole tile.
template <class T>
class Texts {
 public:
  explicit Texts(const TextMatchParams& p)
      : count(round_up(p.texts.shape[1], kProductRows<T>)),
        stride(round_up(words_in<T>(p.texts.shape[3]), kLanes)),
        images_(p.texts.shape[0]),
        heads_(p.texts.shape[2]),
        rows_(images_ * heads_ * count * stride),
        biases_(count) {
    const int64_t last = p.texts.shape[1] - 1;
    parallel_for(p.threads, count, grain_for(images_ * heads_ * stride),
                 [&](int64_t begin, int64_t end, int) {
                   for (int64_t text = begin; text < end; ++text) {
                     biases_.part()[text] = p.bias.ndim ? *p.bias.at<float>(min(text, last)) : 0;
                     for (int64_t image = 0; image < images_; ++image)
                       for (int64_t head = 0; head < heads_; ++head)
                         pack_along(of(image, head) + text * stride,
                                    p.texts.at<T>(image, min(text, last), head), p.texts.shape[3]);
                   }
                 });
  }

  float* of(int64_t image, int64_t head) const {
    return rows_.part() + (min(image, images_ - 1) * heads_ + head) * count * stride;
  }
  const float* biases() const { return biases_.part(); }

  const int64_t count, stride;

 private:
  const int64_t images_, heads_;
  const cpu::Buffer rows_, biases_;
};

// Some neighbouring pixels of one image.
template <class T>
class Strip {
 public:
  Strip(const TextMatchParams& p, const Texts<T>& texts, int64_t image, int64_t first, float* panel)
      : p_(p),
        texts_(texts),
        image_(image),
        count_(min(kStrip, p.features.shape[1] * p.features.shape[2] - first)),
        panel_(panel) {
    int64_t y = first / p.features.shape[2], x = first % p.features.shape[2];
    for (int i = 0; i < kStrip; ++i) {
      y_[i] = y, x_[i] = x;
      factors_[i / kLanes][i % kLanes] = p.spread.ndim ? p.scale / spread_of(i) : p.scale;
      if (i + 1 < count_ && ++x == p.features.shape[2]) x = 0, ++y;
    }
  }

  void run(int64_t head) {
    load_panel(head);
    shift_ = Vec{};
    if (p_.shift.ndim)
      dispatch_float(p_.shift.dtype,
                     [&](auto type) { shift_ = splat(load(p_.shift.at<decltype(type)>(head), 1)[0]); });
    p_.scores.ndim ? write_all() : p_.ids.ndim ? write_best<true>(head) : write_best<false>(head);
  }

 private:
  template <class Value>
  VK_INLINE Value* at(const Tensor& x, int i, int64_t last = 0) const {
    return x.at<Value>(image_, y_[i], x_[i], last);
  }

  float spread_of(int i) const {
    Vec squares = {};
    for_vectors(p_.spread.shape[3], [&, row = at<T>(p_.spread, i)](int64_t k, auto left) {
      squares = fma(load(row + k, left), load(row + k, left), squares);
    });
    const float length = __builtin_sqrtf(sum_all(squares)[0]);
    return length < kLeastSpread ? kLeastSpread : length;
  }

  // As [word][pixel].
  void load_panel(int64_t head) const {
    constexpr int kPack = Words<T>::kPack;
    const int64_t dim = p_.features.shape[4];
    for (int first = 0; first < kStrip; first += kLanes) {
      const T* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) rows[i] = at<T>(p_.features, first + i, head);
      for (int64_t k = 0; k < words_in<T>(dim); k += kLanes) {
        Vec tile[kLanes];
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) tile[i] = Words<T>::along(rows[i] + k * kPack, dim - k * kPack);
        transpose(tile);
        VK_UNROLL
        for (int i = 0; i < kLanes; ++i) store(panel_ + (k + i) * kStrip + first, tile[i]);
      }
    }
  }

  // Calls emit(text, vector of pixels, dot products with their bias), in the order of the texts.
  template <class Emit>
  VK_INLINE void multiply(int64_t head, int64_t begin, int64_t end, Emit emit) const {
    const float *const rows = texts_.of(image_, head), *const biases = texts_.biases(), *const panel = panel_;
    const int64_t stride = texts_.stride, depth = words_in<T>(p_.features.shape[4]);
    for (int64_t text = begin; text < end; text += kProductRows<T>)
      row_product<T, kTileVectors>(rows + text * stride, stride, panel, kStrip, depth,
                                   [&](int r, int v, Vec sum) { emit(text + r, v, sum + biases[text + r]); });
  }

  VK_INLINE Vec score(Vec product, int v) const { return sigmoid(fma(product, factors_[v], shift_)); }

  template <bool kWithIds>
  __attribute__((noinline)) void write_best(int64_t head) const {
    Vec best[kTileVectors], total[kTileVectors] = {};  // a maximum would lose a NaN, and a sum keeps it
    Ints ids[kTileVectors] = {};
    for (Vec& each : best) each = splat(-kInfinity);
    multiply(head, 0, texts_.count, [&](int64_t text, int v, Vec product) {
      if (kWithIds) ids[v] = product > best[v] ? Ints{} + static_cast<int32_t>(text) : ids[v];
      best[v] = maximum(product, best[v]), total[v] += product;
    });
    for (int v = 0; v < kTileVectors; ++v) best[v] = score(total[v] == total[v] ? best[v] : total[v], v);
    if (p_.best.ndim)
      dispatch_float(p_.best.dtype, [&](auto type) {
        decltype(type) rounded[kStrip];
        for (int v = 0; v < kTileVectors; ++v) store(rounded + v * kLanes, best[v]);
        for (int i = 0; i < count_; ++i) *at<decltype(type)>(p_.best, i, head) = rounded[i];
      });
    for (int i = 0; kWithIds && i < count_; ++i) {
      const int64_t id = p_.first_id + ids[i / kLanes][i % kLanes];
      p_.ids.dtype == DType::int32 ? *at<int32_t>(p_.ids, i, head) = id : *at<int64_t>(p_.ids, i, head) = id;
    }
  }

  __attribute__((noinline)) void write_all() const {
    Vec products[kChunk][kTileVectors] = {};
    const int64_t texts = p_.texts.shape[1];
    float* rows[kStrip];
    for (int i = 0; i < kStrip; ++i) rows[i] = at<float>(p_.scores, i);  // spare lanes repeat the last pixel
    for (int64_t first = 0; first < texts; first += kChunk) {
      multiply(0, first, min(first + kChunk, texts_.count),
               [&](int64_t text, int v, Vec product) { products[text - first][v] = product; });
      for (int i = 0; i < count_; ++i) prefetch(rows[i] + first + kChunk, kChunk * sizeof(float));
      for (int v = 0; v * kLanes < count_; ++v)
        for (int64_t text = first; text < min(first + kChunk, texts); text += kLanes) {
          Vec tile[kLanes];
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) tile[i] = score(products[text - first + i][v], v);
          transpose(tile);
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) store(rows[v * kLanes + i] + text, tile[i], texts - text);
        }
    }
  }

  const TextMatchParams& p_;
  const Texts<T>& texts_;
  const int64_t image_, count_;
  float* const panel_;
  int64_t y_[kStrip], x_[kStrip];
  Vec factors_[kTileVectors], shift_;
};

}  // namespace

void text_match(const TextMatchParams& p) {
  const int64_t* const shape = p.features.shape;
  const int64_t strips = ceil_div(shape[1] * shape[2], kStrip);
  if (!shape[0] || !strips) return;
  dispatch_float(p.features.dtype, [&](auto type) {
    const Texts<decltype(type)> texts(p);
    const cpu::Buffer panels(texts.stride * kStrip, p.threads);
    const int64_t grain = grain_for(texts.count * shape[3] * shape[4] * kTileVectors);
    parallel_for(p.threads, shape[0] * strips, grain, [&](int64_t begin, int64_t end, int thread) {
      const MatrixUnit<Words<decltype(type)>> unit;
      for (int64_t item = begin; item < end; ++item) {
        Strip strip(p, texts, item / strips, item % strips * kStrip, panels.part(thread));
        for (int64_t head = 0; head < shape[3]; ++head) strip.run(head);
      }
    });
  });
}

}  // namespace vk::VK_ISA
