// Picks a little more than the best `wanted` of an image's scores, without atomics or a copy of them all.
//
// A warp counts its part of the scores into 32 bins of keys, and a block then narrows the search to the bin
// where the count reaches `wanted`. That repeats until the keys up to that bin fit their room, usually after
// one to three passes. Keys are distinct, so ties cannot stall it. Launches after that do nothing.
#pragma once

#include "ops/box_nms/cuda_sort.h"

namespace vk::cuda {
namespace {

constexpr int kSelectThreads = 256, kSelectWarps = kSelectThreads / 32, kBins = 32, kBinBits = 5;
constexpr int kLoads = 8, kMostParts = 2048, kWidestShift = 64 - kBinBits;

// Keys up to `last` are in the running. Bin i starts i << shift keys before it, and the last bin has no end.
struct Search {
  Key last;
  int shift;  // -1 once the search is over
  int bin;    // the latest one chosen
};

struct SelectParams {
  Tensor scores;
  float threshold;
  int total, part_size, parts, wanted;  // scores of an image, and of a part
  Divisor classes, blocks;
  Keys keys;
  int* sizes;
  Search* searches;
  int* counts;   // [image][bin][part]: the keys in this bin and the better ones
  Search start;  // for the first pass
  bool is_first;
};

// With this much room beyond `wanted`, a bin of as many keys always fits.
int64_t slack_for(int64_t wanted) { return max(wanted, 1024); }
int64_t parts_for(int64_t total) { return min(kMostParts, ceil_div(total, 16 * 32 * kLoads)); }

VK_DEVICE Search search_of(const SelectParams& p, int image) {
  return p.is_first ? p.start : load(p.searches + image);
}

VK_DEVICE int* counts_of(const SelectParams& p, int image, int bin) {
  return p.counts + (int64_t{image} * kBins + bin) * p.parts;
}

// Calls body(key, whether it is in the running) in step across the warp.
template <class T, class Body>
VK_DEVICE void for_part(const SelectParams& p, int image, int part, Key last, Body body) {
  const int end = min(p.total, (part + 1) * p.part_size);
  for (int first = part * p.part_size; first < end; first += 32 * kLoads) {
    Loaded<T, 1> found[kLoads];
    VK_UNROLLED (int i = 0; i < kLoads; ++i) {
      int box = min(first + 32 * i + lane_index(), end - 1);
      const int label = p.classes.take(box);
      found[i] = Loaded<T, 1>(p.scores.at<T>(image, static_cast<uint32_t>(box)) + label);
    }
    VK_UNROLLED (int i = 0; i < kLoads; ++i) {
      const int index = first + 32 * i + lane_index();
      const Key key = key_of(found[i][0], index);
      body(key, index < end && found[i][0] > p.threshold && key <= last);
    }
  }
}

template <class T>
VK_KERNEL(kSelectThreads, 4) count_kernel(const SelectParams p) {
  int image = block_index();
  const int part = p.blocks.take(image) * kSelectWarps + warp_index(), lane = lane_index();
  const Search search = search_of(p, image);
  if (search.shift < 0 || part >= p.parts) return;
  int count = 0;
  // The vote also keeps this read ahead of the warp's writes.
  if (ballot(p.is_first || load(counts_of(p, image, search.bin) + part))) {
    int* const tallies = shared_memory<int>() + warp_index() * kBins * 32;  // [bin][lane]
    for (int bin = 0; bin < kBins; ++bin) store(tallies + 32 * bin + lane, 0);
    for_part<T>(p, image, part, search.last, [&](Key key, bool running) {
      if (!running) return;
      int* const tally = tallies + 32 * min((search.last - key) >> search.shift, Key{kBins - 1}) + lane;
      store(tally, load(tally) + 1);
    });
    sync_warp();
    for (int i = 0; i < 32; ++i) count += load(tallies + 32 * lane + (i ^ lane));
    VK_UNROLLED (int step = 1; step < 32; step *= 2) {
      const int better = shuffle(count, min(lane + step, 31));
      if (lane + step < 32) count += better;
    }
  }
  store(counts_of(p, image, lane) + part, count);
}

// The warp's sum of the first `parts` counts.
VK_DEVICE int sum_parts(const int* counts, int parts) {
  int sum = 0;
  for (int first = lane_index(); first < parts; first += 32 * kLoads) {
    int found[kLoads];
    VK_UNROLLED (int i = 0; i < kLoads; ++i)
      found[i] = first + 32 * i < parts ? load(counts + first + 32 * i) : 0;
    VK_UNROLLED (int i = 0; i < kLoads; ++i) sum += found[i];
  }
  return warp_reduce<Sum>(sum);
}

VK_KERNEL(kSelectThreads, 1) narrow_kernel(const SelectParams p) {
  const int image = block_index();
  const Search search = search_of(p, image);
  if (search.shift < 0) return;
  int* const totals = shared_memory<int>();
  for (int bin = warp_index(); bin < kBins; bin += kSelectWarps) {
    const int total = sum_parts(counts_of(p, image, bin), p.parts);
    if (lane_index() == 0) store(totals + bin, total);
  }
  sync_block();
  const int bin = max(count_ones(ballot(load(totals + lane_index()) >= p.wanted)) - 1, 0);
  if (thread_index()) return;
  const int size = load(totals + bin);
  // The first bins are fitted to probabilities. Larger scores share the last, and the search starts anew.
  const int shift = p.is_first && bin == kBins - 1 ? kWidestShift : max(search.shift - kBinBits, 0);
  store(p.searches + image,
        {search.last - (Key(bin) << search.shift), size <= p.keys.room ? -1 : shift, bin});
  store(p.sizes + image, size);
}

template <class T>
VK_KERNEL(kSelectThreads, 4) collect_kernel(const SelectParams p) {
  int image = block_index();
  const int part = p.blocks.take(image) * kSelectWarps + warp_index();
  const Search search = search_of(p, image);
  const int* const counts = counts_of(p, image, search.bin);
  if (part >= p.parts || !load(counts + part)) return;
  int next = sum_parts(counts, part);
  for_part<T>(p, image, part, search.last, [&](Key key, bool running) {
    const uint32_t votes = ballot(running);
    const int place = next + count_ones(votes & ((1u << lane_index()) - 1));
    if (running && place < p.keys.room) store(p.keys.of(image) + place, key);
    next += count_ones(votes);
  });
}

// Fills `keys` in no order, and `sizes`.
template <class T>
void select_keys(const Context& context, const Tensor& scores, float threshold, int wanted, Keys keys,
                 int* sizes, Search* searches, int* counts) {
  const int64_t batch = scores.shape[0];
  const int total = scores.shape[1] * scores.shape[2], parts = parts_for(total);
  const int part_size = round_up(ceil_div(total, parts), 32), blocks = ceil_div(parts, kSelectWarps);
  Search start{key_of(threshold, 0), kWidestShift, 0};
  while (threshold < 1 && start.shift && (start.last - key_of(1, 0)) >> (start.shift - 1) < kBins - 1)
    --start.shift;
  SelectParams p{scores,          threshold, total, part_size, parts,  wanted, Divisor(scores.shape[2]),
                 Divisor(blocks), keys,      sizes, searches,  counts, start,  true};
  const auto pass = [&] {
    launch(context, count_kernel<T>, batch * blocks, kSelectThreads, kSelectThreads * kBins * sizeof(int), p);
    launch(context, narrow_kernel, batch, kSelectThreads, kBins * sizeof(int), p);
    p.is_first = false;
  };
  pass();
  for (int shift = kWidestShift; total > keys.room; shift -= kBinBits) {
    pass();
    if (int64_t{1} << shift <= slack_for(wanted)) break;
  }
  launch(context, collect_kernel<T>, batch * blocks, kSelectThreads, 0, p);
}

}  // namespace
}  // namespace vk::cuda
