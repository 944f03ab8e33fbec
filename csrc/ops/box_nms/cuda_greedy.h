// Greedy suppression of sorted keys, in rounds. One block for each image settles a round's candidates. Then
// the whole GPU strikes out the later ones that the newly kept boxes overlap. So only pairs with a kept box
// are compared, none is stored, and an image that has enough boxes costs nothing more.
#pragma once

#include "ops/box_nms/cuda_sort.h"

namespace vk::cuda {
namespace {

constexpr int kRound = 2048, kSettleThreads = 512, kStrikeThreads = 256;
constexpr Key kStruck = kNoKey - 1;

using Corners = Pack<float, 4>;  // x1, y1, x2, y2

struct Candidate {
  Corners box;
  int64_t label;
  int index;  // of the box
};

// What a key stands for.
struct Source {
  Tensor boxes;    // [batch, n, 4]
  Tensor labels;   // [batch, n], or absent
  Divisor scores;  // how many of them the keys count to a box; the remainder is then the label

  VK_DEVICE Candidate fetch(int image, Key key) const {
    Candidate found;
    found.index = index_of(key) & INT32_MAX;
    found.label = scores.take(found.index);
    found.index = min(found.index, static_cast<int>(boxes.shape[1]) - 1);  // even if the scores were changing
    const float* const box = boxes.at<float>(image, found.index);
    VK_UNROLLED (int i = 0; i < 4; ++i) found.box[i] = load(box + i);
    if (labels.ndim) found.label = load_integer(labels, image, found.index);
    return found;
  }
};

struct Progress {
  int before, after;  // how many were kept, either side of the latest round
};

struct GreedyParams {
  Source source;
  Keys keys;
  Keys kept;  // its room is the most that may be kept
  Progress* progress;
  float threshold;
  bool agnostic;
  int candidates;  // at most
  int first;       // the place where this launch starts
  Divisor blocks;

  VK_DEVICE Candidate fetch(int image, Key key) const {
    Candidate found = source.fetch(image, key);
    if (agnostic) found.label = 0;
    return found;
  }
};

VK_DEVICE float area_of(const Corners& box) { return (box[2] - box[0]) * (box[3] - box[1]); }

// Kept boxes in shared memory.
template <int kSize>
struct Suppressors {
  Corners boxes[kSize];
  int64_t labels[kSize];

  VK_DEVICE void set(int i, const Candidate& kept) {
    store(boxes + i, kept.box), store(labels + i, kept.label);
  }

  // A NaN coordinate makes an area NaN, and with it the IoU, though fminf and fmaxf pass over it.
  VK_DEVICE bool beats(int i, const Candidate& other, float threshold) const {
    const Corners a = load(boxes + i), b = other.box;
    const int64_t label = load(labels + i);
    const float width = fminf(a[2], b[2]) - fmaxf(a[0], b[0]), height = fminf(a[3], b[3]) - fmaxf(a[1], b[1]);
    const float shared = fmaxf(width, 0) * fmaxf(height, 0);
    if (label != other.label || !(shared > 0 || threshold < 0)) return false;  // most pairs need no division
    return shared / (area_of(a) + area_of(b) - shared) > threshold;
  }

  VK_DEVICE bool any_beats(int begin, int end, const Candidate& other, float threshold) const {
    bool beaten = false;
    for (int i = begin; i < end; ++i) beaten |= beats(i, other, threshold);
    return beaten;
  }
};

struct Round {
  Suppressors<kRound> kept;
  int totals[kSettleThreads / 32];  // after each warp's turn
};

// A thread has one candidate at a time. Warps take turns to settle theirs, and between turns every candidate
// still waiting meets the boxes that were just kept.
VK_KERNEL(kSettleThreads, 1) settle_kernel(const GreedyParams p) {
  Round& round = *shared_memory<Round>();
  const int image = block_index(), end = min(min(p.keys.size(image), p.candidates), p.first + kRound);
  const int before = p.first ? load(p.progress + image).after : 0, room = p.kept.room - before;
  const Key* const keys = p.keys.of(image);
  int total = 0;
  for (int first = p.first; first < end && total < room && load(keys + first) != kNoKey;
       first += kSettleThreads) {
    const int place = first + thread_index();
    const Key key = place < end ? load(keys + place) : kNoKey;
    bool waiting = key < kStruck;
    const Candidate mine = waiting ? p.fetch(image, key) : Candidate{};
    for (int turn = 0, seen = 0; turn < kSettleThreads / 32 && first + 32 * turn < end && total < room;
         ++turn) {
      if (waiting) waiting = !round.kept.any_beats(seen, total, mine, p.threshold);
      seen = total;
      if (warp_index() == turn) {
        for (uint32_t votes = ballot(waiting); votes && total < room; votes = ballot(waiting), ++total) {
          if ((votes & -votes) >> lane_index() & 1) {
            round.kept.set(total, mine);
            store(p.kept.of(image) + before + total, key);
            waiting = false;
          }
          sync_warp();
          if (waiting) waiting = !round.kept.beats(total, mine, p.threshold);
        }
        if (lane_index() == 0) store(round.totals + turn, total);
      }
      sync_block();
      total = load(round.totals + turn);
    }
  }
  sync_block();
  if (thread_index() == 0) store(p.progress + image, {before, before + total});
}

VK_KERNEL(kStrikeThreads, 4) strike_kernel(const GreedyParams p) {
  auto& tile = *shared_memory<Suppressors<kStrikeThreads>>();
  int image = block_index();
  const int first = p.first + p.blocks.take(image) * kStrikeThreads, place = first + thread_index();
  const int end = min(p.keys.size(image), p.candidates);
  const Progress progress = load(p.progress + image);
  Key* const keys = p.keys.of(image);
  if (progress.after == p.kept.room || first >= end || load(keys + first) == kNoKey) return;
  const Key key = place < end ? load(keys + place) : kNoKey;
  bool waiting = key < kStruck;
  const Candidate mine = waiting ? p.fetch(image, key) : Candidate{};
  for (int next = progress.before; next < progress.after; next += kStrikeThreads) {
    const int count = min(progress.after - next, kStrikeThreads), i = thread_index();
    if (i < count) tile.set(i, p.fetch(image, load(p.kept.of(image) + next + i)));
    sync_block();
    if (waiting) waiting = !tile.any_beats(0, count, mine, p.threshold);
    sync_block();
  }
  if (!waiting && key < kStruck) store(keys + place, kStruck);
}

// Fills `kept` and `progress`.
void suppress(const Context& context, GreedyParams p, int64_t batch) {
  do {
    launch(context, settle_kernel, batch, kSettleThreads, sizeof(Round), p);
    p.first += kRound;
    const int64_t blocks = ceil_div(max(p.candidates - p.first, 0), kStrikeThreads);
    p.blocks = Divisor(blocks);
    launch(context, strike_kernel, batch * blocks, kStrikeThreads, sizeof(Suppressors<kStrikeThreads>), p);
  } while (p.first < p.candidates);
}

}  // namespace
}  // namespace vk::cuda
