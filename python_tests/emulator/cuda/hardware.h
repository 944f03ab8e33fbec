// Stands in for csrc/cuda/hardware.h, so that a host compiler builds the CUDA sources against the emulator.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "emulator.h"

#define VK_DEVICE inline
#define VK_KERNEL(threads, blocks_per_processor) void
#define VK_UNROLLED(...) for (__VA_ARGS__)

namespace vk::cuda {

constexpr int kMostSharedBytes = 228 << 10;

inline unsigned thread_index() { return emulator::place.thread; }
inline unsigned block_index() { return emulator::place.block; }
inline unsigned block_count() { return emulator::place.blocks; }

inline void sync_block(emulator::Site site = {}) { emulator::meet(nullptr, nullptr, site); }
inline void sync_warp(emulator::Site site = {}) { emulator::meet(emulator::sync_warp, nullptr, site); }

inline uint32_t ballot(bool vote, emulator::Site site = {}) {
  uint32_t votes = vote;
  emulator::meet(emulator::ballot, &votes, site);
  return votes;
}

template <class T>
T shuffle(T value, int lane, emulator::Site site = {}) {
  emulator::Shuffle operands{0, lane & 31};
  memcpy(&operands.value, &value, sizeof value);
  emulator::meet(emulator::shuffle, &operands, site);
  memcpy(&value, &operands.value, sizeof value);
  return value;
}

template <class T>
T shuffle_xor(T value, int mask, emulator::Site site = {}) {
  return shuffle(value, thread_index() ^ mask, site);
}

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

template <class V>
V load(const V* from, emulator::Site site = {}) {
  V value;
  memcpy(&value, emulator::reach(from, sizeof value, false, site), sizeof value);
  return value;
}

template <class V>
void store(V* to, std::common_type_t<V> value, emulator::Site site = {}) {
  memcpy(emulator::reach(to, sizeof value, true, site), &value, sizeof value);
}

// No other fiber runs between a load and a store.
inline void atomic_add(int64_t* to, int64_t value, emulator::Site site = {}) {
  store(to, load(to, site) + value, site);
}

inline void atomic_max(uint32_t* to, uint32_t value, emulator::Site site = {}) {
  if (value > load(to, site)) store(to, value, site);
}

inline bool has_async_copies() { return emulator::card.has_async_copies(); }

using emulator::commit_copies;
using emulator::copy_async;

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

template <bool kTransposed>
void load_matrices(uint32_t (&to)[4], const void* row, emulator::Site site = {}) {
  emulator::Matrices operands{to, row, kTransposed};
  emulator::meet(emulator::load_matrices, &operands, site);
}

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, emulator::Site site = {}) {
  emulator::Product operands{c, a, {b0, b1}, std::is_same_v<T, Half>};
  emulator::meet(emulator::mma, &operands, site);
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

inline uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline int count_ones(uint32_t bits) { return __builtin_popcount(bits); }
inline int leading_zeros(uint64_t bits) { return bits ? __builtin_clzll(bits) : 64; }
inline float widen(Half x) { return emulator::kHalves[x.bits]; }

template <class T>
uint32_t round_pair(float low, float high) {
  const auto round = std::is_same_v<T, Half> ? emulator::round_to_half : emulator::round_to_bfloat;
  return round(low) | round(high) << 16;
}

template <class Params>
void start(const Context&, void (*kernel)(Params), unsigned blocks, int threads, int shared_bytes,
           Params params) {
  static_assert(std::is_trivially_copyable_v<Params> && sizeof(Params) <= 4096);
  emulator::run_grid([&] { kernel(params); }, blocks, threads, shared_bytes);
}

}  // namespace vk::cuda
