// What the lanes of a warp compute together, with the fragment layouts of the PTX manual.
#include <cmath>
#include <cstring>

#include "emulator.h"

namespace vk::emulator {
namespace {

template <class T>
T& of(void* const* operands, int lane) {
  return *static_cast<T*>(operands[lane]);
}

float widen(uint16_t bits, bool is_half) {
  return is_half ? kHalves[bits] : __builtin_bit_cast(float, uint32_t{bits} << 16);
}

}  // namespace

const std::vector<float> kHalves = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                      : std::ldexp(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
    values[bits] = bits >> 15 ? -size : size;
  }
  return values;
}();

uint32_t round_to_half(float x) {
  if (x != x) return 0x7fff;
  const uint32_t bits = __builtin_bit_cast(uint32_t, x), sign = bits >> 16 & 0x8000, size = bits << 1 >> 1;
  if (std::abs(x) >= 65520) return sign | 0x7c00;
  if (std::abs(x) < 0x1p-14f) return sign | std::lrint(std::abs(x) * 0x1p24f);
  return sign | (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

uint32_t round_to_bfloat(float x) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

void ballot(void* const* operands, Site) {
  uint32_t votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= of<uint32_t>(operands, lane) << lane;
  for (int lane = 0; lane < 32; ++lane) of<uint32_t>(operands, lane) = votes;
}

void shuffle(void* const* operands, Site) {
  uint64_t values[32];
  for (int lane = 0; lane < 32; ++lane) values[lane] = of<Shuffle>(operands, lane).value;
  for (int lane = 0; lane < 32; ++lane)
    of<Shuffle>(operands, lane).value = values[of<Shuffle>(operands, lane).source];
}

void load_matrices(void* const* operands, Site site) {
  uint16_t matrices[4][8][8];
  const unsigned first = place.thread;
  for (int lane = 0; lane < 32; ++lane) {
    place.thread = first + lane;
    memcpy(matrices[lane / 8][lane % 8], reach(of<Matrices>(operands, lane).row, 16, false, site), 16);
  }
  for (int lane = 0; lane < 32; ++lane) {
    const Matrices& mine = of<Matrices>(operands, lane);
    const int g = lane / 4, t = 2 * (lane % 4);
    for (int m = 0; m < 4; ++m) {
      const auto& x = matrices[m];
      mine.to[m] =
          mine.transposed ? x[t][g] | uint32_t{x[t + 1][g]} << 16 : x[g][t] | uint32_t{x[g][t + 1]} << 16;
    }
  }
}

void mma(void* const* operands, Site site) {
  const int depth = card.target < 80 ? 8 : 16;  // the terms that one instruction sums
  if (!of<Product>(operands, 0).is_half) need_sm80(site);
  float a[16][16], b[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const Product& mine = of<Product>(operands, lane);
    const int g = lane / 4, t = 2 * (lane % 4);
    for (int half = 0; half < 2; ++half) {
      for (int i = 0; i < 4; ++i)
        a[g + i % 2 * 8][t + i / 2 * 8 + half] = widen(mine.a[i] >> 16 * half, mine.is_half);
      for (int i = 0; i < 2; ++i) b[t + i * 8 + half][g] = widen(mine.b[i] >> 16 * half, mine.is_half);
    }
  }
  for (int first = 0; first < 16; first += depth, ++counters.products) {
    float c[16][8] = {};
    for (int row = 0; row < 16; ++row)
      for (int k = first; k < first + depth; ++k)
        for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i)
        of<Product>(operands, lane).c[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace vk::emulator
