// Any convolution or linear layer as one product, whose rows are the pixels' windows.
//
// A block of the weight is transposed into the second-level cache, and strips of a few rows pass by it. A
// strip is read where it lies in x, unless it must be widened or reaches into the padding.
#pragma once

#include "cpu/parallel.h"
#include "ops/convolve/windows.h"

namespace vk::VK_ISA {

constexpr int kStripRows = 6, kPanelVectors = kRegisters / 8;  // a register tile

struct Strip {
  const char* rows[kStripRows];
  const Run *runs, *end;
  int64_t ahead;                    // bytes from a row to the same row of the next strip
  const float* affine[kStripRows];  // for bytes: a row's values are its bytes * affine[0] + affine[1]
};

// Starts sums [kStripRows][Vectors], or adds to them. A panel is [word][Vectors].
template <class Dot, int Vectors>
__attribute__((noinline)) void multiply_strip(Vec* to, const Strip& strip, const Vec* panel, bool first) {
  constexpr int kLine = kCacheLine / sizeof(float);
  Vec sums[kStripRows][Vectors] = {};
  const int64_t ahead = strip.ahead;
  for (const Run* run = strip.runs; run < strip.end; ++run) {
    int64_t at = run->offset * (sizeof(float) / Dot::kPack);
    const auto step = [&] {
      Vec columns[Vectors];
      VK_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        columns[v] = panel[v];
        if (v * sizeof(Vec) % kCacheLine == 0) __builtin_prefetch(panel + v + 8 * Vectors);
      }
      VK_UNROLL
      for (int r = 0; r < kStripRows; ++r) {
        const Vec word = (Vec)(Bits{} + load_raw<uint32_t>(strip.rows[r] + at));
        VK_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] = Dot::multiply_add(word, columns[v], sums[r][v]);
      }
      at += sizeof(float), panel += Vectors;
    };
    int64_t words = ceil_div(run->count, Dot::kPack);
    for (; words >= kLine; words -= kLine) {
      VK_UNROLL
      for (const char* row : strip.rows) prefetch(row + at + ahead, kCacheLine);
      _Pragma("GCC unroll 4") for (int k = 0; k < kLine; ++k) step();
    }
    for (; words; --words) step();
  }
  VK_UNROLL
  for (int i = 0; i < kStripRows * Vectors; ++i) {
    Vec sum = sums[i / Vectors][i % Vectors];
    if constexpr (Dot::kPack == 4) {
      const float* affine = strip.affine[i / Vectors];
      sum = fma(to_floats((Ints)sum), splat(affine[0]), panel[i % Vectors] * affine[1]);
    }
    to[i] = first ? sum : sum + to[i];
  }
}

// Of x's type X, the weight's W and the output's T. `affine` is [rows, 2], for words of bytes.
template <class Dot, class X, class W, class T>
class Product {
 public:
  explicit Product(const ConvolveParams& p, const float* affine = nullptr)
      : p_(p),
        affine_(affine),
        grid_{p.out.shape[0], p.out.shape[1], p.out.shape[2]},
        windows_(p, kDeepest * kPack),
        words_(round_up(ceil_div(windows_.deepest(), kPack), kLanes)),
        vectors_(ceil_div(p.out.shape[3], kLanes)),
        width_(ceil_div(vectors_, ceil_div(vectors_, kPanelVectors))),
        in_place_(sizeof(X) * kPack == sizeof(float) && p.x.shape[3] % kPack == 0),
        ahead_(kStripRows * p.stride * p.x.strides[2]) {}

