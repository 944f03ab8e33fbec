// A 3x3 convolution of stride 1 by Winograd's F(4x4, 3x3): 36 multiplies for a tile of 4x4 outputs, where the
// direct way takes 144. Its points are 0, ±3/4, ±3/2 and infinity. They err about as little as a direct sum
// in float32, and the textbook's ±1 and ±2 four times as much.
#pragma once

#include "cpu/parallel.h"
#include "cpu/tile.h"
#include "ops/convolve/epilogue.h"

namespace vk::VK_ISA {
namespace winograd {

constexpr int kRows = kRegisters == 32 ? 12 : 6, kVectors = 2, kPanel = kVectors * kLanes;  // a register tile
constexpr int kTile = 4, kSide = 6, kTerms = kSide * kSide;
constexpr float kA = 0.75f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;

VK_INLINE Vec plus(Vec x, float factor, Vec y) { return fma(splat(factor), y, x); }

// Each transform works along one axis, from get(index) to put(index, value).
template <class Get, class Put>
VK_INLINE void transform_inputs(Get get, Put put) {
  const Vec d0 = get(0), d1 = get(1), d2 = get(2), d3 = get(3), d4 = get(4), d5 = get(5);
  const Vec even_a = plus(d4, -kBB, d2), odd_a = plus(d3, -kBB, d1);
  const Vec even_b = plus(d4, -kAA, d2), odd_b = plus(d3, -kAA, d1);
  put(0, plus(plus(d4, -kAA - kBB, d2), kAA * kBB, d0));
  put(1, plus(even_a, kA, odd_a)), put(2, plus(even_a, -kA, odd_a));
  put(3, plus(even_b, kB, odd_b)), put(4, plus(even_b, -kB, odd_b));
  put(5, plus(plus(d5, -kAA - kBB, d3), kAA * kBB, d1));
}

template <class Get, class Put>
VK_INLINE void transform_taps(Get get, Put put) {
  const Vec g0 = get(0), g1 = get(1), g2 = get(2), even_a = plus(g0, kAA, g2), even_b = plus(g0, kBB, g2);
  put(0, g0);
  put(1, plus(even_a, kA, g1)), put(2, plus(even_a, -kA, g1));
  put(3, plus(even_b, kB, g1)), put(4, plus(even_b, -kB, g1));
  put(5, g2);
}

// Lagrange's denominators are applied here, where they cost least.
template <class Get, class Put>
VK_INLINE void transform_sums(Get get, Put put) {
  constexpr float kOverA = 1 / (2 * kAA * (kAA - kBB)), kOverB = 1 / (2 * kBB * (kBB - kAA));
  const Vec even_a = get(1) + get(2), odd_a = get(1) - get(2), even_b = get(3) + get(4),
            odd_b = get(3) - get(4);
  put(0, plus(plus(get(0) * (1 / (kAA * kBB)), kOverB, even_b), kOverA, even_a));
  put(1, plus(odd_b * (kB * kOverB), kA * kOverA, odd_a));
  put(2, plus(even_b * (kBB * kOverB), kAA * kOverA, even_a));
  put(3, plus(plus(get(5), kB * kBB * kOverB, odd_b), kA * kAA * kOverA, odd_a));
}

// Both axes: from get(y, x) of From by From, to put(y, x, value) of To by To.
template <int From, int To, class Transform, class Get, class Put>
VK_INLINE void along_both(Transform transform, Get get, Put put) {
  Vec halfway[To][From];
  VK_UNROLL
  for (int x = 0; x < From; ++x)
    transform([&](int y) { return get(y, x); }, [&](int y, Vec value) { halfway[y][x] = value; });
  VK_UNROLL
  for (int y = 0; y < To; ++y)
    transform([&](int x) { return halfway[y][x]; }, [&](int x, Vec value) { put(y, x, value); });
}

// One term's sums for a strip of tiles, whose inputs lie as [channel / kLanes][kRows][kLanes].
template <int Rows>
__attribute__((noinline)) void multiply(float* to, const float* strip, const float* weights, int64_t depth,
                                        const float* ahead) {
  constexpr int kRun = 64;  // the transform of the sums magnifies their rounding, so each is kept short
  for (int64_t first = 0; first < depth; first += kRun) {
    Vec sums[Rows][kVectors] = {};
    for (int64_t left = min(kRun, depth - first); left > 0; left -= kLanes, strip += kRows * kLanes) {
      VK_UNROLL
      for (int i = 0; i < kRows * kLanes; i += kCacheLine / sizeof(float))
        __builtin_prefetch(strip + 4 * kRows * kLanes + i);
      _Pragma("GCC unroll 8") for (int k = 0; k < kLanes; ++k, weights += kPanel, ahead += kPanel) {
        prefetch(ahead, kPanel * sizeof(float));
        const Vec columns[kVectors] = {load(weights), load(weights + kLanes)};
        VK_UNROLL
        for (int i = 0; i < Rows * kVectors; ++i) {
          Vec& sum = sums[i / kVectors][i % kVectors];
          sum = fma(splat(strip[i / kVectors * kLanes + k]), columns[i % kVectors], sum);
        }
      }
    }
    VK_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      const Vec sum = sums[i / kVectors][i % kVectors];
      store(to + i * kLanes, first ? sum + load(to + i * kLanes) : sum);
    }
  }
}

// Lane o of tile[i] is element i of a run of output + o's weights, which starts at `from` for output 0. Past
// the last output, it repeats.
template <class T>
VK_INLINE void transpose_weights(Vec (&tile)[kLanes], const Tensor& weight, int64_t output, const T* from,
                                 int64_t left, int64_t ahead) {
  VK_UNROLL
  for (int o = 0; o < kLanes; ++o) {
    const T* row = from + min(output + o, weight.shape[0] - 1) * weight.strides[0];
    __builtin_prefetch(row + ahead);
    tile[o] = load(row, left);
  }
  transpose(tile);
}

}  // namespace winograd

