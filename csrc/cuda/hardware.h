// All that kernels know of the GPU: the only inline PTX, and the only launch.
//
// The tests' emulator has a header of the same name. Kernels therefore touch memory only through these
// functions, and every thread of a warp takes part in each shuffle, vote and matrix instruction.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/runtime.h"

#define VK_DEVICE __device__ __forceinline__
#define VK_KERNEL(threads, blocks_per_processor) \
  __global__ void __launch_bounds__(threads, blocks_per_processor)
#define VK_UNROLLED(...) _Pragma("unroll") for (__VA_ARGS__)

// Before sm_80, no kernel that the host launches reaches such an instruction.
#if __CUDA_ARCH__ >= 800
#define VK_SM80(...) asm volatile(__VA_ARGS__)
#else
#define VK_SM80(...) __trap()
#endif

namespace vk::cuda {

// No multiprocessor of the architecture that is being compiled has more.
#if __CUDA_ARCH__ == 750
constexpr int kMostSharedBytes = 64 << 10;
#else
constexpr int kMostSharedBytes = 228 << 10;
#endif

// Grids and blocks have one dimension.
VK_DEVICE unsigned thread_index() { return threadIdx.x; }
VK_DEVICE unsigned block_index() { return blockIdx.x; }
VK_DEVICE unsigned block_count() { return gridDim.x; }

VK_DEVICE void sync_block() { __syncthreads(); }
VK_DEVICE void sync_warp() { __syncwarp(); }
VK_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }

template <class T>
VK_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

template <class T>
VK_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

template <class T>
VK_DEVICE T* shared_memory() {
  extern __shared__ __align__(128) char dynamic_bytes[];
  return reinterpret_cast<T*>(dynamic_bytes);
}

template <class V>
using Word = std::conditional_t<sizeof(V) == 16, uint4, std::conditional_t<sizeof(V) == 8, uint2, uint32_t>>;

// One access of up to 16 bytes, which must be aligned to its size.
template <class V>
VK_DEVICE V load(const V* from) {
  if constexpr (std::is_class_v<V> && sizeof(V) >= 4) {
    const Word<V> word = *reinterpret_cast<const Word<V>*>(from);
    static_assert(sizeof word == sizeof(V));
    V value;
    memcpy(&value, &word, sizeof word);
    return value;
  } else {
    return *from;
  }
}

template <class V>
VK_DEVICE void store(V* to, std::common_type_t<V> value) {
  if constexpr (std::is_class_v<V> && sizeof(V) >= 4) {
    Word<V> word;
    static_assert(sizeof word == sizeof(V));
    memcpy(&word, &value, sizeof word);
    *reinterpret_cast<Word<V>*>(to) = word;
  } else {
    *to = value;
  }
}

// In global memory. Only integers, whose results do not depend on the order.
VK_DEVICE void atomic_add(int64_t* to, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(value));
}

VK_DEVICE void atomic_max(uint32_t* to, uint32_t value) { atomicMax(to, value); }

VK_DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Without them there is no `copy_async`, and nothing to commit or wait for.
VK_DEVICE constexpr bool has_async_copies() {
#if __CUDA_ARCH__ >= 800
  return true;
#else
  return false;
#endif
}

// Starts copying 16 bytes to shared memory. Unless `wanted`, it reads nothing and writes zeros.
VK_DEVICE void copy_async([[maybe_unused]] void* to, [[maybe_unused]] const void* from,
                          [[maybe_unused]] bool wanted) {
  VK_SM80("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
          "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0) : "memory");
}

VK_DEVICE void commit_copies() {
  if constexpr (has_async_copies()) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the last kPending groups of this thread's copies. Others see them after a barrier.
template <int kPending>
VK_DEVICE void wait_copies() {
  if constexpr (has_async_copies()) asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit values. Lane 8m + r names row r of matrix m. Lane 4g + t gets, of each, row g
// at columns 2t and 2t + 1; or column g at those rows, if transposed.
template <bool kTransposed>
VK_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// c (16x8) += a (16x16) b (16x8). Lane 4g + t holds pairs of neighbours: of a at (g, 2t), (g + 8, 2t),
// (g, 2t + 8) and (g + 8, 2t + 8); of b at (2t, g) and (2t + 8, g); and of c at (g, 2t) and (g + 8, 2t).
template <class T>
VK_DEVICE void mma([[maybe_unused]] float (&c)[4], [[maybe_unused]] const uint32_t (&a)[4],
                   [[maybe_unused]] uint32_t b0, [[maybe_unused]] uint32_t b1) {
#define VK_MMA(type)                                                                           \
  VK_SM80("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                               \
          ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c[0]), \
          "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
#if __CUDA_ARCH__ >= 800
    VK_MMA("f16");
#else
    // sm_75 sums 8 terms at a time, and has no bfloat16.
    VK_UNROLLED (int k = 0; k < 2; ++k) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, "
          "%3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
    }
#endif
  } else {
    VK_MMA("bf16");
  }
#undef VK_MMA
}

// Good to two units in the last place. A subnormal result is zero.
VK_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Good to one unit in the last place. Subnormals count as zero.
VK_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

VK_DEVICE uint32_t bits_of(float x) { return __float_as_uint(x); }
VK_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }
VK_DEVICE int count_ones(uint32_t bits) { return __popc(bits); }
VK_DEVICE int leading_zeros(uint64_t bits) { return __clzll(bits); }

VK_DEVICE float widen(Half x) {
  float wide;
  asm("{ .reg .b16 h; mov.b16 h, %1; cvt.f32.f16 %0, h; }" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Two floats rounded to the nearest 16-bit values, ties to even.
template <class T>
VK_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
#else
  if constexpr (std::is_same_v<T, Half>) {
    asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(pair)
        : "f"(low), "f"(high));
  } else {
    const auto round = [](float x) {
      return x != x ? 0x7fff : (bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1)) >> 16;
    };
    pair = round(low) | round(high) << 16;
  }
#endif
  return pair;
}

template <class Params>
void start(const Context& context, void (*kernel)(Params), unsigned blocks, int threads, int shared_bytes,
           Params params) {
  const void* const function = reinterpret_cast<const void*>(kernel);
  if (shared_bytes > 48 << 10) allow_all_shared_memory(context.card, function);
  void* arguments[] = {&params};
  check(cudaLaunchKernel(function, blocks, threads, arguments, shared_bytes,
                         static_cast<cudaStream_t>(context.stream)),
        "launch a kernel");
}

}  // namespace vk::cuda
