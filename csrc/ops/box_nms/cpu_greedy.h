// Greedy suppression of ranked boxes, class by class. Only kept boxes do any work: each strikes out the
// later boxes that it overlaps.
#pragma once

#include "cpu/parallel.h"
#include "ops/box_nms/cpu_tree.h"

namespace vk::VK_ISA {

// parallel_for flushes subnormals, which would change the IoU of tiny boxes and the order of tiny scores.
template <class Body>
void exact_parallel_for(int threads, int64_t count, int64_t grain, Body body) {
  parallel_for(threads, count, grain, [&](int64_t begin, int64_t end, int thread) {
#if defined(__x86_64__)
    _mm_setcsr(_mm_getcsr() & ~_MM_FLUSH_ZERO_ON);
#endif
    body(begin, end, thread);
  });
}

class Greedy {
 public:
  static int64_t bytes_for(int64_t capacity) {
    return round_up(capacity + 1, 64) *
           (sizeof(Corners) + 2 * sizeof(Key) + sizeof(int32_t) + sizeof(bool) + Tree::kBytesPerBox);
  }

  Greedy(Arena& arena, int64_t capacity, float threshold)
      : threshold_(threshold),
        boxes_(arena.take<Corners>(capacity)),
        members_(arena.take<Key>(capacity)),
        spare_(arena.take<Key>(capacity)),
        starts_(arena.take<int32_t>(capacity + 1)),
        kept_(arena.take<bool>(capacity)),
        scratch_(arena.take<char>(capacity * Tree::kBytesPerBox)) {}

  // Says which places are kept. `box_at(place)` points to the coordinates, and `classes` may be null.
  template <class BoxAt>
  const bool* run(int threads, int64_t count, BoxAt box_at, const int64_t* classes) {
    memset(kept_, threshold_ >= 1, count);
    if (threshold_ >= 1 || !count) return kept_;  // no rounded IoU is above 1
    const int64_t groups = group(count, classes);
    const int64_t grain = ceil_div(groups * 4096, count);
    exact_parallel_for(count < 16384 ? 1 : threads, groups, grain, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = starts_[begin]; i < starts_[end]; ++i)
        boxes_[i] = load_raw<Corners>(box_at(index_of(members_[i])));
      for (int64_t g = begin; g < end; ++g) {
        const int64_t first = starts_[g], size = starts_[g + 1] - first;
        // Below 0, boxes that lie apart suppress each other too.
        size < Tree::kLeastBoxes || threshold_ < 0 ? scan(first, size) : search(first, size);
      }
    });
    return kept_;
  }

 private:
  // Lists the places class by class, and returns the number of classes.
  int64_t group(int64_t count, const int64_t* classes) {
    int64_t groups = 1;
    starts_[0] = 0;
    if (classes) {
      int64_t least = classes[0];
      for (int64_t i = 0; i < count; ++i) least = min(least, classes[i]);
      const auto id = [=](int64_t place) { return static_cast<Key>(classes[place]) - least; };
      Key any = 0;
      for (int64_t i = 0; i < count; ++i) members_[i] = id(i) << 32 | i, any |= id(i);
      sort_keys(members_, spare_, count);
      if (any >> 32) {
        for (int64_t i = 0; i < count; ++i)
          members_[i] = id(index_of(members_[i])) >> 32 << 32 | index_of(members_[i]);
        sort_keys(members_, spare_, count);
      }
      for (int64_t i = 1; i < count; ++i) {
        const Key a = members_[i - 1], b = members_[i];
        starts_[groups] = i;
        groups += any >> 32 ? id(index_of(a)) != id(index_of(b)) : a >> 32 != b >> 32;
      }
    } else {
      for (int64_t i = 0; i < count; ++i) members_[i] = i;
    }
    starts_[groups] = count;
    return groups;
  }

  // Each kept box meets all the later ones.
  void scan(int64_t first, int64_t size) {
    const int64_t count = ceil_div(size, kFan);
    Leaf near[Tree::kLeastBoxes / kFan];
    uint16_t near_open[Tree::kLeastBoxes / kFan];
    Arena arena(scratch_ + first * Tree::kBytesPerBox);
    Leaf* const leaves = size < Tree::kLeastBoxes ? near : arena.take<Leaf>(count);
    uint16_t* const open = size < Tree::kLeastBoxes ? near_open : arena.take<uint16_t>(count);
    const Corners* const boxes = boxes_ + first;
    for (int64_t leaf = 0; leaf < count; ++leaf) {
      for (int i = 0; i < kFan; ++i) leaves[leaf].set(i, boxes[min(leaf * kFan + i, size - 1)]);
      open[leaf] = occupied(leaf, size);
    }
    for (int64_t leaf = 0; leaf < count; ++leaf) {
      for (uint32_t waiting = open[leaf]; waiting;) {
        const int64_t i = leaf * kFan + __builtin_ctz(waiting);
        kept_[index_of(members_[first + i])] = true;
        const Suppressor kept(boxes[i], threshold_);
        waiting &= (waiting - 1) & ~kept.beats(leaves[leaf]);
        for (int64_t later = leaf + 1; later < count; ++later) open[later] &= ~kept.beats(leaves[later]);
      }
    }
  }

  void search(int64_t first, int64_t size) {
    Tree tree(boxes_ + first, size, scratch_ + first * Tree::kBytesPerBox);
    for (int64_t i = 0; i < size; ++i)
      if (tree.keep(i, threshold_)) kept_[index_of(members_[first + i])] = true;
  }

  float threshold_;
  Corners* boxes_;  // in the order of `members_`
  Key *members_, *spare_;
  int32_t* starts_;
  bool* kept_;
  char* scratch_;  // each class has the part at its start
};

}  // namespace vk::VK_ISA