template <class T>
class WinogradConvolution {
 public:
  // Narrow layers and small grids would spend more on the transforms than they save.
  static bool suits(const ConvolveParams& p) {
    return p.weight.shape[1] == 3 && p.weight.shape[2] == 3 && p.stride == 1 && p.x.shape[3] >= 16 &&
           p.out.shape[3] >= 16 && p.out.shape[1] * p.out.shape[2] >= 100 &&
           (p.weight.strides[3] == 1 || is_planar(p.weight));
  }

  explicit WinogradConvolution(const ConvolveParams& p)
      : p_(p),
        tiles_{p.out.shape[0], ceil_div(p.out.shape[1], kTile), ceil_div(p.out.shape[2], kTile)},
        depth_(round_up(p.x.shape[3], kLanes)),
        panels_(ceil_div(p.out.shape[3], kPanel)),
        weight_plane_(depth_ * kPanel + kSkew),
        zeros_(depth_) {
    memset(zeros_.part(), 0, depth_ * sizeof(float));
  }

  // The smaller operand is transformed first, for all threads. Each piece of the other is used while it is
  // hot.
  // Where that leaves threads idle, both are transformed first.
  void run() const {
    const bool wide = tiles_.rows() < p_.out.shape[3];
    const int64_t tasks = wide ? panels_ : ceil_div(tiles_.rows(), kRows);
    if (p_.threads > 2 && tasks < 2 * p_.threads) return share_both();
    wide ? share_inputs() : share_weights();
  }

 private:
  static constexpr int kRows = winograd::kRows, kVectors = winograd::kVectors, kPanel = winograd::kPanel;
  static constexpr int kTile = winograd::kTile, kSide = winograd::kSide, kTerms = winograd::kTerms;
  // Of one term's inputs, so that all stay in the second-level cache.
  static constexpr int kBlockFloats = 1536;
  static constexpr int kSkew = 16;  // keeps the terms' planes in different sets of the cache

  // Some tiles, and their inputs as [term][strip].
  struct Block {
    int64_t first, count, plane;
    float* inputs;
  };

  int64_t plane_for(int64_t tiles) const { return round_up(tiles, kRows) * depth_ + kSkew; }
  static int64_t sums_plane(int64_t tiles) { return tiles * kPanel + kSkew; }

