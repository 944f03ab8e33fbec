// One pixel at a time, whose responses stay in the second-level cache. They are written as [channel][filter]
// and read as [output][column].
#include "cpu/math.h"
#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "ops/unify_features/filters.h"
#include "ops/unify_features/params.h"

namespace vk::VK_ISA {
namespace {

constexpr int kRows = kTileRows, kVectors = 2;

// One thread's memory. `stride` is the channels, padded for both vectors and tiles.
struct Scratch {
  static int64_t floats(int64_t stride) { return (kFilterTaps + kFilters + 2) * stride; }

  Scratch(float* data, int64_t stride)
      : stride(stride),
        patch(data),
        responses(patch + kFilterTaps * stride),
        peaks(responses + kFilters * stride),
        totals(peaks + stride) {}

  int64_t stride;
  float *patch, *responses, *peaks, *totals;
};

template <class T>
void respond(const UnifyFeaturesParams& p, const float* basis, int64_t y, int64_t x, const Scratch& s) {
  const int64_t height = p.x.shape[0], width = p.x.shape[1], channels = p.x.shape[2];
  memset(s.patch, 0, kFilterTaps * s.stride * sizeof(float));
  for (int tap = 0; tap < kFilterTaps; ++tap) {
    const int64_t row = y + tap / kFilterSide - kFilterReach, column = x + tap % kFilterSide - kFilterReach;
    if (0 <= row && row < height && 0 <= column && column < width)
      load_row(s.patch + tap * s.stride, p.x.at<T>(row, column), channels);
  }
  const Vec scale = splat(kLog2E / (taps_inside(y, height) * taps_inside(x, width)));
  for (int64_t c = 0; c < channels; c += kRows) {
    for (int f = 0; f < kFilters; f += kVectors * kLanes) {
      float* const to = s.responses + c * kFilters + f;
      tile_product<float, kVectors, kRows>(
          s.patch + c, 1, s.stride, basis + f, kFilters, kFilterTaps,
          [=](int r, int v, Vec sum) { store(to + r * kFilters + v * kLanes, sum * scale); });
    }
  }
}

// The softmax down each column, and its mean along each row.
__attribute__((flatten)) void average(float* out, int64_t columns, const Scratch& s) {
  constexpr int kRun = 8;  // rows between two updates of the peaks or the totals
  const auto at = [responses = s.responses, columns](int row, int64_t i) {
    return responses + row * columns + i;
  };
  float *const peaks = s.peaks, *const totals = s.totals;
  for (int first = 0; first < kFilters; first += kRun) {
    for_vectors(columns, [=](int64_t i, auto left) {
      Vec peak = first ? load(peaks + i) : splat(kLowest);
      VK_UNROLL
      for (int r = 0; r < kRun; ++r) peak = maximum(load(at(first + r, i), left), peak);
      store(peaks + i, peak);
    });
  }
  for (int first = 0; first < kFilters; first += kRun) {
    for_vectors(columns, [=](int64_t i, auto left) {
      Vec total{};
      VK_UNROLL
      for (int r = 0; r < kRun; ++r) {
        const Vec weight = exp2(load(at(first + r, i), left) - load(peaks + i));
        store(at(first + r, i), weight, left);
        total += weight;
      }
      store(totals + i, first ? load(totals + i) + total : total);
    });
  }
  for (int64_t i = 0; i < columns; i += kLanes) store(totals + i, 1.0f / (load(totals + i) * float(columns)));
  for (int first = 0; first < kFilters; first += kLanes) {
    Vec sums[kLanes] = {};
    for_vectors(columns, [&](int64_t i, auto left) {
      VK_UNROLL
      for (int r = 0; r < kLanes; ++r) sums[r] = fma(load(at(first + r, i), left), load(totals + i), sums[r]);
    });
    store(out + first, sum_each(sums));
  }
}

}  // namespace

void unify_features(const UnifyFeaturesParams& p) {
  const int64_t width = p.x.shape[1], stride = round_up(p.x.shape[2], 16);
  const cpu::Buffer basis(kFilterTaps * kFilters), scratch(Scratch::floats(stride), p.threads);
  dispatch_float(p.x.dtype, [&](auto type) {
    using T = decltype(type);
    for (int f = 0; f < kFilters; ++f) {
      for (int tap = 0; tap < kFilterTaps; ++tap)
        basis.part()[tap * kFilters + f] = load(p.basis.at<T>(f, tap / kFilterSide, tap % kFilterSide), 1)[0];
    }
    parallel_for(p.threads, p.x.shape[0] * width, 1, [&](int64_t begin, int64_t end, int thread) {
      const Scratch mine(scratch.part(thread), stride);
      for (int64_t pixel = begin; pixel < end; ++pixel) {
        float out[kFilters];
        respond<T>(p, basis.part(), pixel / width, pixel % width, mine);
        average(out, p.x.shape[2], mine);
        for (int i = 0; i < kFilters; i += kLanes)
          store(p.out.at<T>(pixel / width, pixel % width, i), load(out + i));
      }
    });
  });
}

}  // namespace vk::VK_ISA
