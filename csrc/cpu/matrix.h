// The matrix unit (AMX): eight registers, each of 16 vectors of words. Only the build `amx` has it.
#pragma once

#include "cpu/bytes.h"
#include "cpu/tile.h"

namespace vk::VK_ISA {

// Whether matmuls of Dot's words go to the matrix unit (AMX).
template <class Dot>
constexpr bool kOnMatrixUnit =
#if defined(VK_AMX) && VK_RECENT_ASSEMBLER
    Dot::kPack > 1;
#else
    false;
#endif

constexpr int kMatrixSide = 16;

// Shapes the registers of this thread while it lives. oneDNN, on the same threads, gives them other shapes.
template <class Dot>
struct MatrixUnit {
  MatrixUnit() {
    if constexpr (kOnMatrixUnit<Dot>) {
      alignas(64) static constexpr struct {
        uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
      } kShapes{{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
      asm volatile("ldtilecfg %0" ::"m"(kShapes));
    }
  }
  ~MatrixUnit() {
    if constexpr (kOnMatrixUnit<Dot>) asm volatile("tilerelease");
  }
};

// The instructions are written out, since GCC's intrinsics do not say that they touch memory.
template <int Register>
struct Matrix {
  static VK_INLINE void clear() { asm volatile("tilezero %%tmm%c0" ::"i"(Register)); }

  // `stride` is in bytes.
  static VK_INLINE void load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register) : "memory");
  }
  // For what will not be read again soon.
  static VK_INLINE void stream(const void* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register) : "memory");
  }
  static VK_INLINE void store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Register) : "memory");
  }

  // Adds [row][word] times [word][column]. Bytes are unsigned on the left and signed on the right.
  template <class Dot, int Left, int Right>
  static VK_INLINE void add_product(Matrix<Left>, Matrix<Right>, Dot) {
    if constexpr (Dot::kPack == 4) {
      asm volatile("tdpbusd %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(Right), "i"(Left), "i"(Register));
    } else {
      asm volatile("tdpbf16ps %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(Right), "i"(Left), "i"(Register));
    }
  }

  // The same, with signed bytes on both sides.
  template <class Dot, int Left, int Right>
  static VK_INLINE void add_signed_product(Matrix<Left> left, Matrix<Right> right, Dot dot) {
    if constexpr (Dot::kPack == 2) return add_product(left, right, dot);
    asm volatile("tdpbssd %%tmm%c0, %%tmm%c1, %%tmm%c2" ::"i"(Right), "i"(Left), "i"(Register));
  }
};

// The rows of `row_product`.
template <class T>
constexpr int kProductRows = kOnMatrixUnit<Words<T>> ? kMatrixSide : kTileRows;

// `tile_product` for an `a` whose words follow each other, under a MatrixUnit. Both operands hold zeros from
// `depth` up to a whole vector of words.
template <class T, int Vectors, class Emit>
VK_INLINE void row_product(const float* a, int64_t a_row, const float* b, int64_t b_step, int64_t depth,
                           Emit emit) {
  if constexpr (kOnMatrixUnit<Words<T>>) {
    static_assert(Vectors <= 3);
    const auto each = [](auto body) __attribute__((always_inline)) {
      body(Matrix<0>{}, Matrix<4>{}, 0);
      if constexpr (Vectors > 1) body(Matrix<1>{}, Matrix<5>{}, 1);
      if constexpr (Vectors > 2) body(Matrix<2>{}, Matrix<6>{}, 2);
    };
    Vec sums[Vectors][kMatrixSide];
    each([](auto sum, auto, int) { sum.clear(); });
    for (int64_t i = 0; i < depth; i += kMatrixSide) {
      Matrix<3>::load(a + i, a_row * sizeof(float));
      each([&](auto sum, auto columns, int v) {
        columns.load(b + i * b_step + v * kLanes, b_step * sizeof(float));
        sum.add_product(Matrix<3>{}, columns, Words<T>{});
      });
    }
    each([&](auto sum, auto, int v) { sum.store(sums[v], sizeof(Vec)); });
    VK_UNROLL
    for (int r = 0; r < kMatrixSide; ++r) {
      VK_UNROLL
      for (int v = 0; v < Vectors; ++v) emit(r, v, sums[v][r]);
    }
  } else {
    tile_product<T, Vectors>(a, a_row, 1, b, b_step, depth, emit);
  }
}

}  // namespace vk::VK_ISA