  void share_weights() const {
    const int64_t fitting = kBlockFloats / depth_ / kRows * kRows;
    const int64_t size =
        min(max(2 * kRows, fitting), round_up(ceil_div(tiles_.rows(), 4 * p_.threads), kRows));
    const cpu::Buffer weights(kTerms * weight_plane_, panels_), inputs(kTerms * plane_for(size), p_.threads),
        sums(kTerms * sums_plane(size), p_.threads);
    load_all_weights(weights);
    parallel_for(p_.threads, ceil_div(tiles_.rows(), size), 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t first = begin * size; first < end * size; first += size) {
        const Block block{first, min(size, tiles_.rows() - first), plane_for(size), inputs.part(thread)};
        load_inputs(block, 0, block.count);
        for (int64_t panel = 0; panel < panels_; ++panel)
          multiply(block, weights.part(panel), panel, sums.part(thread));
      }
    });
  }

  void share_inputs() const {
    const int64_t count = tiles_.rows();
    const cpu::Buffer inputs(kTerms * plane_for(count)), weights(kTerms * weight_plane_, p_.threads),
        sums(kTerms * sums_plane(count), p_.threads);
    const Block block{0, count, plane_for(count), inputs.part()};
    parallel_for(p_.threads, ceil_div(count, kRows), 1, [&](int64_t begin, int64_t end, int) {
      load_inputs(block, begin * kRows, min(count, end * kRows));
    });
    parallel_for(p_.threads, panels_, 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t panel = begin; panel < end; ++panel) {
        load_weights(weights.part(thread), panel, 0, depth_);
        multiply(block, weights.part(thread), panel, sums.part(thread));
      }
    });
  }

  void share_both() const {
    const int64_t count = tiles_.rows(), plane = plane_for(count);
    int64_t height = kRows;  // of a task, which stays inside one strip
    while (height % 2 == 0 && ceil_div(count, height) * panels_ < 2 * p_.threads) height /= 2;
    const cpu::Buffer inputs(kTerms * plane), weights(kTerms * weight_plane_, panels_),
        sums(kTerms * sums_plane(height), p_.threads);
    load_all_weights(weights);
    parallel_for(p_.threads, count, 1, [&](int64_t begin, int64_t end, int) {
      load_inputs({0, count, plane, inputs.part()}, begin, end);
    });
    const int64_t bands = ceil_div(count, height);
    parallel_for(p_.threads, panels_ * bands, 1, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t first = i % bands * height;
        float* const own = inputs.part() + first / kRows * kRows * depth_ + first % kRows * kLanes;
        multiply({first, min(height, count - first), plane, own}, weights.part(i / bands), i / bands,
                 sums.part(thread));
      }
    });
  }

  void load_all_weights(const cpu::Buffer& weights) const {
    const int64_t pieces = depth_ / kLanes;
    parallel_for(p_.threads, panels_ * pieces, 1, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i)
        load_weights(weights.part(i / pieces), i / pieces, i % pieces * kLanes, (i % pieces + 1) * kLanes);
    });
  }

  // Some of a panel's channels, as [term][channel][output in the panel].
  __attribute__((noinline)) void load_weights(float* to, int64_t panel, int64_t begin, int64_t end) const {
    const Tensor& weight = p_.weight;
    const bool planar = is_planar(weight);
    const int64_t plane = weight_plane_, per_tap = planar ? 1 : kLanes, per_channel = planar ? 9 : 1;
    to += begin * kPanel;
    for (int64_t channel = begin; channel < end; channel += kLanes) {
      const int64_t left = weight.shape[3] - channel;
      Vec taps[kVectors][9 * kLanes];
      for (int i = 0; i < kVectors * 9; ++i) {
        const int64_t run = i % 9, output = panel * kPanel + i / 9 * kLanes;
        Vec tile[kLanes];
        if (planar) {
          winograd::transpose_weights(tile, weight, output, weight.at<T>(0, 0, 0, channel) + run * kLanes,
                                      max(0, 9 * left - run * kLanes), 9 * kLanes);
        } else {
          winograd::transpose_weights(tile, weight, output, weight.at<T>(0, run / 3, run % 3, channel), left,
                                      4 * kCacheLine / sizeof(T));
        }
        memcpy(taps[i / 9] + run * kLanes, tile, sizeof tile);
      }
      for (int i = 0; i < kLanes * kVectors; ++i, to += kLanes)
        winograd::along_both<3, kSide>(
            [](auto get, auto put) { winograd::transform_taps(get, put); },
            [&](int y, int x) {
              return taps[i % kVectors][(3 * y + x) * per_tap + i / kVectors * per_channel];
            },
            [=](int y, int x, Vec value) { store(to + (y * kSide + x) * plane, value); });
    }
  }

  __attribute__((noinline)) void load_inputs(const Block& block, int64_t begin, int64_t end) const {
    const int64_t plane = block.plane;
    Pixel tile = tiles_.at(block.first + begin);
    for (int64_t t = begin; t < end; ++t, tiles_.advance(tile)) {
      const T* pixels[kSide][kSide];
      for (int64_t i = 0, y = kTile * tile.y - p_.padding; i < kSide; ++i, ++y)
        for (int64_t j = 0, x = kTile * tile.x - p_.padding; j < kSide; ++j, ++x) {
          const bool inside = 0 <= y && y < p_.x.shape[1] && 0 <= x && x < p_.x.shape[2];
          pixels[i][j] = inside ? p_.x.at<T>(tile.image, y, x) : reinterpret_cast<const T*>(zeros_.part());
        }
      float* to = block.inputs + t / kRows * kRows * depth_ + t % kRows * kLanes;
      const auto transform = [&](int64_t channel, auto left) {
        winograd::along_both<kSide, kSide>(
            [](auto get, auto put) { winograd::transform_inputs(get, put); },
            [&](int y, int x) { return load(pixels[y][x] + channel, left); },
            [=](int y, int x, Vec value) { store(to + channel * kRows + (y * kSide + x) * plane, value); });
      };
      const int64_t whole = p_.x.shape[3] / kLanes * kLanes;
      for (int64_t channel = 0; channel < whole; channel += kLanes) transform(channel, Count<kLanes>{});
      if (whole < depth_) transform(whole, p_.x.shape[3] - whole);
    }
  }

  __attribute__((noinline)) void multiply(const Block& block, const float* weights, int64_t panel,
                                          float* sums) const {
    const int64_t plane = sums_plane(block.count);
    for (int term = 0; term < kTerms; ++term, weights += weight_plane_)
      for (int64_t t = 0; t < block.count; t += kRows)
        with_count<kRows>(block.count - t, [&](auto rows) {
          winograd::multiply<rows>(sums + term * plane + t * kPanel,
                                   block.inputs + term * block.plane + t * depth_, weights, depth_,
                                   weights + weight_plane_);
        });
    Pixel tile = tiles_.at(block.first);
    for (int64_t t = 0; t < block.count; ++t, tiles_.advance(tile)) {
      Vec outputs[kTile][kTile][kVectors];
      for (int v = 0; v < kVectors; ++v, sums += kLanes)
        winograd::along_both<kSide, kTile>([](auto get, auto put) { winograd::transform_sums(get, put); },
                                           [=](int y, int x) { return load(sums + (y * kSide + x) * plane); },
                                           [&](int y, int x, Vec value) { outputs[y][x][v] = value; });
      finish(outputs, tile, panel);
    }
  }

  VK_INLINE void finish(const Vec (&outputs)[kTile][kTile][kVectors], const Pixel& tile,
                        int64_t panel) const {
    const int64_t top = kTile * tile.y, left = kTile * tile.x;
    Epilogue<T, 2 * kTile> epilogue(p_);
    for (int y = 0; y < kTile && top + y < p_.out.shape[1]; y += 2) {
      for (int line = 0; line < 2; ++line) {
        const int64_t down = min(top + y + line, p_.out.shape[1] - 1), last = p_.out.shape[2] - 1;
        if (left + kTile - 1 <= last) {
          epilogue.template aim_line<kTile>(line * kTile, {tile.image, down, left});
        } else {
          for (int x = 0; x < kTile; ++x)
            epilogue.aim(line * kTile + x, {tile.image, down, min(left + x, last)});
        }
      }
      epilogue.write(outputs[y][0], kVectors, panel * kPanel);
    }
  }

  const ConvolveParams& p_;
  const Grid tiles_;
  const int64_t depth_, panels_, weight_plane_;
  const cpu::Buffer zeros_;  // the padding
};

}  // namespace vk::VK_ISA
