// A GEMM's rows, a few at a time, in vector registers. A strip is read where it lies in x, unless it must
// be widened or reaches into the padding.
#pragma once

#include "cpu/bytes.h"
#include "ops/convolve/plan.h"

namespace vk::VK_ISA {

constexpr int kStripRows = 6, kPanelVectors = kRegisters / 8;  // a register tile

struct Strip {
  const char* rows[kStripRows];
  const Run *runs, *end;
  int64_t ahead;              // bytes from a row to the same row of the next strip
  Levels levels[kStripRows];  // of whole numbers
};

VK_INLINE Vec word_at(const char* place) { return (Vec)(Bits{} + load_raw<uint32_t>(place)); }

// Calls body(row, vector, a word of the row, that of the panel), and moves on to the next words.
template <int Vectors, class Body>
VK_INLINE void step_strip(const Strip& strip, int64_t& at, const Vec*& panel, Body body) {
  Vec columns[Vectors];
  VK_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    columns[v] = panel[v];
    if (v * sizeof(Vec) % kCacheLine == 0) __builtin_prefetch(panel + v + 8 * Vectors);
  }
  VK_UNROLL
  for (int r = 0; r < kStripRows; ++r) {
    const Vec word = word_at(strip.rows[r] + at);
    VK_UNROLL
    for (int v = 0; v < Vectors; ++v) body(r, v, word, columns[v]);
  }
  at += sizeof(float), panel += Vectors;
}

// These two return the panel's end.
template <class Dot, int Vectors>
VK_INLINE const Vec* add_products(Vec (&sums)[kStripRows][Vectors], const Strip& strip, const Vec* panel,
                                  Dot) {
  constexpr int kLine = kCacheLine / sizeof(float);
  const int64_t ahead = strip.ahead;
  const auto add = [&](int r, int v, Vec word, Vec column) {
    sums[r][v] = Dot::multiply_add(word, column, sums[r][v]);
  };
  for (const Run* run = strip.runs; run < strip.end; ++run) {
    int64_t at = run->offset * (sizeof(float) / Dot::kPack), words = ceil_div(run->count, Dot::kPack);
    for (; words >= kLine; words -= kLine) {
      VK_UNROLL
      for (const char* row : strip.rows) prefetch(row + at + ahead, kCacheLine);
      _Pragma("GCC unroll 4") for (int k = 0; k < kLine; ++k) step_strip<Vectors>(strip, at, panel, add);
    }
    for (; words; --words) step_strip<Vectors>(strip, at, panel, add);
  }
  return panel;
}

template <int Vectors>
VK_INLINE const Vec* add_products(Vec (&sums)[kStripRows][Vectors], const Strip& strip, const Vec* panel,
                                  BoundedWords dot) {
  for (const Run* run = strip.runs; run < strip.end; ++run) {
    for (int64_t at = run->offset, end = at + run->count; at < end;) {
      Vec halves[kStripRows][Vectors];
      step_strip<Vectors>(strip, at, panel, [&](int r, int v, Vec word, Vec column) {
        halves[r][v] = dot.multiply(word, column);
      });
      VK_UNROLL
      for (int k = 1; k < dot.kGroup; ++k)
        step_strip<Vectors>(strip, at, panel, [&](int r, int v, Vec word, Vec column) {
          halves[r][v] = dot.multiply_add_halves(word, column, halves[r][v]);
        });
      VK_UNROLL
      for (int i = 0; i < kStripRows * Vectors; ++i)
        dot.add_halves(halves[i / Vectors][i % Vectors], sums[i / Vectors][i % Vectors]);
    }
  }
  return panel;
}

// Starts sums [kStripRows][Vectors], or adds to them.
template <class Dot, int Vectors>
__attribute__((noinline)) void multiply_strip(Vec* to, const Strip& strip, const Vec* panel, bool first,
                                              bool last) {
  Vec sums[kStripRows][Vectors] = {};
  panel = add_products(sums, strip, panel, Dot{});
  VK_UNROLL
  for (int i = 0; i < kStripRows * Vectors; ++i) {
    Vec sum = sums[i / Vectors][i % Vectors];
    const Levels& levels = strip.levels[i / Vectors];
    if constexpr (Dot::kPack == 4) sum = (Vec)((Ints)sum - (Ints)panel[i % Vectors] * levels.zero);
    if constexpr (kIsWhole<Dot>) sum = to_floats((Ints)sum);
    if (!first) sum += to[i];
    to[i] = kIsWhole<Dot> && last ? sum * levels.step : sum;
  }
}

template <class Dot, class X, class T>
struct VectorStrips {
  static constexpr int kPack = Dot::kPack, kRows = kStripRows, kVectors = kPanelVectors;
  static constexpr int kDeepest = kLanes == 16 ? 1024 : 512, kStep = 1;  // words of a slice, and of a step

  static __attribute__((noinline)) void multiply(const Plan& plan, const Item& item, int64_t index) {
    const bool in_place = sizeof(X) * kPack == sizeof(float) && plan.p.x.shape[3] % kPack == 0;
    const int64_t ahead = kStripRows * plan.p.stride * plan.p.x.strides[2];
    const Slice& slice = plan.windows.slice(index);
    const bool first = index == 0, last = index + 1 == plan.windows.slices();
    const Run whole{0, slice.count, 0, 0, 0};
    Epilogue<T, kStripRows> epilogue(plan.p);
    Vec tile[kStripRows * kPanelVectors], *sums = first && last ? tile : item.sums;
    Pixel next = plan.grid.at(item.first_row);
    for (int64_t row = item.first_row; row < item.end_row; row += kStripRows) {
      const int64_t count = min(kStripRows, item.end_row - row);
      const X* corners[kStripRows];
      Pixel pixels[kStripRows];
      const bool inside = plan.locate(next, count, pixels, corners, epilogue);
      Strip strip{{}, slice.runs, slice.end, ahead * int64_t{sizeof(X)}, {}};
      VK_UNROLL
      for (int r = 0; r < kStripRows; ++r) strip.rows[r] = reinterpret_cast<const char*>(corners[r]);
      if constexpr (kIsWhole<Dot>) plan.find_levels(strip.levels, row, count);
      if (!(inside && in_place)) {
        for (int r = 0; r < kStripRows; ++r) {
          float* const copy = item.spare + r * plan.spare_stride();
          plan.windows.gather<Dot>(copy, slice, pixels[r], corners[r], ahead);
          strip.rows[r] = reinterpret_cast<const char*>(copy);
        }
        strip.runs = &whole, strip.end = &whole + 1, strip.ahead = 0;
      }
      const Vec* panel = item.weights;
      for (int64_t v = item.first_vector; v < item.end_vector; v += plan.width, panel += plan.panel_size()) {
        const int64_t width = min(plan.width, item.end_vector - v);
        if (last) epilogue.fetch(v * kLanes, width * kLanes);
        if (sums != tile) prefetch(sums, kStripRows * width * sizeof(Vec));
        with_count<kPanelVectors>(width,
                                  [&](auto n) { multiply_strip<Dot, n>(sums, strip, panel, first, last); });
        if (last) epilogue.write(sums, width, v * kLanes);
        if (sums != tile) sums += kStripRows * width;
      }
    }
  }
};

}  // namespace vk::VK_ISA
