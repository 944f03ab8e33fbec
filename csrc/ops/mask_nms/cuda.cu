// Four launches: measure slabs of each mask, merge them, compare the pairs that boxes and areas leave open,
// and sweep through the order. A word is 32 pixels here.
#include "cuda/divisor.h"
#include "cuda/launch.h"
#include "cuda/reduce.h"
#include "ops/mask_nms/extent.h"

namespace vk::cuda {
namespace {

constexpr int kThreads = 128, kAhead = 4, kSlab = 64 * kThreads;  // words

struct Params {
  Tensor kept, masks, order;
  double threshold;
  int count, words;  // masks, and the words of one
  bool aligned;      // whether four bytes can be read at once
  Divisor row_words, slabs, groups;
  Box* boxes;  // this and `areas` hold each place in the order, and then each slab of each
  int* areas;
  uint32_t* beaten;  // [place][group]: the later places that it suppresses, 32 to a group
  uint32_t* copies;  // the packed masks by place, unless they can be read where they are
};

constexpr int kFar = INT32_MAX;

// -1 for a bad index, whose mask is neither read nor kept.
VK_DEVICE int mask_at(const Params& p, int place) {
  const int64_t index = load_integer(p.order, place);
  return 0 <= index && index < p.count ? index : -1;
}

VK_DEVICE uint32_t load_four(const Params& p, const uint8_t* row, int x) {
  const int width = p.masks.shape[2];
  if (p.aligned) return x < width ? load(reinterpret_cast<const uint32_t*>(row + x)) : 0;
  uint32_t bytes[4];
  VK_UNROLLED (int i = 0; i < 4; ++i) bytes[i] = x + i < width ? load(row + x + i) : 0;
  return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
}

// Counting needs no particular order of the bits, only the same in every mask.
template <bool kBools>
VK_DEVICE uint32_t load_word(const Params& p, const uint8_t* row, int word) {
  if constexpr (!kBools) return load_four(p, row, 4 * word);
  uint32_t fours[8], bits = 0;
  VK_UNROLLED (int i = 0; i < 8; ++i) fours[i] = load_four(p, row, 32 * word + 4 * i);
  VK_UNROLLED (int i = 0; i < 8; ++i)
    bits |= ((((fours[i] & 0x7f7f7f7f) + 0x7f7f7f7f) | fours[i]) & 0x80808080) >> i;
  return bits;
}

VK_DEVICE Box around(const Box& a, const Box& b) {
  return {min(a.left, b.left), min(a.top, b.top), max(a.right, b.right), max(a.bottom, b.bottom)};
}

// A warp combines what its lanes found.
VK_DEVICE void store_extent(Box* to_box, int* to_area, Box box, int area) {
  box = {warp_reduce<Min>(box.left), warp_reduce<Min>(box.top), warp_reduce<Max>(box.right),
         warp_reduce<Max>(box.bottom)};
  area = warp_reduce<Sum>(area);
  if (lane_index() == 0) store(to_box, box), store(to_area, area);
}

VK_DEVICE void merge_extents(Box* to_box, int* to_area, const Box* boxes, const int* areas, int count) {
  Box box{kFar, kFar, 0, 0};
  int area = 0;
  for (int i = lane_index(); i < count; i += 32) box = around(box, load(boxes + i)), area += load(areas + i);
  store_extent(to_box, to_area, box, area);
}

struct Extents {
  Box boxes[kThreads / 32];
  int areas[kThreads / 32];
};

template <bool kBools>
VK_KERNEL(kThreads, 4) measure_kernel(const Params p) {
  const int place = p.slabs.quotient(block_index()), start = p.slabs.remainder(block_index()) * kSlab;
  const int index = mask_at(p, place), end = index < 0 ? 0 : min(start + kSlab, p.words);
  Box box{kFar, kFar, 0, 0};
  int area = 0;
  for (int first = start + thread_index(); first < end; first += kAhead * kThreads) {
    uint32_t found[kAhead];
    VK_UNROLLED (int i = 0; i < kAhead; ++i) {
      int y = min(first + i * kThreads, end - 1);
      const int x = p.row_words.take(y);
      found[i] = load_word<kBools>(p, p.masks.at<uint8_t>(index, y), x);
    }
    VK_UNROLLED (int i = 0; i < kAhead; ++i) {
      int y = first + i * kThreads;
      if (y >= end) break;
      if (p.copies) store(p.copies + int64_t{place} * p.words + y, found[i]);
      const int x = p.row_words.take(y);
      if (found[i]) box = around(box, {x, y, x + 1, y + 1}), area += count_ones(found[i]);
    }
  }
  Extents& warps = *shared_memory<Extents>();
  store_extent(warps.boxes + warp_index(), warps.areas + warp_index(), box, area);
  sync_block();
  const int64_t slab = int64_t{p.count} + block_index();
  if (warp_index() == 0)
    merge_extents(p.boxes + slab, p.areas + slab, warps.boxes, warps.areas, kThreads / 32);
}

VK_KERNEL(32, 1) merge_kernel(const Params p) {
  const int64_t place = block_index(), first = p.count + place * p.slabs.value();
  merge_extents(p.boxes + place, p.areas + place, p.boxes + first, p.areas + first, p.slabs.value());
}

VK_DEVICE const uint32_t* words_at(const Params& p, int place) {
  if (p.copies) return p.copies + int64_t{place} * p.words;
  return reinterpret_cast<const uint32_t*>(p.masks.at<uint8_t>(mask_at(p, place)));
}

// This thread's part of the pixels in a box that two masks share.
VK_DEVICE int count_shared(const Params& p, const uint32_t* a, const uint32_t* b, const Box& box) {
  const int64_t stride = p.copies ? p.row_words.value() : p.masks.strides[1] / 4;
  const unsigned width = box.width(), words = box.words();
  int count = 0;
  for (unsigned first = thread_index(); first < words; first += kAhead * kThreads) {
    uint32_t mine[kAhead], theirs[kAhead];
    VK_UNROLLED (int i = 0; i < kAhead; ++i) {
      const unsigned word = min(first + i * kThreads, words - 1);
      const int64_t at = (box.top + word / width) * stride + box.left + word % width;
      mine[i] = load(a + at), theirs[i] = load(b + at);
    }
    VK_UNROLLED (int i = 0; i < kAhead; ++i)
      count += first + i * kThreads < words ? count_ones(mine[i] & theirs[i]) : 0;
  }
  return count;
}

// A block compares one mask with a group. In each warp, every lane looks at one of the group.
VK_KERNEL(kThreads, 4) compare_kernel(const Params p) {
  const int place = p.groups.quotient(block_index()), first = p.groups.remainder(block_index()) * 32;
  if (first + 31 < place) return;
  const Box box = load(p.boxes + place);
  const int area = load(p.areas + place), other = first + lane_index();
  uint32_t open = ballot(place < other && other < p.count &&
                         may_overlap(int64_t{32} * box.within(load(p.boxes + other)).words(), area,
                                     load(p.areas + other), p.threshold));
  uint32_t beaten = 0;
  while (open) {
    const int bit = 63 - leading_zeros(open), rival = first + bit;
    open ^= 1u << bit;
    const int mine =
        count_shared(p, words_at(p, place), words_at(p, rival), box.within(load(p.boxes + rival)));
    const int shared = block_reduce<Sum, kThreads>(mine, shared_memory<int>());
    if (thread_index() == 0 && overlaps(shared, area, load(p.areas + rival), p.threshold))
      beaten |= 1u << bit;
  }
  if (thread_index() == 0) store(p.beaten + block_index(), beaten);
}

// One block. Each warp settles a group in its registers, and then all pass on what the group's best suppress.
VK_KERNEL(kThreads, 1) sweep_kernel(const Params p) {
  uint32_t* const removed = shared_memory<uint32_t>();
  const int groups = p.groups.value();
  for (int group = thread_index(); group < groups; group += kThreads) store(removed + group, 0);
  for (int group = 0; group < groups; ++group) {
    const int place = 32 * group + lane_index();
    const bool real = place < p.count && mask_at(p, place) >= 0;
    const uint32_t beats = real ? load(p.beaten + place * groups + group) : 0;
    sync_block();
    uint32_t kept = ballot(real) & ~load(removed + group);
    for (uint32_t waiting = ballot(beats); waiting & kept;) {
      const int lane = count_ones(((waiting & kept) - 1) & ~(waiting & kept));  // the lowest
      kept &= ~shuffle(beats, lane);
      waiting ^= 1u << lane;
    }
    if (warp_index() == 0 && place < p.count) store(p.kept.at<uint8_t>(place), kept >> lane_index() & 1);
    for (int later = group + 1 + thread_index(); later < groups; later += kThreads) {
      uint32_t found[32], bits = load(removed + later);
      VK_UNROLLED (int i = 0; i < 32; ++i) found[i] = load(p.beaten + (32 * group + i) * groups + later);
      VK_UNROLLED (int i = 0; i < 32; ++i) bits |= kept >> i & 1 ? found[i] : 0;
      store(removed + later, bits);
    }
  }
}

void mask_nms(Context& context, Tensor kept, Tensor masks, Tensor order, double threshold) {
  const bool bools = masks.dtype == DType::boolean, aligned = is_aligned(masks, 4);
  const int64_t count = masks.shape[0], groups = ceil_div(count, 32);
  const int64_t row_words = ceil_div(masks.shape[2], bools ? 32 : 4), words = masks.shape[1] * row_words;
  const int64_t slabs = max(1, ceil_div(words, kSlab)), extents = count * (1 + slabs);
  const bool copied = bools || !aligned;
  uint32_t* const memory = context.workspace<uint32_t>(5 * extents + count * (groups + (copied ? words : 0)));
  if (!memory) return;
  uint32_t* const beaten = memory + 5 * extents;
  const Params p{kept,
                 masks,
                 order,
                 threshold,
                 static_cast<int>(count),
                 static_cast<int>(words),
                 aligned,
                 Divisor(row_words),
                 Divisor(slabs),
                 Divisor(groups),
                 reinterpret_cast<Box*>(memory),
                 reinterpret_cast<int*>(memory + 4 * extents),
                 beaten,
                 copied ? beaten + count * groups : nullptr};
  launch(context, bools ? measure_kernel<true> : measure_kernel<false>, count * slabs, kThreads,
         sizeof(Extents), p);
  launch(context, merge_kernel, count, 32, 0, p);
  launch(context, compare_kernel, count * groups, kThreads, kThreads / 32 * sizeof(int), p);
  launch(context, sweep_kernel, 1, kThreads, groups * sizeof(uint32_t), p);
}

const Export exported("mask_nms", mask_nms);

}  // namespace
}  // namespace vk::cuda