  // An item is a band of rows and a block of panels.
  void run() const {
    const int64_t rows = grid_.rows(), panels = ceil_div(vectors_, width_), threads = p_.threads;
    const bool sliced = windows_.slices() > 1, tall = rows > kTallest;
    int64_t most = max(1, cpu::cache_bytes() * 3 / 8 / (words_ * width_ * sizeof(Vec)));
    // Each band may transpose its block again, so a short product is shared out by its outputs.
    if (!tall) most = ceil_div(panels, round_up(ceil_div(panels, most), threads));
    const int64_t across = ceil_div(panels, most), block = ceil_div(panels, across);
    int64_t down = ceil_div(rows, tall && !sliced ? kShortest : kTallest);
    while (down * across % threads && down * across < 8 * threads && rows > kShortest * down) ++down;
    const int64_t height = round_up(ceil_div(rows, down), kStripRows), bands = ceil_div(rows, height);
    const int64_t weights = block * panel_size(), sums = sliced ? height * block * width_ : 0;
    const cpu::Buffer memory((1 + weights + sums) * kLanes + kSpareRows * spare_stride(), threads);
    const auto held = [&](int thread) -> int64_t& {
      return *reinterpret_cast<int64_t*>(memory.part(thread));
    };
    for (int thread = 0; thread < threads; ++thread) held(thread) = -1;

    parallel_for(threads, bands * across, 1, [&](int64_t begin, int64_t end, int thread) {
      Vec* const own = reinterpret_cast<Vec*>(memory.part(thread)) + 1;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = i % bands * height, vector = i / bands * block * width_;
        const Item item{row,
                        min(rows, row + height),
                        vector,
                        min(vectors_, vector + block * width_),
                        own,
                        own + weights,
                        reinterpret_cast<float*>(own + weights + sums)};
        for (int64_t s = 0; s < windows_.slices(); ++s) {
          if (sliced || held(thread) != vector) load_weights(item, windows_.slice(s));
          multiply(item, s);
        }
        held(thread) = vector;
      }
    });
  }

 private:
  static constexpr int kPack = Dot::kPack, kSpareRows = max(kLanes, kStripRows);
  static constexpr int kDeepest = kLanes == 16 ? 1024 : 512;  // words of a slice
  static constexpr int kShortest = 96, kTallest = 1152;       // rows of a band

  // With one thread's memory for it.
  struct Item {
    int64_t first_row, end_row, first_vector, end_vector;
    Vec *weights, *sums;
    float* spare;  // kSpareRows, for a gathered strip or a vector of weights
  };

  int64_t panel_size() const { return (words_ + 1) * width_; }
  int64_t spare_stride() const { return words_ + 3 * 16; }  // room to overrun, and rows in different sets

  __attribute__((noinline)) void load_weights(const Item& item, const Slice& slice) const {
    const int64_t words = ceil_div(slice.count, kPack);
    Vec* panel = item.weights;
    for (int64_t first = item.first_vector; first < item.end_vector; first += width_, panel += panel_size()) {
      const int64_t width = min(width_, item.end_vector - first);
      for (int64_t v = 0; v < width; ++v) {
        const W* rows[kLanes];
        for (int i = 0; i < kLanes; ++i)
          rows[i] = weight_row(item.spare + i * spare_stride(), (first + v) * kLanes + i, slice);
        const int64_t next = kLanes * p_.weight.strides[0];
        [[maybe_unused]] Vec total{};
        for (int64_t k = 0; k < words; k += kLanes) {
          Vec tile[kLanes];
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            prefetch(rows[i] + k * kPack + next, kCacheLine);
            tile[i] = Dot::along(rows[i] + k * kPack, slice.count - k * kPack);
          }
          transpose(tile);
          VK_UNROLL
          for (int i = 0; i < kLanes; ++i) {
            panel[(k + i) * width + v] = tile[i];
            if constexpr (kPack == 4) total = Dot::multiply_add((Vec)(Bits{} + 0x01010101), tile[i], total);
          }
        }
        if constexpr (kPack == 4) panel[words * width + v] = to_floats((Ints)total);  // a last row, of sums
      }
    }
  }

  // Past the last output, it repeats.
  VK_INLINE const W* weight_row(float* spare, int64_t output, const Slice& slice) const {
    const Tensor& w = p_.weight;
    const int64_t inputs = w.shape[3], across = w.shape[2];
    output = min(output, w.shape[0] - 1);
    if ((across == 1 || w.strides[2] == inputs) && (w.shape[1] == 1 || w.strides[1] == across * inputs))
      return w.at<W>(output) + slice.first;
    W* const row = reinterpret_cast<W*>(spare);
    for (int64_t i = 0, at = slice.first, count; i < slice.count; i += count, at += count) {
      count = min(slice.count - i, inputs - at % inputs);
      memcpy(row + i, w.at<W>(output, at / inputs / across, at / inputs % across, at % inputs),
             count * sizeof(W));
    }
    return row;
  }

  // Takes the next pixels, and says whether all their windows lie inside x.
  VK_INLINE bool locate(Pixel& next, int64_t count, Pixel* pixels, const X** corners,
                        Epilogue<T, kStripRows>& epilogue) const {
    const Pixel end{next.image, next.y, next.x + kStripRows - 1};
    corners[0] = windows_.template corner<X>(next);
    if (count == kStripRows && corners[0] && windows_.template corner<X>(end)) {  // nearly always: one line
      VK_UNROLL
      for (int r = 1; r < kStripRows; ++r) corners[r] = corners[r - 1] + p_.stride * p_.x.strides[2];
      epilogue.aim_line(0, next);
      grid_.advance(next = end);
      return true;
    }
    bool inside = true;
    for (int r = 0; r < kStripRows; ++r, grid_.advance(next)) {
      epilogue.aim(r, pixels[r] = r < count ? next : pixels[0]);
      inside &= (corners[r] = windows_.template corner<X>(pixels[r])) != nullptr;
    }
    return inside;
  }

  __attribute__((noinline)) void multiply(const Item& item, int64_t index) const {
    const Slice& slice = windows_.slice(index);
    const bool first = index == 0, last = index + 1 == windows_.slices();
    const Run whole{0, slice.count, 0, 0, 0};
    Epilogue<T, kStripRows> epilogue(p_);
    Vec tile[kStripRows * kPanelVectors], *sums = first && last ? tile : item.sums;
    Pixel next = grid_.at(item.first_row);
    for (int64_t row = item.first_row; row < item.end_row; row += kStripRows) {
      const int64_t count = min(kStripRows, item.end_row - row);
      const X* corners[kStripRows];
      Pixel pixels[kStripRows];
      const bool inside = locate(next, count, pixels, corners, epilogue);
      Strip strip{{}, slice.runs, slice.end, ahead_ * int64_t{sizeof(X)}, {}};
      VK_UNROLL
      for (int r = 0; r < kStripRows; ++r) {
        strip.rows[r] = reinterpret_cast<const char*>(corners[r]);
        if constexpr (kPack == 4) strip.affine[r] = affine_ + 2 * (r < count ? row + r : row);
      }
      if (!(inside && in_place_)) {
        for (int r = 0; r < kStripRows; ++r) {
          float* const copy = item.spare + r * spare_stride();
          windows_.template gather<Dot>(copy, slice, pixels[r], corners[r], ahead_);
          strip.rows[r] = reinterpret_cast<const char*>(copy);
        }
        strip.runs = &whole, strip.end = &whole + 1, strip.ahead = 0;
      }
      const Vec* panel = item.weights;
      for (int64_t v = item.first_vector; v < item.end_vector; v += width_, panel += panel_size()) {
        const int64_t width = min(width_, item.end_vector - v);
        if (last) epilogue.fetch(v * kLanes, width * kLanes);
        if (sums != tile) prefetch(sums, kStripRows * width * sizeof(Vec));
        with_count<kPanelVectors>(width, [&](auto n) { multiply_strip<Dot, n>(sums, strip, panel, first); });
        if (last) epilogue.write(sums, width, v * kLanes);
        if (sums != tile) sums += kStripRows * width;
      }
    }
  }

  const ConvolveParams& p_;
  const float* const affine_;
  const Grid grid_;
  const Windows windows_;
  const int64_t words_, vectors_, width_;  // of a slice; of all outputs; of a panel
  const bool in_place_;
  const int64_t ahead_;
};

}  // namespace vk::VK_ISA
