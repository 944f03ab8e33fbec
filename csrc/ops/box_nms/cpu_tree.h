// A packed tree over the boxes of one class, in which a kept box finds the few that it can suppress.
#pragma once

#include "ops/box_nms/cpu_leaves.h"
#include "ops/box_nms/cpu_sort.h"

namespace vk::VK_ISA {

// Hands out consecutive arrays.
class Arena {
 public:
  explicit Arena(void* memory) : next_(static_cast<char*>(memory)) {}

  template <class T>
  T* take(int64_t count) {
    T* const taken = reinterpret_cast<T*>(next_);
    next_ += round_up(count * sizeof(T), 64);
    return taken;
  }

 private:
  char* next_;
};

// Puts similar boxes side by side, along a Z curve through all four coordinates. The low half of a key
// indexes `boxes`. A crowded cell gets a curve of its own, so a far outlier costs only one more pass.
inline void order_by_position(Key* keys, Key* spare, int64_t count, const Corners* boxes) {
  using Cell = int32_t __attribute__((vector_size(16)));
  Corners low = boxes[index_of(keys[0])], high = low;
  for (int64_t i = 1; i < count; ++i) {
    const Corners box = boxes[index_of(keys[i])];
    low = box < low ? box : low, high = box > high ? box : high;
  }
  const Corners ranges = high * 0.5f - low * 0.5f;  // halves cannot overflow
  float range = 0;
  for (int i = 0; i < 4; ++i) range = ranges[i] > range ? ranges[i] : range;
  if (range < 1e-30f) return;
  const float scale = 31.9f / range;
  for (int64_t i = 0; i < count; ++i) {
    Cell cell = __builtin_convertvector((boxes[index_of(keys[i])] * 0.5f - low * 0.5f) * scale, Cell);
    cell = (cell | cell << 12) & 0x000f000f;  // spreads the five bits four apart
    cell = (cell | cell << 6) & 0x03030303;
    cell = (cell | cell << 3) & 0x11111111;
    keys[i] =
        static_cast<Key>(cell[0] | cell[1] << 1 | cell[2] << 2 | cell[3] << 3) << 32 | index_of(keys[i]);
  }
  sort_keys(keys, spare, count);
  for (int64_t begin = 0, end; begin < count; begin = end) {
    for (end = begin + 1; end < count && keys[end] >> 32 == keys[begin] >> 32;) ++end;
    if (end - begin > 4 * kFan) order_by_position(keys + begin, spare, end - begin, boxes);
  }
}

// Holds the proper boxes that are neither kept nor suppressed yet.
class Tree {
 public:
  static constexpr int kLeastBoxes = 512, kBytesPerBox = 64;  // which is enough from that many on

  Tree(const Corners* boxes, int64_t count, void* memory) {
    Arena arena(memory);
    Key *const keys = arena.take<Key>(count), *const spare = arena.take<Key>(count);
    int64_t size = 0;
    for (int64_t i = 0; i < count; ++i) keys[size] = i, size += is_proper(boxes[i]);
    if (size) order_by_position(keys, spare, size, boxes);
    slots_ = reinterpret_cast<int32_t*>(spare);
    memset(slots_, -1, count * sizeof(int32_t));
    int64_t nodes = ceil_div(size, kFan);
    leaves_ = arena.take<Leaf>(nodes);
    for (auto& list : lists_) list = arena.take<int32_t>(nodes);
    // Spare lanes repeat the last item, which leaves the bounds as they are.
    for (int64_t slot = 0; slot < nodes * kFan; ++slot)
      leaves_[slot / kFan].set(slot % kFan, boxes[index_of(keys[min(slot, size - 1)])]);
    for (int64_t slot = 0; slot < size; ++slot) slots_[index_of(keys[slot])] = slot;
    while (true) {
      open_[top_] = arena.take<uint16_t>(nodes);
      for (int64_t i = 0; i < nodes; ++i) open_[top_][i] = occupied(i, size);
      if (nodes <= 1) break;
      size = nodes, nodes = ceil_div(size, kFan);
      branches_[++top_] = arena.take<Branch>(nodes);
      for (int64_t slot = 0; slot < nodes * kFan; ++slot) bound(slot, min(slot, size - 1));
    }
  }

  // Whether a box is kept. Boxes must be asked for in order, best first.
  VK_INLINE bool keep(int64_t index, float threshold) {
    const int32_t slot = slots_[index];
    if (slot < 0) return true;
    const uint32_t leaf = slot / kFan, lane = slot % kFan;
    if (!(open_[0][leaf] >> lane & 1)) return false;
    close(leaf, 1u << lane);
    remove_beaten(Suppressor(leaves_[leaf].get(lane), threshold));
    return true;
  }

 private:
  static constexpr int kMostLevels = 8;

  template <bool kLargest>
  static VK_INLINE float extreme(const float* values) {
    const auto pick = [](Vec a, Vec b) { return kLargest ? maximum(a, b) : minimum(a, b); };
    Vec found = load(values);
    for (int i = kLanes; i < kFan; i += kLanes) found = pick(found, load(values + i));
    return across_lanes(found, pick)[0];
  }

  // Describes a node of the level below in a slot of the top level.
  void bound(int64_t slot, int64_t node) {
    const Leaf& child = top_ == 1 ? leaves_[node] : branches_[top_ - 1][node];
    Branch& parent = branches_[top_][slot / kFan];
    const int i = slot % kFan;
    parent.x1[i] = extreme<false>(child.x1), parent.y1[i] = extreme<false>(child.y1);
    parent.x2[i] = extreme<true>(child.x2), parent.y2[i] = extreme<true>(child.y2);
    parent.area[i] = extreme<true>(child.area);
    parent.least_area[i] = extreme<false>(top_ == 1 ? child.area : branches_[top_ - 1][node].least_area);
  }

  // A node that becomes empty is closed in its parent, and is never visited again.
  VK_INLINE void close(uint32_t node, uint32_t bits) {
    for (int level = 0; !(open_[level][node] &= ~bits) && level < top_; ++level)
      bits = 1u << node % kFan, node /= kFan;
  }

  // Level by level, so that no node's loads wait for the verdict on another.
  void remove_beaten(const Suppressor& kept) {
    int32_t *nodes = lists_[0], *children = lists_[1];
    int count = 1;
    nodes[0] = 0;
    for (int level = top_; level; --level) {
      const Branch* const branches = branches_[level];
      const uint16_t* const open = open_[level];
      uint32_t* const verdicts = reinterpret_cast<uint32_t*>(lists_[2]);
      int reached = 0, found = 0;
      for (int i = 0; i < count; ++i) {
        const int32_t node = nodes[i];
        const uint32_t bits = kept.may_beat(branches[node]) & open[node];
        nodes[reached] = node, verdicts[reached] = bits, reached += bits != 0;
      }
      for (int i = 0; i < reached; ++i)
        for (uint32_t bits = verdicts[i]; bits; bits &= bits - 1)
          children[found++] = nodes[i] * kFan + __builtin_ctz(bits);
      int32_t* const spent = nodes;
      nodes = children, children = spent, count = found;
    }
    for (int i = 0; i < count; ++i) close(nodes[i], kept.beats(leaves_[nodes[i]]));
  }

  int top_ = 0;  // the level of the root; the leaves are level 0
  Leaf* leaves_;
  Branch* branches_[kMostLevels];
  uint16_t* open_[kMostLevels];  // for each node, a bit for each child that still holds a box
  int32_t* slots_;               // of each box among the leaves, or -1
  int32_t* lists_[3];
};

}  // namespace vk::VK_ISA
