// Sorts each image's keys, as far as the best few. Blocks sort tiles, and each further launch merges pairs
// of runs.
#pragma once

#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/box_nms/rules.h"

namespace vk::cuda {
namespace {

constexpr int kTile = 2048, kSortThreads = 512, kMergeThreads = 256;

// Each image has room for `room` keys.
struct Keys {
  Key* data;
  int room;
  const int* sizes;  // how many each has; null if all are full

  VK_DEVICE Key* of(int image) const { return data + int64_t{image} * room; }
  VK_DEVICE int size(int image) const { return sizes ? min(load(sizes + image), room) : room; }
};

struct SortParams {
  Keys from;
  Key* to;
  int wanted, run;  // a run is a power of two long, and only its first `wanted` keys are in place
  Divisor blocks;   // of an image
};

// A bitonic network, no longer than the keys need.
VK_KERNEL(kSortThreads, 2) sort_tiles_kernel(const SortParams p) {
  int image = block_index();
  const int first = p.blocks.take(image) * kTile, count = min(p.from.size(image) - first, kTile);
  if (count <= 1) return;
  Key *const keys = p.from.of(image) + first, *const tile = shared_memory<Key>();
  const int length = 1 << (64 - leading_zeros(count - 1));
  for (int i = thread_index(); i < length; i += kSortThreads)
    store(tile + i, i < count ? load(keys + i) : kNoKey);
  sync_block();
  for (int run = 2; run <= length; run *= 2) {
    for (int step = run / 2; step; step /= 2) {
      for (int pair = thread_index(); pair < length / 2; pair += kSortThreads) {
        const int i = 2 * pair - (pair & (step - 1));
        const Key a = load(tile + i), b = load(tile + i + step);
        if ((a > b) == !(i & run)) store(tile + i, b), store(tile + i + step, a);
      }
      // Up to a step of 32, a warp's pairs lie in spans of 64 keys that are its own.
      step > 32 || (step == 1 && run >= 64) ? sync_block() : sync_warp();
    }
  }
  sync_block();
  for (int i = thread_index(); i < count; i += kSortThreads) store(keys + i, load(tile + i));
}

// A key's new place is its place in its own run, plus the number before it in the other.
VK_KERNEL(kMergeThreads, 4) merge_runs_kernel(const SortParams p) {
  int image = block_index();
  const int i = p.blocks.take(image) * kMergeThreads + thread_index(), size = p.from.size(image);
  const int place = i & (p.run - 1), other = (i - place) ^ p.run;
  if (i >= size || place >= p.wanted) return;
  const Key *const keys = p.from.of(image), key = load(keys + i);
  int low = 0, high = max(0, min(min(p.run, p.wanted), size - other));
  while (low < high) {
    const int middle = (low + high) / 2;
    const Key rival = load(keys + other + middle);
    rival < key || (rival == key && other < i) ? low = middle + 1 : high = middle;
  }
  if (place + low < p.wanted)
    store(p.to + int64_t{image} * p.from.room + (i & -(2 * p.run)) + place + low, key);
}

// Returns the keys, of which the first `wanted` are sorted. They may have moved to `spare`.
Keys sort_keys(const Context& context, Keys keys, Key* spare, int64_t batch, int wanted) {
  const int64_t tiles = ceil_div(keys.room, kTile), blocks = ceil_div(keys.room, kMergeThreads);
  launch(context, sort_tiles_kernel, batch * tiles, kSortThreads, kTile * sizeof(Key),
         SortParams{keys, nullptr, wanted, kTile, Divisor(tiles)});
  for (int run = kTile; run < keys.room; run *= 2) {
    launch(context, merge_runs_kernel, batch * blocks, kMergeThreads, 0,
           SortParams{keys, spare, wanted, run, Divisor(blocks)});
    std::swap(keys.data, spare);
  }
  return keys;
}

}  // namespace
}  // namespace vk::cuda
